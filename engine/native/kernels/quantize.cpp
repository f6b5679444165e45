// Turns floats into the operands of integer products. Each scale is as small as it can be without letting a sum
// overflow, whatever the other operand holds: by Cauchy-Schwarz, a sum is at most the product of the two norms.
//
// Nothing here is rounded differently or summed in another order with wider vectors, so every instruction set agrees,
// but for the scales that int4 searches for.
#include "functions.h"
#include "halves.h"
#include "integer_tile.h"
#include "rounded_rows.h"
#include "rounding.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;

// A block is what is quantized at once. Each `quantize` below takes up to kBlockGroups whole groups.

struct Int16Block : Int16Layout {
  // Rounding adds under 12 to a block's norm, and 46,012 squared is under 2^31. The product adds an element of one
  // operand to one of the other, so each has 15 bits.
  static constexpr float kMostNorm = 46000, kMostElement = 16383;

  static constexpr int kGroupVectors = kGroupDepth / kFloats, kHalf = kGroupVectors / 2;

  struct Scale {
    float scale, inverse;
    bool is_ordinary;
  };

  template <bool Weights>
  static void quantize(Word* block, const float* x, int groups) {
    round(block, x, groups, measure(x, groups));
  }

  INLINE static Scale measure(const float* x, int groups) {
    I32 largest = {};
    F32 squares[kGroupVectors] = {};
    for (const float* group = x; group < x + groups * kGroupDepth; group += kGroupDepth) {
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        const F32 vector = load(group + v * kFloats);
        largest = max(largest, magnitude_bits(vector)), squares[v] += vector * vector;
      }
    }
    largest = max_across(largest);
    UNROLL for (int half = kHalf; half > 0; half /= 2) {
      UNROLL for (int v = 0; v < half; ++v) squares[v] += squares[v + half];
    }
    const F32 norm = splat(__builtin_sqrtf(sum_across(squares[0])[0]));
    const F32 scale = max(norm * (1 / kMostNorm), F32(largest) * (1 / kMostElement));
    return {scale[0], inverse(scale)[0], bool(is_ordinary(largest[0]))};
  }

  INLINE static void round(Word* block, const float* x, int groups, const Scale& scale) {
    if (!scale.is_ordinary) return quantize_unusual(block, x, groups);
    const F32 factor = splat(scale.inverse);
    U32 neighbours = {};
    for (int group = 0; group < groups; ++group, x += kGroupDepth) {
      auto whole = [&](int v) INLINED { return U32(load(x + v * kFloats) * factor + kRounder); };
      UNROLL for (int v = 0; v < kHalf; ++v) {
        const U32 words = (whole(v) & 0xffff) | whole(v + kHalf) << 16;
        store(block + kRowHeader + group * kGroupWords + v * kFloats, words);
        neighbours += multiply_pairs(words, U32(Vec<std::uint64_t>(words) >> 32));
      }
    }
    block[kScale] = bits_of(scale.scale), block[kCorrection] = -sum_across(neighbours)[0];
  }

  static void place_in_panel(Word* panel, int column, const Word* block, int groups) {
    for (int word = 0; word < kPanelHeader; ++word) panel[word * kWidth + column] = block[word];
    for (int word = 0; word < groups * kGroupWords; ++word) {
      panel[(kPanelHeader + word) * kWidth + column] = block[kRowHeader + word];
    }
  }

 private:
  __attribute__((noinline)) static void quantize_unusual(Word* block, const float* x, int groups) {
    alignas(kCacheLine) float copy[kBlockDepth];
    const float unit = make_ordinary(copy, x, groups * kGroupDepth);
    quantize<false>(block, copy, groups);
    block[kScale] = bits_of(float_of(block[kScale]) * unit);
  }
};

// The rotation spreads an outlier over its group, so that the small elements beside it are not rounded away. A block
// has a group for each lane, and their scales are worked out together.
template <bool Vnni>
struct Int8Block : Int8Layout<Vnni> {
  using L = Int8Layout<Vnni>;
  static constexpr int kBlockGroups = kFloats, kBlockDepth = kBlockGroups * L::kGroupDepth;

