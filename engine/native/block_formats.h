// The formats of weights that come quantized. A row is a list of blocks, and each of its values is
//   scale · small scale · (level of its code − zero) − minimum · small minimum
// where a block has one scale and one minimum, and each 16 or 32 values have the small ones, which are integers.
#pragma once

#include "step.h"

namespace opserve {

struct BlockFormat {
  int values, bytes;  // of a block
  int bits, zero;     // of a code
  bool has_levels;    // or else a code is its own level
  int small_scales;   // for each 32 values
  bool has_minimum, has_small_minimums;
};

// clang-format off
#define BLOCK_FORMATS(X)                          \
  X(q8_0,    32,  34, 8, 128, false, 0, false, false) \
  X(q4_0,    32,  18, 4,   8, false, 0, false, false) \
  X(q4_1,    32,  20, 4,   0, false, 0, true,  false) \
  X(q5_0,    32,  22, 5,  16, false, 0, false, false) \
  X(q5_1,    32,  24, 5,   0, false, 0, true,  false) \
  X(q4_k,   256, 144, 4,   0, false, 1, true,  true)  \
  X(q5_k,   256, 176, 5,   0, false, 1, true,  true)  \
  X(q6_k,   256, 210, 6,  32, false, 2, false, false) \
  X(iq4_nl,  32,  18, 4, 128, true,  0, false, false) \
  X(iq4_xs, 256, 136, 4, 128, true,  1, false, false)
// clang-format on

#define AS_BLOCK_TYPE(name, ...) name,
enum class BlockType { BLOCK_FORMATS(AS_BLOCK_TYPE) count };
#define AS_BLOCK_FORMAT(name, ...) {__VA_ARGS__},
constexpr BlockFormat kBlockFormats[] = {BLOCK_FORMATS(AS_BLOCK_FORMAT)};

// What IQ4's codes stand for, plus 128.
constexpr std::uint8_t kLevels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

}  // namespace opserve
