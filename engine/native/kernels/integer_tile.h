// The micro-kernels of integer products. Each multiplies a few rows by a panel, over as much of the depth as shares one
// scale. Its integer sums are exact, so however it takes them they have the same bits.
#pragma once

#include "halves.h"
#include "quantized.h"

namespace opserve::ISA {

// A tile asks for memory after this many words of the depth.
constexpr int kPaceWords = 4;

// Brings memory into L2 at an even pace, `step` bytes on each call. With few rows that is what sets the product's
// speed.
struct PacedPrefetch {
  INLINE void operator()() {
    if (step <= kCacheLine) [[likely]] {
      __builtin_prefetch(next, 0, 2);
    } else {
      _Pragma("GCC unroll 1") for (i64 at = 0; at < step; at += kCacheLine) __builtin_prefetch(next + at, 0, 2);
    }
    next += step;
  }

  const char* next;
  i64 step;
};

// Calls body(0), body(1)... A loop would be unrolled too late for the arrays that it indexes to become registers.
template <int Count>
INLINE void repeat(const auto& body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>)
      INLINED { (body(Index), ...); }(std::make_integer_sequence<int, Count>());
}

template <int Rows, int Vectors>
INLINE void each_sum(const auto& body) {
  repeat<Rows * Vectors>([&](int index) INLINED { body(index / Vectors, index % Vectors); });
}

// Integer additions may be reordered, and a compiler that does so runs out of registers. This keeps a sum as written.
// It takes a copy, because GCC leaves an array in memory if assembly names one of its elements.
template <class V>
INLINE V pinned(V sum) {
#ifdef __x86_64__
  asm volatile("" : "+v"(sum));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

// A pointer to each row. Hiding them keeps the compiler from working out every word's offset and spilling those.
template <int Rows>
struct RowPointers {
  INLINE explicit RowPointers(Matrix<const Word> a) {
    repeat<Rows>([&](int r) INLINED { rows[r] = a.at(r); });
  }
  INLINE U32 splat_word(int r, int word) const { return splat(rows[r][word]); }
  INLINE void advance(int words) {
    repeat<Rows>([&](int r) INLINED {
      const Word* row = rows[r] + words;
      asm volatile("" : "+r"(row));
      rows[r] = row;
    });
  }

  const Word* rows[Rows];
};

template <int Vectors>
INLINE void load_words(U32 (&to)[Vectors], const Word* from) {
  UNROLL for (int v = 0; v < Vectors; ++v) to[v] = load(from + v * kLanes<float>);
}

INLINE F32 as_floats(U32 sum) { return __builtin_convertvector(I32(sum), F32); }

// Each `multiply` below takes up to kScaleGroups groups, moves a and b past them, and calls
// done(row, vector, sum times the columns' scales, the row's scale). `kHoldsTotals` says whether it leaves registers
// for the totals in float32.

// Winograd's (a0 + b1)·(a1 + b0) has one multiplication where a0·b0 + a1·b1 has two. It is too large by a0·a1 + b0·b1,
// which the corrections take away. Bit i of `WinogradRows` says whether row i is summed that way.
template <bool Vnni, int TileRows, unsigned WinogradRows>
struct Int16Tile : Int16Layout {
  static constexpr int kRows = TileRows, kScaleGroups = kBlockGroups;
  static constexpr bool kHoldsTotals = false;

  template <int Rows>
  INLINE static void multiply(RowPointers<Rows>& a, const Word*& b, int groups, PacedPrefetch& prefetch,
                              const auto& done) {
    U32 sums[Rows][kVectors], even[kVectors], odd[kVectors];
    load_words(even, b + kCorrection * kWidth);
    each_sum<Rows, kVectors>([&](int r, int v) INLINED {
      sums[r][v] = WinogradRows >> r & 1 ? a.splat_word(r, kCorrection) + even[v] : U32{};
    });
    const Word* column_scales = b + kScale * kWidth;
    a.advance(kRowHeader), b += kPanelHeader * kWidth;
    for (int left = groups * kGroupWords; left > 0; left -= kPaceWords) {
      prefetch();
      UNROLL for (int word = 0; word < kPaceWords; word += WinogradRows ? 2 : 1) {
        load_words(even, b + word * kWidth);
        if (WinogradRows) load_words(odd, b + (word + 1) * kWidth);
        repeat<Rows>([&](int r) INLINED {
          const U32 first = a.splat_word(r, word), second = WinogradRows ? a.splat_word(r, word + 1) : U32{};
          if (WinogradRows >> r & 1) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              add(sums[r][v], U32(U16(first) + U16(odd[v])), U32(U16(second) + U16(even[v])));
            }
          } else {
            UNROLL for (int v = 0; v < kVectors; ++v) add(sums[r][v], first, even[v]);
            UNROLL for (int v = 0; v < kVectors && WinogradRows; ++v) add(sums[r][v], second, odd[v]);
          }
        });
      }
      a.advance(kPaceWords), b += kPaceWords * kWidth;
    }
    load_words(even, column_scales);
    each_sum<Rows, kVectors>([&](int r, int v) INLINED {
      done(r, v, as_floats(sums[r][v]) * F32(even[v]),
           F32(a.splat_word(r, kScale - kRowHeader - groups * kGroupWords)));
    });
  }

 private:
  INLINE static void add(U32& sum, U32 a, U32 b) {
    if constexpr (Vnni) {
      sum = dot_pairs(sum, a, b);
    } else {
      sum = pinned(sum + multiply_pairs(a, b));
    }
  }
};

