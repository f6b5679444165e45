// What the floating and the integer products share about packed weights.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

// Packed weights have their panels on axis 0. This is the start of the panel that a thread takes first if the product
// has few rows, which is when it would otherwise wait for memory.
INLINE Prefetch first_panel_of(const Operand& weights, i64 thread, i64 threads) {
  constexpr i64 kMostBytes = kVectorBytes == 64 ? 96 << 10 : 16 << 10;
  if (weights.rank < 2) return {};
  const i64 first = ceil_div(thread * weights.shape[0], threads), bytes = weights.strides[0] * size_of(weights.dtype);
  return first < weights.shape[0] ? Prefetch{weights.data + first * bytes, lesser(bytes, kMostBytes)} : Prefetch{};
}

}  // namespace opserve::ISA