  template <bool Weights>
  static void quantize(Word* block, const float* x, int groups) {
    quantize_apart<Weights>({block, L::row_words(1)}, {x, L::kGroupDepth}, groups);
  }

  // Each group is a row of x and of `to`. Inlined, it would have its caller work out and spill dozens of addresses.
  template <bool Weights>
  __attribute__((noinline)) static void quantize_apart(Matrix<Word> to, Matrix<const float> x, int groups) {
    // Stores that wait for memory would hold up the next block's.
    for (int group = 0; group < groups; ++group) __builtin_prefetch(to.at(group) + L::kScale, 1);
    Group rotated[kBlockGroups];
    F32 units = splat(1.f);
    I32 largest = rotate_all(rotated, x, groups);
    if (max_across(~is_ordinary(largest) & 1)[0]) [[unlikely]]
      largest = rotate_unusual(rotated, x, groups, largest, units);

    F32 scale = F32(largest) * (1 / kMostElement);
    if constexpr (!Vnni) scale = max(scale, least_scale_for_16_bit_sums<Weights>(rotated, groups));
    if (Weights) scale = F32((U32(scale) + 0xffff) & 0xffff0000);
    // Each group reads its own from memory, which takes no shuffle.
    alignas(kCacheLine) float factors[kBlockGroups], scales[kBlockGroups];
    store(factors, inverse(scale));
    // Rotating both operands multiplies their product by the group's size, which the activations' scale undoes.
    store(scales, scale * (Weights ? 1 : 1.f / L::kGroupDepth) * units);

    U32 sums[L::kChains][kBlockGroups];
    _Pragma("GCC unroll 2") for (int group = 0; group < groups; ++group) {
      U32 own[L::kChains] = {};
      UNROLL for (int v = 0; v < kWordVectors; ++v) {
        // Adding this leaves a byte with 128 added in the low bits, and an exponent that only the first byte's keeps.
        constexpr float kToByte = 0x1p23f + 128;
        U32 bytes = U32{} + bits_of(0x1p23f);
        UNROLL for (int i = 0; i < 4; ++i) {
          bytes ^= U32(rotated[group][i * kWordVectors + v] * factors[group] + kToByte) << 8 * i;
        }
        add_by_chain(own, v, U32(multiply_bytes(bytes, U32{} + 0x01010101)));
        store(to.at(group) + v * kFloats, Weights ? bytes : bytes ^ 0x80808080);
      }
      to.at(group)[L::kScale] = bits_of(scales[group]);
      UNROLL for (int chain = 0; chain < L::kChains; ++chain) sums[chain][group] = own[chain];
    }
    UNROLL for (int chain = 0; chain < L::kChains; ++chain) {
      clear_past(sums[chain], groups);
      // Each byte was summed with 128 added. In 16 bits that wraps around to nothing.
      const U32 halves = sum_each(sums[chain]), whole = (halves & 0xffff) + (halves >> 16) - 128 * L::kGroupDepth;
      alignas(kCacheLine) Word corrections[kBlockGroups];
      store(corrections, Vnni ? -whole << 7 : U32(-U16(halves) << 7));
      asm("" : "+m"(corrections));
      for (int group = 0; group < groups; ++group) to.at(group)[L::kCorrections + chain] = corrections[group];
    }
  }

  static void place_in_panel(Word* panel, int column, const Word* block, int groups) {
    for (; groups > 0; --groups, block += L::row_words(1), panel += L::panel_words(1)) {
      for (int word = 0; word < kGroupWords; ++word) {
        panel[word * L::kWidth + column] = L::kWeightZero ? block[word] : block[word] ^ 0x80808080;
      }
      reinterpret_cast<BrainFloat*>(panel + kGroupWords * L::kWidth)[column] =
          BrainFloat::of(float_of(block[L::kScale]));
    }
  }

 protected:
  static constexpr int kGroupVectors = L::kGroupDepth / kFloats, kWordVectors = kGroupWords / kFloats;
  static constexpr float kMostElement = 127;
  using Group = F32[kGroupVectors];

