// What the kernels that round floats to integers share.
#pragma once

#include "halves.h"

namespace opserve::ISA {

constexpr std::int32_t kInfinityBits = 0x7f800000;
// Adding this rounds a float to a whole number, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;

// As integers these are in the order of the magnitudes, with NaN above infinity.
INLINE I32 magnitude_bits(F32 x) { return I32(x) & 0x7fffffff; }

// Whether numbers whose largest has these `magnitude_bits` can be squared and summed with room to spare.
template <class Bits>
INLINE auto is_ordinary(Bits largest) {
  return (largest == 0) | ((largest > (127 - 50) << 23) & (largest < (127 + 50) << 23));
}

// Copies numbers so that they are ordinary, and gives what to multiply their scale by. One infinity outweighs the rest,
// so only its sign is kept. Several might cancel, and count as NaN.
inline float make_ordinary(float* to, const float* from, int count) {
  int non_finite = 0;
  float largest = 0;
  for (int i = 0; i < count; ++i) {
    const float x = to[i] = read(from + i);
    non_finite += __builtin_isnan(x) ? 2 : bool(__builtin_isinf(x)), largest = greater(largest, __builtin_fabsf(x));
  }
  if (non_finite) {
    for (int i = 0; i < count; ++i) to[i] = __builtin_isinf(to[i]) ? __builtin_copysignf(1, to[i]) : 0;
    return non_finite == 1 ? kInfinity<float> : __builtin_nanf("");
  }
  const float unit = float_of(greater(bits_of(largest) & kInfinityBits, 1u << 23));
  for (int i = 0; i < count; ++i) to[i] /= unit;
  return unit;
}

// What to multiply by to get steps of `scale`. Zeros have a scale of zero.
INLINE F32 inverse(F32 scale) { return scale > 0 ? 1 / scale : F32{}; }

}  // namespace opserve::ISA
