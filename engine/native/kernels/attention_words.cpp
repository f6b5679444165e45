#include "attention_words.h"

#include "functions.h"
#include "integer_tile.h"
#include "rounding.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;
// No element exceeds its row's norm, and by Cauchy-Schwarz no sum exceeds the product of two norms.
constexpr float kMostNorm = 32760;
// Its reciprocal is finite.
constexpr float kLeastScale = 1e-38f * 2;

// For a row whose squares overflow or vanish in float32. NaN if it is not finite.
__attribute__((noinline)) float careful_scale(const float* x, i64 depth) {
  double squares = 0;
  for (i64 at = 0; at < depth; ++at) squares += double(read(x + at)) * read(x + at);
  return __builtin_sqrt(squares) / kMostNorm + squares * 0;
}

// The low bits of each lane hold x * factor, rounded.
INLINE U32 steps_of(F32 x, F32 factor) { return U32(fma(x, factor, splat(kRounder))); }

// Lane i sums up row i of x as step(total, vector) and combine(total, total) do. Lanes past `rows` repeat the last.
template <class V>
INLINE V reduce_rows(const Matrix<float>& x, i64 rows, i64 depth, const auto& step, const auto& combine) {
  V totals[kFloats] = {};
  const float* last = x.at(rows - 1);
  for (i64 at = 0; at < depth; at += kFloats) {
    const float* row = x.data;
    repeat<kFloats>(
        [&](int r) INLINED { totals[r] = step(totals[r], load(row + at)), row += row == last ? 0 : x.row_stride; });
  }
  return across_each(totals, combine);
}

template <bool Vnni, int Keys>
INLINE U32 add_products(U32 sum, U32 a, U32 b) {
  if constexpr (!Vnni) {
    return pinned(sum + multiply_pairs(a, b));
  } else if constexpr (Keys == 2) {
    return dot_pairs(sum, a, b);
  } else {
    return dot_bytes(sum, a, b);
  }
}

// sums[r][v] = the sum over `words` steps of a[r * a_row] times vector v of b.
template <bool Vnni, int Keys, int Rows, int Vectors>
INLINE void multiply_words(U32 (&sums)[Rows][Vectors], const Word* a, i64 a_row, i64 a_step, const Word* b, i64 b_step,
                           i64 words) {
  each_sum<Rows, Vectors>([&](int r, int v) INLINED { sums[r][v] = U32{}; });
  _Pragma("GCC unroll 1") for (; words > 0; --words, a += a_step, b += b_step) {
    U32 right[Vectors];
    load_words(right, b);
    repeat<Rows>([&](int r) INLINED {
      const U32 left = splat(a[r * a_row]);
      repeat<Vectors>([&](int v) INLINED { sums[r][v] = add_products<Vnni, Keys>(sums[r][v], left, right[v]); });
    });
  }
}

// Calls tile<Rows, Vectors>(row) to cover `rows`, for up to a panel of columns.
template <bool Vnni, int Vectors = kPanelVectors>
INLINE void each_tile(i64 rows, i64 columns, i64 work_of_row, PrefetchQueue& prefetches, const auto& tile) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kFloats)
      return each_tile<Vnni, Vectors - 1>(rows, columns, work_of_row, prefetches, tile);
  }
  i64 row = 0;
  auto take = [&]<int Rows>() INLINED {
    for (; row + Rows <= rows; row += Rows) {
      prefetches.advance(Rows * work_of_row);
      tile.template operator()<Rows, Vectors>(row);
    }
  };
#ifdef OPSERVE_SANITIZE
  take.template operator()<2>();  // taller tiles would take minutes to compile, and change no result
#else
  // Without VNNI the products need registers too.
  constexpr int kTallest = lesser(8, (Vnni || kRegisters == 16 ? 6 : 5) * kPanelVectors / Vectors);
  take.template operator()<kTallest>(), take.template operator()<4>();
