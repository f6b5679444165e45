// Turns floats into the operands of integer products. Each scale is as small as it can be without letting a sum
// overflow, whatever the other operand holds: by Cauchy-Schwarz, a sum is at most the product of the two norms.
//
// Nothing here is fused, or summed in an order that depends on the vectors' width, so every instruction set agrees.
#include "functions.h"
#include "halves.h"
#include "quantized.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;
constexpr std::int32_t kInfinityBits = 0x7f800000;
// Adding this rounds a float to a whole number, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;

// As integers these are in the order of the magnitudes, with NaN above infinity.
INLINE I32 magnitude_bits(F32 x) { return I32(x) & 0x7fffffff; }

// Powers of two that bring the largest magnitude near 1 and back, so that no square overflows or vanishes.
struct Exponent {
  INLINE explicit Exponent(I32 largest) : is_zero(largest == 0) {
    const I32 bits = min(max(largest & kInfinityBits, I32{} + (1 << 23)), I32{} + (253 << 23));
    up = F32(bits), down = F32((254 << 23) - bits);
  }

  // The next float above a step, in its own units and without `DroppedBits`. Even a subnormal one is then no less.
  template <int DroppedBits = 0>
  INLINE F32 scale(F32 step) const {
    return F32(((I32(step * up) >> DroppedBits) + 1) << DroppedBits);
  }
  // Zero stays zero, and slows no multiplication as a subnormal would.
  INLINE F32 stored(F32 scale) const { return F32(I32(scale) & ~is_zero); }

  I32 is_zero;
  F32 up, down;
};

// Leaves finite numbers in x, and gives what to multiply their scale by. One infinity outweighs the rest, so only its
// sign is kept. Several might cancel, and count as NaN.
float remove_non_finite(float* x, i64 count) {
  int found = 0;
  for (i64 i = 0; i < count; ++i) found += __builtin_isnan(x[i]) ? 2 : bool(__builtin_isinf(x[i]));
  if (!found) return 1;
  for (i64 i = 0; i < count; ++i) x[i] = __builtin_isinf(x[i]) ? __builtin_copysignf(1, x[i]) : 0;
  return found == 1 ? kInfinity<float> : __builtin_nanf("");
}

// Each `quantize` below takes whole groups, and gives false if they hold something that is not finite.

struct Int16Block : Int16Layout {
  // Rounding adds under 12 to a block's norm, and 46,012 squared is under 2^31. The product adds an element of one
  // operand to one of the other, so each has 15 bits.
  static constexpr float kMostNorm = 46000, kMostElement = 16383;
  static constexpr int kScaleDepth = kBlockDepth;

  static float* scales(Word* block) { return reinterpret_cast<float*>(block + kScale); }

  template <bool Weights>
  static bool quantize(Word* block, const float* x, int groups) {
    constexpr int kVectors = kGroupDepth / kFloats, kHalf = kVectors / 2;
    auto each_vector = [&](const auto& body) INLINED {
      for (const float* group = x; group < x + groups * kGroupDepth; group += kGroupDepth) {
        UNROLL for (int v = 0; v < kVectors; ++v) body(v, load(group + v * kFloats));
      }
    };
    I32 largest = {};
    each_vector([&](int, F32 vector) INLINED { largest = max(largest, magnitude_bits(vector)); });
    largest = max_across(largest);
    if (largest[0] >= kInfinityBits) return false;

    const Exponent exponent(largest);
    F32 squares[kVectors] = {};
    each_vector([&](int v, F32 vector) INLINED { vector *= exponent.down, squares[v] += vector * vector; });
    UNROLL for (int half = kHalf; half > 0; half /= 2) {
      UNROLL for (int v = 0; v < half; ++v) squares[v] += squares[v + half];
    }
    const F32 norm = splat(__builtin_sqrtf(sum_across(squares[0])[0]));
    const F32 scale = exponent.scale(max(norm * (1 / kMostNorm), F32(largest) * exponent.down * (1 / kMostElement)));
    const F32 factor = 1 / (scale * exponent.down);

    U32 neighbours = {};
    for (int group = 0; group < groups; ++group, x += kGroupDepth) {
      auto whole = [&](int v) INLINED { return U32(load(x + v * kFloats) * exponent.down * factor + kRounder); };
      UNROLL for (int v = 0; v < kHalf; ++v) {
        const U32 words = (whole(v) & 0xffff) | whole(v + kHalf) << 16;
        store(block + kRowHeader + group * kGroupWords + v * kFloats, words);
        neighbours += multiply_pairs(words, U32(Vec<std::uint64_t>(words) >> 32));
      }
    }
    block[kScale] = bits_of(exponent.stored(scale)[0]), block[kCorrection] = -sum_across(neighbours)[0];
    return true;
  }

