// The rows of the table of weight formats for weights that come quantized. A line of a matrix is a list of blocks, and
// each of its values is
//   scale · small scale · (level of its code − zero) − offset
// where a block has one scale, and each of its groups may have a small scale, which is an integer.
#pragma once

#include <cstdint>

namespace opserve {

// The codes of a group, which is what the activations have one scale for.
struct Codes {
  int bits, group;
  bool has_levels = false;  // or else a code is its own level
};

enum class Offset {
  none,
  minimum,     // one for the block, in float16
  minimums,    // that times a small one for each group
  zero_point,  // the scale times a small one for the block
};

struct BlockFormat {
  int values, bytes;  // of a block in its file
  Codes codes;
  int zero, scale_bytes;
  bool has_small_scales;
  Offset offset;
};

// What IQ4's codes stand for, plus 128.
constexpr std::uint8_t kLevels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

}  // namespace opserve

// A name, what a product may multiply in, and a `BlockFormat`. Those of GGUF come first. The rest hold ONNX Runtime's
// MatMulNBits, and are named for their codes, their values and the dtype of their scale.
// clang-format off
#define BLOCK_FORMATS(X)                                                         \
  X(q8_0,       "int8",  32,  34, {8, 32},       128, 2, false, Offset::none)       \
  X(q4_0,       "int8",  32,  18, {4, 32},         8, 2, false, Offset::none)       \
  X(q4_1,       "int8",  32,  20, {4, 32},         0, 2, false, Offset::minimum)    \
  X(q5_0,       "int8",  32,  22, {5, 32},        16, 2, false, Offset::none)       \
  X(q5_1,       "int8",  32,  24, {5, 32},         0, 2, false, Offset::minimum)    \
  X(q4_k,       "int8", 256, 144, {4, 32},         0, 2, true,  Offset::minimums)   \
  X(q5_k,       "int8", 256, 176, {5, 32},         0, 2, true,  Offset::minimums)   \
  X(q6_k,       "int8", 256, 210, {6, 16},        32, 2, true,  Offset::none)       \
  X(iq4_nl,     "int8",  32,  18, {4, 32, true}, 128, 2, false, Offset::none)       \
  X(iq4_xs,     "int8", 256, 136, {4, 32, true}, 128, 2, true,  Offset::none)       \
  X(u4_16_f16,  "",      16,  11, {4, 16},         8, 2, false, Offset::zero_point) \
  X(u4_16_f32,  "",      16,  13, {4, 16},         8, 4, false, Offset::zero_point) \
  X(u4_32_f16,  "int8",  32,  19, {4, 32},         8, 2, false, Offset::zero_point) \
  X(u4_32_f32,  "int8",  32,  21, {4, 32},         8, 4, false, Offset::zero_point) \
  X(u4_128_f32, "int8", 128,  69, {4, 32},         8, 4, false, Offset::zero_point) \
  X(u8_16_f32,  "",      16,  21, {8, 16},       128, 4, false, Offset::zero_point) \
  X(u8_32_f32,  "int8",  32,  37, {8, 32},       128, 4, false, Offset::zero_point)
// clang-format on