#endif
  take.template operator()<1>();
}

}  // namespace

void round_keys(const Matrix<Word>& words, float* scales, const Matrix<float>& x, i64 rows, i64 depth) {
  for (i64 first = 0; first < rows; first += kFloats) {
    const i64 count = lesser<i64>(kFloats, rows - first);
    const F32 squares = reduce_rows<F32>(
        x.from(first), count, depth, [](F32 sum, F32 x) INLINED { return fma(x, x, sum); },
        [](F32 a, F32 b) INLINED { return a + b; });
    store(scales + first, sqrt(squares) * (1 / kMostNorm));
    const I32 is_usual = (squares > 1e-30f) & (squares < 1e30f);
    if (max_across(~is_usual & 1)[0]) [[unlikely]] {
      for (i64 row = 0; row < count; ++row) {
        if (!is_usual[row]) scales[first + row] = greater(careful_scale(x.at(first + row), depth), kLeastScale);
      }
    }
  }
  alignas(kCacheLine) float factors[kFloats];
  for (i64 row = 0; row < rows; ++row) {
    if (row % kFloats == 0) store(factors, 1 / load(scales + row));
    const F32 factor = splat(factors[row % kFloats]);
    const float* from = x.data + row * x.row_stride;
    Word* to = words.data + row * words.row_stride;
    for (const float* end = from + depth; from < end; from += kPairDepth, to += kFloats) {
      store(to, (steps_of(load(from), factor) & 0xffff) | steps_of(load(from + kFloats), factor) << 16);
    }
  }
}

void round_queries(Word* words, float* scales, Word* room, const Matrix<float>& x, i64 rows, i64 depth) {
  const i64 width = round_up(rows, kFloats), count = depth / 2;
  round_keys({room, count}, scales, x, rows, depth);
  __builtin_memset(room + rows * count, 0, (width - rows) * count * sizeof(Word));
  for (i64 row = 0; row < rows; row += kFloats) {
    for (i64 word = 0; word < count; word += kFloats) {
      U32 square[kFloats];
      repeat<kFloats>([&](int i) INLINED { square[i] = load(room + (row + i) * count + word); });
      transpose(square);
      repeat<kFloats>([&](int i) INLINED { store(words + (word + i) * width + row, square[i]); });
    }
  }
}

template <int Keys>
void round_values(const Matrix<Word>& words, float* scales, float* key_scales, const Matrix<float>& x, i64 rows,
                  i64 depth) {
  using W = ValueWords<Keys>;
  for (i64 first = 0; first < rows; first += kFloats) {
    const I32 largest = reduce_rows<I32>(
        x.from(first), lesser<i64>(kFloats, rows - first), depth,
        [](I32 most, F32 x) INLINED { return max(most, magnitude_bits(x)); },
        [](I32 a, I32 b) INLINED { return max(a, b); });
    const I32 is_finite = largest < kInfinityBits;
    store(scales + first, is_finite ? max(F32(largest) * (1 / W::kMostValue), splat(kLeastScale)) : F32{});
    store(key_scales + first, is_finite ? load(key_scales + first) : splat(__builtin_nanf("")));
  }
  alignas(kCacheLine) float factors[kFloats];
  for (i64 row = 0; row < rows; row += Keys) {
    if (row % kFloats == 0) store(factors, 1 / load(scales + row));
    const float* from[Keys];
    F32 factor[Keys];
    repeat<Keys>([&](int key) INLINED {
      from[key] = x.data + lesser(row + key, rows - 1) * x.row_stride,
      factor[key] = splat(factors[row % kFloats + key]);
    });
    Word* to = words.data + row / Keys * words.row_stride;
    for (i64 at = 0; at < depth; at += kFloats) {
      U32 word = {};
      repeat<Keys>([&](int key) INLINED {
        word |= (steps_of(load(from[key] + at), factor[key]) & ((1u << W::kBits) - 1)) << key * W::kBits;
      });
      store(to + at, word);
    }
  }
}

