// How weights that come quantized are held, and the activations that they are multiplied by.
//
// A panel is a list of blocks, for kWidth columns at once. Each number has that of the next column beside it. A block
// has its scale, minimum, small scales and small minimums, as far as its format does, and then each group's codes. The
// depth is padded with blocks of zeros to a multiple of kGroupDepth, the unit in which products count it.
//
// A row of activations has two layers for each group: its values as signed bytes, and then what that rounding left out.
// Each ends with the three words of `RowTail`. The second is all zeros, and may be skipped, unless the group has an
// outlier, whose coarse steps would otherwise make most of the product's error.
#pragma once

#include "halves.h"
#include "quantized.h"

namespace opserve::ISA {

using Byte = std::uint8_t;

constexpr int kMostBlockValues = 256;

#define AS_BLOCK_FORMAT(name, precision, ...) {__VA_ARGS__},
constexpr BlockFormat kBlockFormats[] = {BLOCK_FORMATS(AS_BLOCK_FORMAT)};

// Null for a format of another kind.
INLINE const BlockFormat* block_format(WeightFormat format) {
  const auto index = std::size_t(format) - std::size_t(WeightFormat::q8_0);
  return index < sizeof kBlockFormats / sizeof(BlockFormat) ? kBlockFormats + index : nullptr;
}

// A block out of its file's layout. Only what its format has is set.
struct ParsedBlock {
  Byte codes[kMostBlockValues];
  float scale, minimum;
  std::int8_t small_scales[kMostBlockValues / 16], small_minimums[kMostBlockValues / 32];
};

void parse_block(ParsedBlock& block, WeightFormat format, const Byte* bytes);

// The scale; minus the weights' zero times the sum of the bytes; and minus that sum, as a float.
enum RowTail { kRowScale, kRowCorrection, kRowNegatedSum, kRowTailWords };

// Word i of a group has codes 4i to 4i + 3, a byte each. The first kStored words are in the low bits of those that are
// stored, and the others follow each other through the bits that this leaves.
template <int Bits, int Group, bool HasLevels = false>
struct PackedCodes {
  static constexpr int kBits = Bits, kGroup = Group, kWords = Group / 4, kStored = kWords * Bits / 8;
  static constexpr bool kHasLevels = HasLevels, kMayHaveOffsets = !HasLevels && Bits != 6;

  INLINE static bool holds(const Codes& codes) {
    return codes.bits == Bits && codes.group == Group && codes.has_levels == HasLevels;
  }

  // Calls piece(stored word, how far its bits lie above their place in the code, their mask in that place).
  INLINE static void each_piece(int word, const auto& piece) {
    if (word < kStored) return piece(word, 0, mask(0, Bits));
    constexpr int kSpare = 8 - Bits;
    UNROLL for (int stored = 0; stored < kStored; ++stored) {
      const int place = stored * kSpare - (word - kStored) * Bits;
      const int begin = greater(place, 0), end = lesser(place + kSpare, Bits);
      if (begin < end) piece(stored, Bits - place, mask(begin, end));
    }
  }

  // The levels of one word of some columns. Their stored words lie `stride` apart.
  INLINE static U32 levels(const Word* from, int stride, int word) {
    U32 codes = {};
    each_piece(
        word, [&](int stored, int shift, Word bits) INLINED { codes |= load(from + stored * stride) >> shift & bits; });
    if constexpr (!HasLevels) return codes;
    constexpr auto kTable = []<int... Index>(std::integer_sequence<int, Index...>) {
      return Vec<Byte>{kLevels[Index % 16]...};
    }(std::make_integer_sequence<int, kVectorBytes>());
    return look_up_bytes(U32(kTable), codes);
  }

 private:
  INLINE static constexpr Word mask(int begin, int end) { return ((1u << end) - (1u << begin)) * 0x01010101; }
};

// Calls body(the one of `Kinds` that holds these codes), and says whether there is one.
template <class... Kinds>
struct CodeKinds {
  INLINE static bool choose(const Codes& codes, const auto& body) {
    return (... || (Kinds::holds(codes) && (body(Kinds()), true)));
  }
  template <class... More>
  using And = CodeKinds<Kinds..., More...>;
};
using IntegerCodes =
    CodeKinds<PackedCodes<4, 32>, PackedCodes<4, 32, true>, PackedCodes<5, 32>, PackedCodes<6, 16>, PackedCodes<8, 32>>;
using AllCodes = IntegerCodes::And<PackedCodes<4, 16>, PackedCodes<8, 16>>;

struct BlockLayout {
  static constexpr int kGroupDepth = 4 * kGroupWords, kWidth = Int8Layout<true>::kWidth,
                       kVectors = kWidth / kLanes<float>;

  INLINE explicit BlockLayout(const BlockFormat& from) : format(from), groups(from.values / from.codes.group) {
    const Offset offset = format.offset;
    minimum_at = format.scale_bytes * kWidth;
    small_scales_at = minimum_at + (offset == Offset::minimum || offset == Offset::minimums) * 2 * kWidth;
    small_minimums_at = small_scales_at + format.has_small_scales * groups * kWidth;
    codes_at = small_minimums_at + (offset == Offset::minimums ? groups : offset == Offset::zero_point) * kWidth;
    block_words = (codes_at + format.values * format.codes.bits / 8 * kWidth) / sizeof(Word);
  }

  INLINE i64 row_words(i64 units) const {
    return 2 * units * (kGroupWords + kGroupDepth / format.codes.group * kRowTailWords);
  }
  INLINE i64 panel_words(i64 units) const {
    return (units * kGroupDepth >> __builtin_ctz(format.values)) * block_words;
  }

  // Each of these is for a vector of a block's columns, from `column` on.
  INLINE F32 scales(const Word* block, int group, int column) const {
    const F32 whole = format.scale_bytes == 2 ? widen(at<Half>(block, 0) + column) : load(at<float>(block, 0) + column);
    return format.has_small_scales ? whole * small(block, small_scales_at + group * kWidth + column) : whole;
  }
  INLINE F32 zero_points(const Word* block, int column) const { return small(block, small_minimums_at + column); }
  INLINE F32 minimums(const Word* block, int group, int column) const {
    const F32 whole = widen(at<Half>(block, minimum_at) + column);
    return format.offset == Offset::minimums ? whole * small(block, small_minimums_at + group * kWidth + column)
                                             : whole;
  }
  INLINE const Word* codes(const Word* block) const { return at<Word>(block, codes_at); }

  BlockFormat format;
  int groups;                                                    // in a block
  int minimum_at, small_scales_at, small_minimums_at, codes_at;  // in bytes
  int block_words;

 private:
  template <class T>
  INLINE static const T* at(const Word* block, int bytes) {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(block) + bytes);
  }
  INLINE static F32 small(const Word* block, int bytes) {
    return __builtin_convertvector(load_signed_bytes(at<char>(block, bytes)), F32);
  }
};

// Writes rows k to k + depth of a panel as floats. Both are multiples of a group.
void widen_blocks(Matrix<float> to, const BlockLayout& layout, const Word* panel, i64 k, i64 depth);

}  // namespace opserve::ISA
