// How the operands of integer products are held. quantize.cpp writes them, and integer_matmul.cpp reads them.
//
// Everything is in 32-bit words. A row of activations, or a column of weights, is padded with zeros to whole groups of
// 16 words along the depth. In weights each word has the same word of the next kWidth - 1 columns beside it.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

constexpr int kGroupWords = 16;

using Word = std::uint32_t;

// Word i of a group has elements i and i + 16. A block of 16 groups has one scale, and starts with that and its
// correction, which is minus the sum of the products of each even word with the next.
struct Int16Layout {
  static constexpr int kGroupDepth = 2 * kGroupWords, kBlockGroups = 16, kBlockDepth = kBlockGroups * kGroupDepth;
  static constexpr int kVectors = kPanelVectors, kWidth = kVectors * kLanes<float>;
  static constexpr int kScale = 0, kCorrection = 1;
  // A row's header is a whole cache line, so that its groups are aligned.
  static constexpr int kRowHeader = 16, kPanelHeader = 2;

  static constexpr i64 row_words(i64 groups) {
    return ceil_div(groups, kBlockGroups) * kRowHeader + groups * kGroupWords;
  }
  static constexpr i64 panel_words(i64 groups) {
    return (ceil_div(groups, kBlockGroups) * kPanelHeader + groups * kGroupWords) * kWidth;
  }
};

// Writes rows k to k + depth of a panel as floats.
void dequantize_int16(float* to, const Word* panel, i64 k, i64 depth);

// A group is rotated by a Hadamard matrix, and word i has its elements i, i + 16, i + 32 and i + 48. Its scale follows.
// - Weights have 128 added, where the instructions want one operand unsigned. Their scales are in bfloat16.
// - Activations end with the corrections that make up for the 128, one for each chain.
//
// A chain is the words whose products are added up in one register. With VNNI that is the whole group. Without it a
// register holds two 16-bit sums, which have room for a quarter of it unless the steps are made much coarser.
template <bool Vnni>
struct Int8Layout {
  static constexpr int kGroupDepth = 4 * kGroupWords, kChains = Vnni ? 1 : 4, kChainWords = kGroupWords / kChains;
  static constexpr int kWidth = lesser(kPanel<float>, 32), kVectors = kWidth / kLanes<float>;
  static constexpr int kScale = kGroupWords, kCorrections = kScale + 1;
  static constexpr int kWeightZero = Vnni && kSignedDots ? 0 : 128;

  static constexpr i64 row_words(i64 groups) { return groups * (kCorrections + kChains); }
  static constexpr i64 panel_words(i64 groups) { return groups * (kGroupWords * kWidth + kWidth / 2); }
};

// As int8, with the same activations, but each weight is a code for one of 16 levels, which suit the normal
// distribution that the rotation leaves. Word i has the codes of int8's word 2i in its low nibbles, and those of 2i + 1
// in its high ones. No 8 levels have a norm of over 200, so they too fit the 16-bit sums.
template <bool Vnni>
struct Int4Layout : Int8Layout<Vnni> {
  using Int8Layout<Vnni>::kWidth;
  static constexpr int kLevels[8] = {4, 11, 18, 26, 35, 44, 56, 70};  // a code from 8 on is the negative of one

  static constexpr i64 panel_words(i64 groups) { return groups * (kGroupWords / 2 * kWidth + kWidth / 2); }
};

FormatSizes sizes_of(WeightFormat format, i64 depth);

}  // namespace opserve::ISA