template <bool Vnni>
void multiply_scores(const ScoreProduct& product, PrefetchQueue& prefetches) {
  const ScoreProduct p = product;
  each_tile<Vnni>(p.keys, p.width, 2 * p.words * p.width, prefetches, [&]<int Rows, int Vectors>(i64 row) INLINED {
    constexpr int kWidth = Vectors * kFloats;
    U32 sums[Rows][Vectors];
    multiply_words<Vnni, 2>(sums, p.key_words + row * p.words, p.words, 1, p.query_words, kWidth, p.words);
    float* scores = p.scores + row * kWidth;
    F32 most[Vectors];
    repeat<Vectors>([&](int v) INLINED { most[v] = splat(-kInfinity<float>); });
    each_sum<Rows, Vectors>([&](int r, int v) INLINED {
      const F32 score = as_floats(sums[r][v]) * p.key_scales[row + r] * load(p.query_scales + v * kFloats);
      store(scores + r * kWidth + v * kFloats, score), most[v] = max(score, most[v]);
    });
    if (!p.maxima) return;
    repeat<Vectors>([&](int v) INLINED { store(p.maxima + v * kFloats, max(most[v], load(p.maxima + v * kFloats))); });
  });
}

template <bool Vnni, int Keys>
void multiply_values(const ValueProduct& product, PrefetchQueue& prefetches) {
  const ValueProduct p = product;
  for (i64 column = 0; column < p.columns; column += kPanel<float>) {
    const i64 columns = lesser<i64>(p.columns - column, kPanel<float>);
    each_tile<Vnni>(
        p.queries, columns, Keys * p.words * columns, prefetches, [&]<int Rows, int Vectors>(i64 row) INLINED {
          U32 sums[Rows][Vectors];
          multiply_words<Vnni, Keys>(sums, p.weights + row, 1, p.width, p.values + column, p.columns, p.words);
          F32 totals[Rows][Vectors];
          // Calls body(total, its row, its place in x).
          auto each = [&](float* x, i64 stride, const auto& body) INLINED {
            float* line = x + row * stride + column;
            repeat<Rows>([&](int r) INLINED {
              asm volatile("" : "+r"(line));
              repeat<Vectors>([&](int v) INLINED { body(totals[r][v], row + r, line + v * kFloats); });
              line += stride;
            });
          };
          each_sum<Rows, Vectors>([&](int r, int v)
                                      INLINED { totals[r][v] = as_floats(sums[r][v]) * p.scales[row + r]; });
          if (p.keep) {
            each(p.sums, p.columns, [&](F32& total, i64 query, float* sum) INLINED {
              total = fma(load(sum), splat(p.keep[query]), total);
            });
          }
          if (!p.factors) return each(p.sums, p.columns, [](F32 total, i64, float* sum) INLINED { store(sum, total); });
          // Adding 0 turns -0 into 0, as a hidden block's term would.
          each(p.out.data, p.out.row_stride, [&](F32 total, i64 query, float* out) INLINED {
            store(out, fma(total, splat(p.factors[query]), F32{}));
          });
        });
  }
}

template void round_values<2>(const Matrix<Word>&, float*, float*, const Matrix<float>&, i64, i64);
template void multiply_scores<false>(const ScoreProduct&, PrefetchQueue&);
template void multiply_values<false, 2>(const ValueProduct&, PrefetchQueue&);
#ifdef __AVX2__
template void round_values<4>(const Matrix<Word>&, float*, float*, const Matrix<float>&, i64, i64);
template void multiply_scores<true>(const ScoreProduct&, PrefetchQueue&);
template void multiply_values<true, 2>(const ValueProduct&, PrefetchQueue&);
template void multiply_values<true, 4>(const ValueProduct&, PrefetchQueue&);
#endif

}  // namespace opserve::ISA