  template <class V>
  INLINE static void clear_past(V* lanes, int groups) {
    for (int group = groups; group < kBlockGroups; ++group) lanes[group] = pinned(V{});
  }

  // Adds each lane of the v'th vector of a group's words to the sum of the chain that the word is in.
  template <class V>
  INLINE static void add_by_chain(V* sums, int v, V terms) {
    const I32 chains = (lane_numbers<float>() + v * kFloats) / L::kChainWords;
    UNROLL for (int chain = 0; chain < L::kChains; ++chain) sums[chain] += chains == chain ? terms : V{};
  }

  // One stage at a time for all vectors, since a processor cannot look far enough ahead to overlap their long chains.
  template <int Count, int Apart = kFloats / 2>
  INLINE static void butterflies_within(F32 (&x)[Count]) {
    if constexpr (Apart > 0) {
      const F32 signs = lane_numbers<float>() & Apart ? splat(-1.f) : splat(1.f);
      repeat<Count>([&](int v) INLINED {
        x[v] = pinned(fma(x[v], signs, shuffle<[](int lane) { return lane ^ Apart; }>(x[v], x[v])));
      });
      butterflies_within<Count, Apart / 2>(x);
    }
  }

  // The Walsh-Hadamard transform of each row. `largest` gets the `magnitude_bits` of its largest result in each lane.
  template <int Groups>
  INLINE static void rotate(Group* rotated, I32* largest, Matrix<const float> from) {
    constexpr int kCount = Groups * kGroupVectors;
    F32 x[kCount];
    each_sum<Groups, kGroupVectors>([&](int group, int v)
                                        INLINED { x[group * kGroupVectors + v] = load(from.at(group) + v * kFloats); });
    each_sum<__builtin_ctz(kGroupVectors), kCount>([&](int stage, int v) INLINED {
      const int apart = kGroupVectors / 2 >> stage;
      if (v & apart) return;
      const F32 sum = x[v] + x[v + apart], difference = x[v] - x[v + apart];
      x[v] = sum, x[v + apart] = difference;
    });
    butterflies_within(x);
    repeat<Groups>([&](int group) INLINED {
      const F32* own = x + group * kGroupVectors;
      repeat<kGroupVectors>([&](int v) INLINED { rotated[group][v] = own[v]; });
      largest[group] = largest_of<kGroupVectors>(own);
    });
  }

  // A NaN reaches all results of its group, so it cannot be lost here.
  template <int Count>
  INLINE static I32 largest_of(const F32* x) {
    if constexpr (Count == 1) {
      return magnitude_bits(*x);
#ifdef __AVX512F__
    } else if constexpr (Count == 4) {
      auto larger = [](F32 a, F32 b) INLINED { return F32(_mm512_maskz_range_ps(-1, a, b, 0b1011)); };
      return I32(larger(larger(x[0], x[1]), larger(x[2], x[3])));
#endif
    } else {
      return max(largest_of<Count / 2>(x), largest_of<Count / 2>(x + Count / 2));
    }
  }

  // Gives the largest of each group.
  INLINE static I32 rotate_all(Group* rotated, Matrix<const float> x, int groups) {
    constexpr int kTogether = greater(1, 8 / kGroupVectors);
    I32 largest[kBlockGroups];
    int group = 0;
    _Pragma("GCC unroll 1") for (; group + kTogether <= groups; group += kTogether) {
      rotate<kTogether>(rotated + group, largest + group, x.from(group));
    }
    if (kTogether > 1 && group < groups) rotate<1>(rotated + group, largest + group, x.from(group));
    clear_past(largest, groups);
    return max_each(largest);
  }

  // Does again just the groups that are not ordinary, as the others may belong to other rows.
  __attribute__((noinline)) static I32 rotate_unusual(Group* rotated, Matrix<const float> x, int groups, I32 largest,
                                                      F32& units) {
    for (int group = 0; group < groups; ++group) {
      if (is_ordinary(largest[group])) continue;
      alignas(kCacheLine) float copy[L::kGroupDepth];
      units[group] = make_ordinary(copy, x.at(group), L::kGroupDepth);
      I32 own;
      rotate<1>(rotated + group, &own, {copy, 0});
      largest[group] = max_across(own)[0];
    }
    return largest;
  }

