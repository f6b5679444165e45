// How the operands of integer products are held. quantize.cpp writes them, and integer_matmul.cpp reads them.
//
// Everything is in 32-bit words. A row of activations, or a column of weights, is padded with zeros to whole groups of
// 32 along the depth, and 16 groups make a block. In weights each word has the same word of the next kPanel - 1 columns
// beside it. A change to a layout needs a new LAYOUT in precisions.py, as packed weights are kept in files.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

constexpr int kGroupDepth = 32, kBlockGroups = 16, kBlockDepth = kBlockGroups * kGroupDepth;
constexpr int kWidth = kPanel<float>;

using Word = std::uint32_t;

// A block has one scale. It holds that, its correction, and then 16 words for each group: word i has elements i and
// i + 16. The correction is minus the sum of the products of each even word with the next.
struct Int16Layout {
  static constexpr int kScale = 0, kCorrection = 1, kGroupWords = 16;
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

// A group is rotated by a Hadamard matrix, and has its own scale. Word i of its 8 has the elements from 4i on.
// - Weights have 128 added, as the instructions want one operand unsigned. Their scales follow, in bfloat16.
// - Activations add their scale, and what makes up for the 128: for each half of a word, and for the whole. Each of
//   these 11 words has the same word of the block's other groups beside it.
struct Int8Layout {
  static constexpr int kGroupWords = 8, kScale = 8, kHalfCorrections = 9, kCorrection = 10;
  static constexpr int kRowBlockWords = 11 * kBlockGroups, kPanelGroupWords = kGroupWords * kWidth + kWidth / 2;

  static constexpr i64 row_words(i64 groups) { return ceil_div(groups, kBlockGroups) * kRowBlockWords; }
  static constexpr i64 panel_words(i64 groups) { return groups * kPanelGroupWords; }
};

}  // namespace opserve::ISA