  static void place_in_panel(Word* panel, int column, const Word* block, int groups) {
    for (int word = 0; word < kPanelHeader; ++word) panel[word * kWidth + column] = block[word];
    for (int word = 0; word < groups * kGroupWords; ++word) {
      panel[(kPanelHeader + word) * kWidth + column] = block[kRowHeader + word];
    }
  }
};

// Without VNNI a group is summed in two 16-bit halves, each over 16 elements. Rounding adds at most 2 to a half's norm,
// and 202 * 162 is under 2^15. The instruction also saturates on 255 times two neighbours whose sum is over 128, which
// is why activations get the smaller share. The rotation spreads an outlier over its group, and that wins back more
// accuracy than these bounds cost.
struct Int8Block : Int8Layout {
  static constexpr float kMostWeightNorm = 200, kMostActivationNorm = 160, kMostElement = 127;
  static constexpr int kScaleDepth = kGroupDepth;

  static float* scales(Word* block) { return reinterpret_cast<float*>(block + kScale * kBlockGroups); }

  template <bool Weights>
  static bool quantize(Word* block, const float* x, int groups) {
    for (int first = 0; first < groups; first += kFloats) {
      if (!quantize_on_lanes<Weights>(block + first, x + first * kGroupDepth, groups - first)) return false;
    }
    return true;
  }

  static void place_in_panel(Word* panel, int column, const Word* block, int groups) {
    for (int group = 0; group < groups; ++group, panel += kPanelGroupWords) {
      for (int word = 0; word < kGroupWords; ++word) panel[word * kWidth + column] = block[word * kBlockGroups + group];
      reinterpret_cast<std::uint16_t*>(panel + kGroupWords * kWidth)[column] =
          block[kScale * kBlockGroups + group] >> 16;
    }
  }

 private:
  // The stages of a Walsh-Hadamard transform that pair elements from `First` to less than `End` apart.
  template <int First, int End>
  INLINE static void butterflies(F32* x) {
    UNROLL for (int apart = First; apart < End; apart *= 2) {
      UNROLL for (int i = 0; i < End; i += First) {
        if (i & apart) continue;
        const F32 sum = x[i] + x[i + apart], difference = x[i] - x[i + apart];
        x[i] = sum, x[i + apart] = difference;
      }
    }
  }

  // One group lies on each lane, so nothing is summed across them.
  template <bool Weights>
  INLINE static bool quantize_on_lanes(Word* words, const float* from, int groups) {
    F32 x[kGroupDepth];
    I32 largest = {};
    for (int i = 0; i < kGroupDepth; i += kFloats) {
      F32 square[kFloats];
      UNROLL for (int lane = 0; lane < kFloats; ++lane) {
        square[lane] = load(from + lesser(lane, groups - 1) * kGroupDepth + i);
      }
      transpose(square);
      UNROLL for (int j = 0; j < kFloats; ++j) largest = max(largest, magnitude_bits(x[i + j] = square[j]));
    }
    if (max_across(largest)[0] >= kInfinityBits) return false;

    const Exponent exponent(largest);
    for (int i = 0; i < 4; ++i) {
      UNROLL for (int j = 0; j < kGroupDepth; j += 4) x[i + j] *= exponent.down;
      butterflies<4, kGroupDepth>(x + i);
    }
    F32 squares[2] = {}, most[2] = {};
    for (int i = 0; i < kGroupDepth; i += 4) {
      butterflies<1, 4>(x + i);
      UNROLL for (int half = 0; half < 2; ++half) {
        const F32 even = x[i + 2 * half], odd = x[i + 2 * half + 1], either = max(abs(even), abs(odd));
        squares[half] += even * even + odd * odd;
        most[half] = max(most[half], Weights ? either : max(either, abs(even + odd)));
      }
    }
    constexpr float kMostNorm = Weights ? kMostWeightNorm : kMostActivationNorm;
    const F32 step =
        max(sqrt(max(squares[0], squares[1])) * (1 / kMostNorm), max(most[0], most[1]) * (1 / kMostElement));
    // Rotating both operands multiplies their product by 32, which the activations' scale undoes.
    constexpr float kGain = Weights ? 1 : kGroupDepth;
    const F32 scale = exponent.scale<Weights ? 16 : 0>(step * (1 / kGain)),
              factor = 1 / (scale * exponent.down * kGain);

    U16 sums = {};
    for (int word = 0; word < kGroupWords; ++word) {
      U32 bytes = U32{} - bits_of(kRounder) * 0x01010101;  // which comes with each of the four
      UNROLL for (int i = 0; i < 4; ++i) bytes += U32(x[4 * word + i] * factor + (kRounder + 128)) << 8 * i;
      if (!Weights) bytes ^= 0x80808080;
      sums += multiply_bytes(U32{} + 0x01010101, bytes);
      store(words + word * kBlockGroups, bytes);
    }
    store(words + kScale * kBlockGroups, U32(exponent.stored(scale)));
    store(words + kHalfCorrections * kBlockGroups, U32(-sums << 7));
    store(words + kCorrection * kBlockGroups, -multiply_pairs(U32(sums), U32{} + 0x00010001) << 7);
    return true;
  }
};