  // A 16-bit sum has 8 terms. Rounding adds under 2 to their norm, and 202 * 162 is under 2^15. The instruction also
  // saturates on 255 times two neighbours whose sum is over 128, which is why activations get the smaller share.
  template <bool Weights>
  INLINE static F32 least_scale_for_16_bit_sums(const Group* rotated, int groups) {
    constexpr float kMostNorm = Weights ? 200 : 160;
    F32 squares[2 * L::kChains][kBlockGroups], pairs[kBlockGroups];
    for (int group = 0; group < groups; ++group) {
      F32 own[2 * L::kChains] = {}, largest_pair = {};
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int v = 0; v < kWordVectors; ++v) {
          const F32 *x = rotated[group] + 2 * half * kWordVectors + v, even = x[0], odd = x[kWordVectors];
          add_by_chain(own + half * L::kChains, v, even * even + odd * odd);
          largest_pair = max(largest_pair, abs(even + odd));
        }
      }
      UNROLL for (int sum = 0; sum < 2 * L::kChains; ++sum) squares[sum][group] = own[sum];
      pairs[group] = largest_pair;
    }
    F32 most = {};
    for (auto& sum : squares) clear_past(sum, groups), most = max(most, sum_each(sum));
    clear_past(pairs, groups);
    return max(sqrt(most) * (1 / kMostNorm), Weights ? F32{} : max_each(pairs) * (1 / kMostElement));
  }
};

// Only weights. Each group takes the scale that leaves the least error, which may clip its largest element.
struct Int4Block : Int8Block<true> {
  using B = Int8Block<true>;
  using L = Int4Layout<true>;  // VNNI changes only the activations

  static constexpr i64 panel_words(i64 groups) { return L::panel_words(groups); }

  template <bool Weights>
  static void quantize(Word* block, const float* x, int groups) {
    Group rotated[B::kBlockGroups];
    F32 units = splat(1.f);
    const Matrix<const float> rows = {x, L::kGroupDepth};
    I32 largest = B::rotate_all(rotated, rows, groups);
    if (max_across(~is_ordinary(largest) & 1)[0]) largest = B::rotate_unusual(rotated, rows, groups, largest, units);
    for (int group = 0; group < groups; ++group, block += L::row_words(1)) {
      const float scale = largest[group] ? best_scale(rotated[group], F32(largest)[group]) : 0;
      const F32 factor = inverse(splat(scale));
      UNROLL for (int v = 0; v < kWordVectors; ++v) {
        U32 codes = {};
        UNROLL for (int i = 0; i < 4; ++i) {
          const F32 value = rotated[group][i * kWordVectors + v];
          const U32 place = nearest<U32>(abs(value) * factor, [](int level) { return level; });
          codes |= (place | U32(value) >> 31 << 3) << 8 * i;
        }
        store(block + v * kFloats, codes);
      }
      block[L::kScale] = bits_of(scale * units[group]);
    }
  }

  static void place_in_panel(Word* panel, int column, const Word* block, int groups) {
    for (; groups > 0; --groups, block += L::row_words(1), panel += L::panel_words(1)) {
      for (int word = 0; word < kGroupWords; word += 2) {
        panel[word / 2 * L::kWidth + column] = block[word] | block[word + 1] << 4;
      }
      reinterpret_cast<BrainFloat*>(panel + kGroupWords / 2 * L::kWidth)[column] =
          BrainFloat::of(float_of(block[L::kScale]));
    }
  }

 private:
  // For each magnitude, entry(the index of the level that is nearest).
  template <class V>
  INLINE static V nearest(F32 magnitudes, const auto& entry) {
    V found = splat(Lane<V>(entry(0)));
    UNROLL for (int level = 1; level < 8; ++level) {
      found = magnitudes > (L::kLevels[level - 1] + L::kLevels[level]) / 2.f ? splat(Lane<V>(entry(level))) : found;
    }
    return found;
  }

