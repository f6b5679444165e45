// The one table of the ways in which a product's right operand can be held. Python reads it too.
#pragma once

#include <cstdint>

#include "block_formats.h"

// A row has a name; what the product then multiplies in, unless that is its own dtype; and for a format of 32-bit words
// its layout, from kernels/quantized.h. The others are described in kernels/matmul.cpp.
// clang-format off
#define OWN_FORMATS(X)                            \
  X(strided,             "",         void)        \
  X(strided_to_bfloat16, "bfloat16", void)        \
  X(panels,              "",         void)        \
  X(bfloat16_pairs,      "bfloat16", void)        \
  X(int16_to_float32,    "",         Int16Layout) \
  X(int16,               "int16",    Int16Layout) \
  X(int8,                "int8",     Int8Layout<false>) \
  X(int8_vnni,           "int8",     Int8Layout<true>)  \
  X(int4,                "int4",     Int4Layout<false>) \
  X(int4_vnni,           "int4",     Int4Layout<true>)
// clang-format on
#define WEIGHT_FORMATS(X) OWN_FORMATS(X) BLOCK_FORMATS(X)

namespace opserve {

#define AS_FORMAT(name, ...) name,
enum class WeightFormat { WEIGHT_FORMATS(AS_FORMAT) };

// For some depth: the columns of a panel, and the words of a row of activations and of a panel.
struct FormatSizes {
  std::int64_t width, row_words, panel_words;
};

}  // namespace opserve