// Quantizes up to a block of a row of x, from `k` on.
template <class Block, bool Weights>
void quantize_block(Word* block, const Operand& x, i64 row, i64 k) {
  const int depth = lesser<i64>(kBlockDepth, x.shape[1] - k), groups = ceil_div(depth, kGroupDepth);
  const char* from = x.data + (row * x.strides[0] + k * x.strides[1]) * size_of(x.dtype);
  const bool is_ready = x.dtype == DType::f32 && x.strides[1] == 1 && depth == groups * kGroupDepth;
  if (is_ready && Block::template quantize<Weights>(block, reinterpret_cast<const float*>(from), groups)) return;

  alignas(kCacheLine) float copy[kBlockDepth] = {};
  load_row(copy, from, x.dtype, x.strides[1], depth);
  if (Block::template quantize<Weights>(block, copy, groups)) return;

  float factors[kBlockGroups];
  const int scales = ceil_div(depth, Block::kScaleDepth);
  for (int i = 0; i < scales; ++i) factors[i] = remove_non_finite(copy + i * Block::kScaleDepth, Block::kScaleDepth);
  Block::template quantize<Weights>(block, copy, groups);
  for (int i = 0; i < scales; ++i) Block::scales(block)[i] *= factors[i];
}

template <class Block>
void quantize_rows(const Operand& out, const Operand& x, Context& context) {
  const i64 depth = x.shape[1], words = Block::row_words(ceil_div(depth, kGroupDepth));
  if (!out.fits_densely(DType::i32, x.shape[0], words)) return context.malformed();
  const i64 blocks = ceil_div(depth, kBlockDepth);
  context.parallel_ranges(x.shape[0] * blocks, lesser<i64>(depth, kBlockDepth), [&](i64 begin, i64 end) {
    for (i64 row = begin / blocks, block = begin % blocks; begin < end; ++begin) {
      Word* to = out.as<Word>() + row * words + block * Block::row_words(kBlockGroups);
      quantize_block<Block, false>(to, x, row, block * kBlockDepth);
      if (++block == blocks) block = 0, ++row;
    }
  });
}

template <class Block>
void quantize_panels(const Operand& out, const Operand& x, Context& context) {
  const i64 groups = ceil_div(x.shape[1], kGroupDepth), blocks = ceil_div(groups, kBlockGroups);
  const i64 panels = ceil_div(x.shape[0], kWidth), words = Block::panel_words(groups);
  if (!out.fits_densely(DType::i32, panels, words)) return context.malformed();
  context.parallel(panels * blocks, 0, [&](i64 task, char*) {
    const i64 panel = task / blocks, first = task % blocks * kBlockGroups;
    Word* to = out.as<Word>() + panel * words + Block::panel_words(first);
    for (int column = 0; column < kWidth; ++column) {
      alignas(kCacheLine) Word block[Block::row_words(kBlockGroups)];
      // The last panel is filled up with its last column, whose results nothing stores.
      quantize_block<Block, true>(block, x, lesser(panel * kWidth + column, x.shape[0] - 1), first * kGroupDepth);
      Block::place_in_panel(to, column, block, lesser<i64>(kBlockGroups, groups - first));
    }
  });
}

}  // namespace

void dequantize_int16(float* to, const Word* panel, i64 k, i64 depth) {
  using L = Int16Layout;
  for (const i64 end = k + depth; k < end; ++k, to += kWidth) {
    const Word* block = panel + k / kBlockDepth * L::panel_words(kBlockGroups);
    const Word* words =
        block + (L::kPanelHeader + k % kBlockDepth / kGroupDepth * L::kGroupWords + k % L::kGroupWords) * kWidth;
    const int shift = k % kGroupDepth < L::kGroupWords ? 16 : 0;
    UNROLL for (int column = 0; column < kWidth; column += kFloats) {
      const I32 whole = I32(load(words + column) << shift) >> 16;
      const F32 scale = F32(load(block + L::kScale * kWidth + column));
      // Beside an infinity the other weights are zeros, and stay so. Beside a NaN they all are, so it goes everywhere.
      store(to + column,
            (whole == 0) & (scale == kInfinity<float>) ? F32{} : __builtin_convertvector(whole, F32) * scale);
    }
  }
}

// out [rows, words], or for weights [panels, words] <- x [rows, K], in float32 or halves; format, whether x is weights
void quantize(const Step& step, Context& context) {
  const auto format = WeightFormat(step.integer(0));
  auto run = [&]<class Block>(Block) {
    (step.integer(1) ? quantize_panels<Block> : quantize_rows<Block>)(step[0], step[1], context);
  };
  if (step[1].rank != 2) return context.malformed();
  format == WeightFormat::int16  ? run(Int16Block())
  : format == WeightFormat::int8 ? run(Int8Block())
                                 : context.malformed();
}

}  // namespace opserve::ISA