  // Tries levels for the largest element from 60 to 90, and fits a scale to the codes of each by least squares.
  INLINE static float best_scale(const Group& x, float largest) {
    float best = 0, scale = 0;
    for (float top = 60; top <= 90; top += 2.5f) {
      F32 products = {}, squares = {};
      UNROLL for (const F32 vector : x) {
        const F32 levels = nearest<F32>(abs(vector) * (top / largest), [](int level) { return L::kLevels[level]; });
        products += abs(vector) * levels, squares += levels * levels;
      }
      const float product = sum_across(products)[0], fitted = product / sum_across(squares)[0];
      scale = product * fitted > best ? fitted : scale, best = greater(best, product * fitted);
    }
    return float_of((bits_of(scale) + 0x8000) & 0xffff0000);
  }
};

// Quantizes up to a block of a row of x, from `k` on, each element times its factor if there are any.
template <class Block>
void quantize_block(Word* block, const Operand& x, const Operand& factors, i64 row, i64 k) {
  const int depth = lesser<i64>(Block::kBlockDepth, x.shape[1] - k), groups = ceil_div(depth, Block::kGroupDepth);
  const char* from = x.data + (row * x.strides[0] + k * x.strides[1]) * size_of(x.dtype);
  const float* values = reinterpret_cast<const float*>(from);
  alignas(kCacheLine) float copy[Block::kBlockDepth];
  if (x.dtype != DType::f32 || x.strides[1] != 1 || depth != groups * Block::kGroupDepth) {
    __builtin_memset(copy + depth, 0, (groups * Block::kGroupDepth - depth) * sizeof(float));
    load_row(copy, from, x.dtype, x.strides[1], depth), values = copy;
  }
  if (factors) {
    sweep<float>(depth, [&](auto at) INLINED { at.put(copy, at.get(values) * at.get(factors.as<float>() + k)); });
    values = copy;
  }
  Block::template quantize<true>(block, values, groups);
}

// Some rows of activations, or the same columns of each.
struct Part {
  Matrix<Word> to;
  Matrix<const float> x;
  const float* factors;
  i64 rows, columns;

  // Copies `count` elements times their factors, and then zeros up to `padded`.
  INLINE void copy(float* room, i64 row, i64 column, int count, int padded) const {
    const float* from = x.at(row) + column;
    for (int at = count / kFloats * kFloats; at < padded; at += kFloats) store(room + at, pinned(F32{}));
    sweep<float>(count, [&](auto at) INLINED {
      store(room + at.at, factors ? at.get(from) * at.get(factors + column) : at.get(from));
    });
  }
};

// Walks along each row.
template <class Block>
void round_along(const Part& part) {
  alignas(kCacheLine) float room[Block::kBlockDepth];
  for (i64 row = 0; row < part.rows; ++row) {
    Word* to = part.to.at(row);
    for (i64 column = 0; column < part.columns;
         column += Block::kBlockDepth, to += Block::row_words(Block::kBlockGroups)) {
      const int count = lesser<i64>(Block::kBlockDepth, part.columns - column),
                groups = ceil_div(count, Block::kGroupDepth);
      const bool copies = part.factors || count % Block::kGroupDepth;
      if (copies) part.copy(room, row, column, count, groups * Block::kGroupDepth);
      Block::template quantize<false>(to, copies ? room : part.x.at(row) + column, groups);
    }
  }
}

// A scale takes long to work out, so several rows' are under way at once.
void round_blocks(const Part& part) {
  using B = Int16Block;
  constexpr int kRows = 4;
  if (part.factors || part.columns % B::kGroupDepth) return round_along<B>(part);
  for (i64 row = 0; row < part.rows; row += kRows) {
    const int rows = lesser<i64>(kRows, part.rows - row);
    for (i64 column = 0; column < part.columns; column += B::kBlockDepth) {
      const int groups = lesser<i64>(B::kBlockDepth, part.columns - column) / B::kGroupDepth;
      const Matrix<Word> to = part.to.from(row, B::row_words(column / B::kGroupDepth));
      B::Scale scales[kRows];
      for (int r = 0; r < rows; ++r) scales[r] = B::measure(part.x.at(row + r) + column, groups);
      for (int r = 0; r < rows; ++r) B::round(to.at(r), part.x.at(row + r) + column, groups, scales[r]);
    }
  }
}

