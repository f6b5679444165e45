// The micro-kernel for weights that come quantized. Only the kind of codes is compiled in, to keep its copies few.
#pragma once

#include "blocks.h"
#include "integer_tile.h"

namespace opserve::ISA {

template <bool Vnni, class Packed>
struct BlockTile : BlockLayout {
  using BlockLayout::BlockLayout;
#ifdef OPSERVE_SANITIZE
  static constexpr int kRows = 2;  // taller tiles would take minutes to compile, and change no result
#else
  static constexpr int kRows = Vnni && !kSignedDots ? 6 : 4;
#endif
  static constexpr int kScaleGroups = kMostBlockValues / kGroupDepth;
  static constexpr bool kHoldsTotals = kRegisters == 32 && kVectors == 2;

  template <int Rows>
  INLINE void multiply(RowPointers<Rows>& a, const Word*& b, int units, PacedPrefetch& prefetch,
                       const auto& done) const {
    for (int left = units * kGroupDepth; left > 0; left -= format.values, b += block_words) {
      const Word* packed = codes(b);
      for (int group = 0; group < groups; ++group, packed += Packed::kStored * kWidth) {
        fetch_for_group(prefetch);
        // A second layer that one row needs adds zeros to the others.
        Word refined = 0;
        repeat<Rows>([&](int r) INLINED { refined |= a.rows[r][kLayerWords + kWords + kRowScale]; });
        const int step = refined ? kLayerWords : 2 * kLayerWords;
        _Pragma("GCC unroll 1") for (int at = 0; at < 2 * kLayerWords; at += step, a.advance(step)) {
          U32 sums[Rows][kVectors];
          each_sum<Rows, kVectors>(
              [&](int r, int v) INLINED { sums[r][v] = kCentres ? U32{} : a.splat_word(r, kWords + kRowCorrection); });
          Vnni ? add_bytes(sums, a, packed) : add_in_16_bits(sums, a, packed);
          scale(sums, a, b, group, done);
        }
      }
    }
  }

 private:
  static constexpr int kWords = Packed::kWords, kLayerWords = kWords + kRowTailWords;
  // Levels that fill a byte have their zero at 128. For a signed product that is taken off them, and not off the sum.
  static constexpr bool kFillsBytes = Packed::kBits == 8 || Packed::kHasLevels;
  static constexpr bool kCentres = Vnni && kSignedDots && kFillsBytes;

  // A group's share at once, and each line once: asking again for one that is on its way costs up to a sixth.
  INLINE static void fetch_for_group(PacedPrefetch& prefetch) {
    const i64 bytes = prefetch.step * (kWords / kPaceWords);
    const char* line = prefetch.next;
    prefetch.next += bytes;
    if (bytes <= kCacheLine) return __builtin_prefetch(line, 0, 2);
    line += -reinterpret_cast<std::uintptr_t>(line) % kCacheLine;
    _Pragma("GCC unroll 1") for (; line < prefetch.next; line += kCacheLine) __builtin_prefetch(line, 0, 2);
  }

  // Hiding the pointer makes the compiler load a stored word again, which it would otherwise keep and spill.
  INLINE static void load_levels(U32 (&to)[kVectors], const Word*& packed, int word) {
    asm volatile("" : "+r"(packed));
    UNROLL for (int v = 0; v < kVectors; ++v) to[v] = Packed::levels(packed + v * kLanes<float>, kWidth, word);
  }

  template <int Rows>
  INLINE static void add_bytes(U32 (&sums)[Rows][kVectors], const RowPointers<Rows>& a, const Word*& packed) {
    repeat<kWords>([&](int word) INLINED {
      U32 levels[kVectors];
      load_levels(levels, packed, word);
      UNROLL for (int v = 0; v < kVectors && kCentres; ++v) levels[v] ^= 0x80808080;
      each_sum<Rows, kVectors>([&](int r, int v) INLINED {
        sums[r][v] = pinned(dot_bytes(sums[r][v], levels[v], dot_operand(a.rows[r], word)));
      });
    });
  }

  // Without VNNI, a chain of words is summed in 16 bits: as many as fit when every activation is 127. Not even one word
  // of 8-bit levels does, so those are taken a nibble at a time.
  template <int Rows>
  INLINE static void add_in_16_bits(U32 (&sums)[Rows][kVectors], const RowPointers<Rows>& a, const Word*& packed) {
    constexpr int kLevelBits = kFillsBytes ? 4 : Packed::kBits, kChainWords = 128 >> kLevelBits;
    static_assert(kChainWords * 2 * ((1 << kLevelBits) - 1) * 127 < 1 << 15);
    repeat<(1 + kFillsBytes) * kWords / kChainWords>([&](int chain) INLINED {
      const int shift = chain * kChainWords / kWords * 4;
      U16 halves[Rows][kVectors];
      repeat<kChainWords>([&](int link) INLINED {
        const int word = (chain * kChainWords + link) % kWords;
        U32 levels[kVectors];
        load_levels(levels, packed, word);
        UNROLL for (int v = 0; v < kVectors && kFillsBytes; ++v) levels[v] = levels[v] >> shift & 0x0f0f0f0f;
        each_sum<Rows, kVectors>([&](int r, int v) INLINED {
          const U16 products = multiply_bytes(levels[v], a.splat_word(r, word));
          halves[r][v] = pinned(link ? halves[r][v] + products : products);
        });
      });
      each_sum<Rows, kVectors>([&](int r, int v) INLINED {
        sums[r][v] += multiply_pairs(U32(halves[r][v]), U32{} + (0x00010001 << shift));
      });
    });
  }

  // The offset comes before the row's scale, which may be infinite.
  template <int Rows>
  INLINE void scale(const U32 (&sums)[Rows][kVectors], const RowPointers<Rows>& a, const Word* block, int group,
                    const auto& done) const {
    auto tail = [&](int r, RowTail word) INLINED { return F32(a.splat_word(r, kWords + word)); };
    auto finish = [&](const auto& product) INLINED {
      each_sum<Rows, kVectors>([&](int r, int v)
                                   INLINED { done(r, v, product(r, v, as_floats(sums[r][v])), tail(r, kRowScale)); });
    };
    F32 factors[kVectors], offsets[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) factors[v] = scales(block, group, v * kLanes<float>);
    if (!Packed::kMayHaveOffsets || format.offset == Offset::none) {
      finish([&](int, int v, F32 sum) INLINED { return sum * factors[v]; });
    } else if (format.offset == Offset::zero_point) {
      UNROLL for (int v = 0; v < kVectors; ++v) offsets[v] = zero_points(block, v * kLanes<float>);
      finish([&](int r, int v, F32 sum) INLINED { return fma(offsets[v], tail(r, kRowNegatedSum), sum) * factors[v]; });
    } else {
      UNROLL for (int v = 0; v < kVectors; ++v) offsets[v] = minimums(block, group, v * kLanes<float>);
      finish([&](int r, int v, F32 sum) INLINED { return fma(sum, factors[v], offsets[v] * tail(r, kRowNegatedSum)); });
    }
  }
};

}  // namespace opserve::ISA