// With `Int4`, it looks up each weight's byte as it reads its code.
template <bool Vnni, bool Int4 = false>
struct Int8Tile : std::conditional_t<Int4, Int4Layout<Vnni>, Int8Layout<Vnni>> {
  using L = std::conditional_t<Int4, Int4Layout<Vnni>, Int8Layout<Vnni>>;
  using L::kVectors, L::kWidth;
  static constexpr int kRows = (Vnni && !kSignedDots) || kVectorBytes == 64 ? 6 : 4, kScaleGroups = 1;
  // A group is so short that loading and storing its totals would cost a tenth, which is why the panel is narrow.
  static constexpr bool kHoldsTotals = Vnni && kRegisters == 32 && kVectors == 2;

  template <int Rows>
  INLINE static void multiply(RowPointers<Rows>& a, const Word*& b, int, PacedPrefetch& prefetch, const auto& done) {
    U32 sums[Rows][kVectors], wide[Rows][kVectors], weights[kVectors];
    UNROLL for (int chain = 0; chain < L::kChains; ++chain) {
      each_sum<Rows, kVectors>([&](int r, int v) INLINED {
        sums[r][v] = L::kWeightZero ? a.splat_word(r, L::kCorrections + chain) : U32{};
      });
      UNROLL for (int word = chain * L::kChainWords; word < (chain + 1) * L::kChainWords; ++word) {
        if (word % kPaceWords == 0) prefetch();
        load_weights(weights, b, word);
        repeat<Rows>([&](int r) INLINED { add(sums[r], weights, a.rows[r], word); });
      }
      each_sum<Rows, kVectors>([&](int r, int v) INLINED {
        const U32 sum = Vnni ? sums[r][v] : multiply_pairs(sums[r][v], U32{} + 0x00010001);
        wide[r][v] = chain ? wide[r][v] + sum : sum;
      });
    }
    const auto* halves = reinterpret_cast<const BrainFloat*>(b + L::panel_words(1)) - kWidth;
    F32 scales[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = widen(halves + v * kLanes<float>);
    each_sum<Rows, kVectors>(
        [&](int r, int v) INLINED { done(r, v, as_floats(wide[r][v]) * scales[v], F32(a.splat_word(r, L::kScale))); });
    a.advance(L::row_words(1)), b += L::panel_words(1);
  }

  // Writes these groups of a panel in int8's layout.
  INLINE static void expand(Word* to, const Word* b, int groups) {
    for (U32 weights[kVectors]; groups > 0; --groups, b += L::panel_words(1), to += Int8Layout<Vnni>::panel_words(1)) {
      UNROLL for (int word = 0; word < kGroupWords; ++word) {
        load_weights(weights, b, word);
        UNROLL for (int v = 0; v < kVectors; ++v) store(to + word * kWidth + v * kLanes<float>, weights[v]);
      }
      __builtin_memcpy(to + kGroupWords * kWidth, b + L::panel_words(1) - kWidth / 2, kWidth / 2 * sizeof(Word));
    }
  }

 private:
  INLINE static void load_weights(U32 (&weights)[kVectors], const Word* group, int word) {
    load_words(weights, group + (Int4 ? word / 2 : word) * kWidth);
    if constexpr (Int4) {
      constexpr auto kTable = []<int... Byte>(std::integer_sequence<int, Byte...>) {
        return Vec<std::uint8_t>{std::uint8_t(L::kWeightZero + (Byte & 8 ? -1 : 1) * L::kLevels[Byte & 7])...};
      }(std::make_integer_sequence<int, kVectorBytes>());
      UNROLL for (int v = 0; v < kVectors; ++v) {
        weights[v] = look_up_bytes(U32(kTable), weights[v] >> word % 2 * 4 & 0x0f0f0f0f);
      }
    }
  }

  // Without VNNI a sum is two 16-bit halves, which may wrap around on their way to a total that fits.
  INLINE static void add(U32* sums, const U32* weights, const Word* row, int word) {
    if constexpr (Vnni) {
      const auto activations = dot_operand(row, word);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = pinned(dot_bytes(sums[v], weights[v], activations));
    } else {
      const U32 activations = splat(row[word]);
      U16 products[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) products[v] = pinned(multiply_bytes(weights[v], activations));
      UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = pinned(U32(U16(sums[v]) + products[v]));
    }
  }
};

}  // namespace opserve::ISA