// int8's groups share nothing, so a block is filled with whichever lie evenly apart.
template <class Block>
void round_groups(const Part& part) {
  constexpr int kDepth = Block::kGroupDepth;
  const i64 groups = ceil_div(part.columns, kDepth);
  if (!part.factors && part.x.row_stride == groups * kDepth && part.columns == groups * kDepth &&
      part.to.row_stride == Block::row_words(groups)) {
    return round_along<Block>({part.to, part.x, nullptr, 1, part.rows * part.columns});
  }
  if (groups >= lesser<i64>(part.rows, Block::kBlockGroups)) return round_along<Block>(part);
  alignas(kCacheLine) float room[Block::kBlockDepth];
  for (i64 row = 0; row < part.rows; row += Block::kBlockGroups) {
    const int rows = lesser<i64>(Block::kBlockGroups, part.rows - row);
    for (i64 column = 0; column < part.columns; column += kDepth) {
      const int count = lesser<i64>(kDepth, part.columns - column);
      const bool copies = part.factors || count < kDepth;
      for (int r = 0; copies && r < rows; ++r) part.copy(room + r * kDepth, row + r, column, count, kDepth);
      Block::template quantize_apart<false>(part.to.from(row, Block::row_words(column / kDepth)),
                                            copies ? Matrix<const float>{room, kDepth} : part.x.from(row, column),
                                            rows);
    }
  }
}

template <class Block>
void quantize_weights(const Operand& out, const Operand& x, const Operand& factors, Context& context) {
  const i64 groups = ceil_div(x.shape[1], Block::kGroupDepth), blocks = ceil_div(groups, Block::kBlockGroups);
  const i64 panels = ceil_div(x.shape[0], Block::kWidth), words = Block::panel_words(groups);
  if (!out.fits_densely(DType::i32, panels, words)) return context.malformed();
  context.parallel(panels * blocks, 0, [&](i64 task, char*) {
    const i64 panel = task / blocks, first = task % blocks * Block::kBlockGroups;
    Word* to = out.as<Word>() + panel * words + Block::panel_words(first);
    for (int column = 0; column < Block::kWidth; ++column) {
      alignas(kCacheLine) Word block[Block::row_words(Block::kBlockGroups)];
      // The last panel is filled up with its last column, whose results nothing stores.
      quantize_block<Block>(block, x, factors, lesser(panel * Block::kWidth + column, x.shape[0] - 1),
                            first * Block::kGroupDepth);
      Block::place_in_panel(to, column, block, lesser<i64>(Block::kBlockGroups, groups - first));
    }
  });
}

}  // namespace

RoundedRows::RoundedRows(const Operand& words, const Operand& factors, WeightFormat format, i64 depth)
    : words_(words), factors_(factors), format_(format), depth_(depth) {
  if (format == WeightFormat::int16) together_ = Int16Layout::kBlockDepth;
  if (format == WeightFormat::int8 || format == WeightFormat::int8_vnni) together_ = Int8Layout<true>::kGroupDepth;
  if (together_) row_words_ = sizes_of(format, depth).row_words;
}

bool RoundedRows::fit(i64 rows) const {
  return together_ && depth_ > 0 && words_ && words_.fits_densely(DType::i32, rows, row_words_) &&
         factors_.fits_densely(DType::f32, depth_);
}

void RoundedRows::write(i64 row, i64 column, const Matrix<const float>& x, i64 rows, i64 columns) const {
  auto part = [&]<class Block>(Block) {
    const Matrix<Word> words = {words_.as<Word>(), row_words_};
    const float* factors = factors_ ? factors_.as<float>() + column : nullptr;
    return Part{words.from(row, Block::row_words(column / Block::kGroupDepth)), x, factors, rows, columns};
  };
  if (format_ == WeightFormat::int16) return round_blocks(part(Int16Block()));
  if (format_ == WeightFormat::int8) return round_groups<Int8Block<false>>(part(Int8Block<false>()));
  round_groups<Int8Block<true>>(part(Int8Block<true>()));
}

