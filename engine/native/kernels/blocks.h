// A block of quantized weights, taken out of its file's layout.
#pragma once

#include "../block_formats.h"

namespace opserve::ISA {

using Byte = std::uint8_t;

constexpr int kMostBlockValues = 256;

// Only what its format has is set.
struct ParsedBlock {
  Byte codes[kMostBlockValues];
  float scale, minimum;
  std::int8_t small_scales[kMostBlockValues / 16];
  Byte small_minimums[kMostBlockValues / 32];
};

void parse_block(ParsedBlock& block, BlockType type, const Byte* bytes);

}  // namespace opserve::ISA
