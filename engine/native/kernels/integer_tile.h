// The micro-kernels of integer products. Each adds some groups of a few rows, times one panel, to totals in float32.
// Its integer sums are exact, so with or without VNNI it gives the same bits.
#pragma once

#include "halves.h"
#include "quantized.h"

namespace opserve::ISA {

// Every product takes an addition beside it and a register to wait in, so a tile has fewer rows than float32's.
constexpr int kIntegerRows = 4;

// Brings memory into L2 at an even pace: some cache lines for each group that a tile multiplies.
struct PacedPrefetch {
  INLINE PacedPrefetch(const Prefetch& memory, i64 groups)
      : next(memory.data),
        lines(ceil_div(memory.bytes, groups * kCacheLine)),
        step(lines ? ceil_div(memory.bytes, groups * lines) : 0) {}

  INLINE void operator()() {
    _Pragma("GCC unroll 1") for (i64 line = 0; line < lines; ++line, next += step) __builtin_prefetch(next, 0, 2);
  }

  const char* next;
  i64 lines, step;
};

template <int Rows, class Body>
INLINE void each_sum(const Body& body) {
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < kPanelVectors; ++v) body(r, v); }
}

// Integer additions may be reordered, and a compiler that does so runs out of registers. This keeps a sum as written.
template <class V>
INLINE void pin(V& sum) {
#ifdef __x86_64__
  asm volatile("" : "+v"(sum));
#endif
}

// A pointer to each row. Hiding them keeps the compiler from working out every word's offset and spilling those.
template <int Rows>
struct RowPointers {
  INLINE explicit RowPointers(Matrix<const Word> a) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      rows[r] = a.at(r);
      asm volatile("" : "+r"(rows[r]));
    }
  }
  INLINE U32 splat_word(int r, int word) const { return splat(rows[r][word]); }

  const Word* rows[Rows];
};

INLINE void add_scaled(float* total, U32 sum, F32 column_scales, U32 row_scale) {
  const F32 product = __builtin_convertvector(I32(sum), F32) * column_scales;
  store(total, fma(product, F32(row_scale), load(total)));
}

template <bool Vnni>
struct Int16Tile : Int16Layout {
  template <int Rows>
  INLINE static void multiply(float* totals, Matrix<const Word> a, const Word* b, int groups, PacedPrefetch& prefetch) {
    constexpr int lanes = kLanes<float>;
    for (; groups > 0; groups -= kBlockGroups) {
      const Matrix<const Word> row_header = a;
      const Word* panel_header = b;
      a.data += kRowHeader, b += kPanelHeader * kWidth;
      U32 sums[Rows][kPanelVectors] = {};
      if constexpr (!Vnni) {
        each_sum<Rows>([&](int r, int v) INLINED {
          sums[r][v] = *row_header.at(r, kCorrection) + load(panel_header + kCorrection * kWidth + v * lanes);
        });
      }
      for (int group = lesser(groups, kBlockGroups); group > 0; --group) {
        prefetch();
        const RowPointers<Rows> rows(a);
        UNROLL for (int word = 0; word < kGroupWords; word += 2) {
          U32 even[kPanelVectors], odd[kPanelVectors];
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            even[v] = load(b + word * kWidth + v * lanes), odd[v] = load(b + (word + 1) * kWidth + v * lanes);
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            const U32 first = rows.splat_word(r, word), second = rows.splat_word(r, word + 1);
            UNROLL for (int v = 0; v < kPanelVectors; ++v) add(sums[r][v], first, second, even[v], odd[v]);
          }
        }
        a.data += kGroupWords, b += kGroupWords * kWidth;
      }
      each_sum<Rows>([&](int r, int v) INLINED {
        const F32 scales = F32(load(panel_header + kScale * kWidth + v * lanes));
        add_scaled(totals + r * kWidth + v * lanes, sums[r][v], scales, splat(*row_header.at(r, kScale)));
      });
    }
  }

 private:
  // sum += a0·b0 + a1·b1. Winograd's (a0 + b1)·(a1 + b0) has one multiplication for two, and processors have more
  // adders than multipliers. It is too large by a0·a1 + b0·b1, which the two corrections take away.
  INLINE static void add(U32& sum, U32 a0, U32 a1, U32 b0, U32 b1) {
    if constexpr (Vnni) {
      sum = dot_pairs(dot_pairs(sum, a0, b0), a1, b1);
    } else {
      sum += multiply_pairs(U32(U16(a0) + U16(b1)), U32(U16(a1) + U16(b0))), pin(sum);
    }
  }
};

template <bool Vnni>
struct Int8Tile : Int8Layout {
  template <int Rows>
  INLINE static void multiply(float* totals, Matrix<const Word> a, const Word* b, int groups, PacedPrefetch& prefetch) {
    constexpr int lanes = kLanes<float>;
    for (int group = 0; group < groups; b += kPanelGroupWords) {
      prefetch();
      const RowPointers<Rows> rows(a);
      auto word_of = [&](int r, int word) INLINED { return rows.splat_word(r, word * kBlockGroups); };
      U32 sums[Rows][kPanelVectors];
      each_sum<Rows>([&](int r, int v) INLINED { sums[r][v] = word_of(r, Vnni ? kCorrection : kHalfCorrections); });
      UNROLL for (int word = 0; word < kGroupWords; ++word) {
        U32 weights[kPanelVectors];
        UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = load(b + word * kWidth + v * lanes);
        UNROLL for (int r = 0; r < Rows; ++r) add(sums[r], weights, word_of(r, word));
      }
      const auto* scales = reinterpret_cast<const BrainFloat*>(b + kGroupWords * kWidth);
      F32 column_scales[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) column_scales[v] = widen(scales + v * lanes);
      each_sum<Rows>([&](int r, int v) INLINED {
        const U32 sum = Vnni ? sums[r][v] : multiply_pairs(sums[r][v], U32{} + 0x00010001);
        add_scaled(totals + r * kWidth + v * lanes, sum, column_scales[v], word_of(r, kScale));
      });
      a.data += ++group % kBlockGroups ? 1 : kRowBlockWords - kBlockGroups + 1;
    }
  }

 private:
  // Without VNNI a sum is two 16-bit halves, which may wrap around on their way to a total that fits.
  INLINE static void add(U32* sums, const U32* weights, U32 activations) {
    if constexpr (Vnni) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v] = dot_bytes(sums[v], weights[v], activations);
    } else {
      U16 products[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) products[v] = multiply_bytes(weights[v], activations),
                                                     pin(products[v]);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v] = U32(U16(sums[v]) + products[v]), pin(sums[v]);
    }
  }
};

}  // namespace opserve::ISA