void RoundedRows::write_all(Context& context, const Matrix<const float>& x, const Matrix<const float>& other) const {
  // Pieces of about this many elements stay in L1: a few short rows, or part of a long one.
  constexpr i64 kPiece = 4096;
  const i64 rows = words_.shape[0], width = lesser(depth_, kPiece), height = kPiece / width;
  const i64 across = ceil_div(depth_, width);
  context.parallel_ranges(rows * across, width, [&](i64 begin, i64 end) {
    alignas(kCacheLine) float products[kPiece];
    for (i64 count; begin < end; begin += count) {
      const i64 row = begin / across, column = begin % across * width, columns = lesser(width, depth_ - column);
      count = lesser(height, end - begin);
      for (i64 r = 0; other.data && r < count; ++r) {
        const float *left = x.at(row + r, column), *right = other.at(row + r, column);
        sweep<float>(columns, [&](auto at) INLINED { at.put(products + r * width, at.get(left) * at.get(right)); });
      }
      write(row, column, other.data ? Matrix<const float>{products, width} : x.from(row, column), count, columns);
    }
  });
}

void dequantize_int16(float* to, const Word* panel, i64 k, i64 depth) {
  using L = Int16Layout;
  for (const i64 end = k + depth; k < end; ++k, to += L::kWidth) {
    const Word* block = panel + k / L::kBlockDepth * L::panel_words(L::kBlockGroups);
    const Word* words =
        block + (L::kPanelHeader + k % L::kBlockDepth / L::kGroupDepth * kGroupWords + k % kGroupWords) * L::kWidth;
    const int shift = k % L::kGroupDepth < kGroupWords ? 16 : 0;
    UNROLL for (int column = 0; column < L::kWidth; column += kFloats) {
      const I32 whole = I32(load(words + column) << shift) >> 16;
      const F32 scale = F32(load(block + L::kScale * L::kWidth + column));
      // Beside an infinity the other weights are zeros, and stay so. Beside a NaN they all are, so it goes everywhere.
      store(to + column,
            ((whole == 0) & (scale == kInfinity<float>)) ? F32{} : __builtin_convertvector(whole, F32) * scale);
    }
  }
}

// out [rows, words], or for weights [panels, words] <- x [rows, K], factors? [K], other? [rows, K]; format, whether x
// is weights. Weights may be halves, with any strides. Activations are first multiplied by `other`, and those of int4
// are those of int8.
void quantize(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1], &factors = step[2], &other = step[3];
  const auto format = WeightFormat(step.integer(0));
  if (x.rank != 2 || !factors.fits_densely(DType::f32, x.shape[1])) return context.malformed();
  if (!step.integer(1)) {
    const RoundedRows rows(out, factors, format, x.shape[1]);
    auto is_rows = [&](const Operand& y) {
      return !y || (y.fits(DType::f32, x.shape[0], x.shape[1]) && y.strides[1] == 1);
    };
    auto matrix = [](const Operand& y) { return Matrix<const float>{y.as<float>(), y ? y.strides[0] : 0}; };
    const bool fits = rows.fit(x.shape[0]) && is_rows(x) && is_rows(other);
    return fits ? rows.write_all(context, matrix(x), matrix(other)) : context.malformed();
  }
  switch (format) {
    case WeightFormat::int16: return quantize_weights<Int16Block>(out, x, factors, context);
    case WeightFormat::int8: return quantize_weights<Int8Block<false>>(out, x, factors, context);
    case WeightFormat::int8_vnni: return quantize_weights<Int8Block<true>>(out, x, factors, context);
    case WeightFormat::int4:
    case WeightFormat::int4_vnni: return quantize_weights<Int4Block>(out, x, factors, context);
    default: return context.malformed();
  }
}

}  // namespace opserve::ISA
