// The two 16-bit floating types. Both widen to float32 exactly.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

INLINE std::uint32_t bits_of(float x) { return __builtin_bit_cast(std::uint32_t, x); }
INLINE float float_of(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

struct Half {
  std::uint16_t bits;

  INLINE float value() const {
    const std::uint32_t magnitude = std::uint32_t(bits & 0x7fff) << 13;
    // Multiplying by 2^112 corrects the exponent's bias, and normalises a subnormal.
    const auto widened = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : bits_of(float_of(magnitude) * 0x1p112f);
    return float_of(widened | std::uint32_t(bits & 0x8000) << 16);
  }
  INLINE static Half of(float x) {
    const std::uint32_t magnitude = bits_of(x) & 0x7fffffff;
    // Beside 0.5, a float's last bit is worth a subnormal half's, so the addition does the rounding.
    const std::uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    const std::uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const std::uint32_t finite = magnitude < bits_of(0x1p-14f) ? subnormal : lesser(normal, 0x7c00u);
    return {std::uint16_t((magnitude > 0x7f800000 ? 0x7e00 : finite) | (bits_of(x) >> 16 & 0x8000))};
  }
};

struct BrainFloat {
  std::uint16_t bits;

  INLINE float value() const { return float_of(std::uint32_t(bits) << 16); }
  INLINE static BrainFloat of(float x) {
    return {std::uint16_t(x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16)};
  }
};

// A vector of floats from as many halves.
INLINE F32 widen(const BrainFloat* from) { return F32(load_zero_extended(from) << 16); }

INLINE F32 widen(const Half* from) {
#if defined(__F16C__) || defined(__aarch64__)
  return load_float16(from);
#else
  const U32 bits = load_zero_extended(from), magnitude = (bits & 0x7fff) << 13;
  const U32 special = U32(I32(magnitude) >= 0x0f800000) & 0x7f800000;
  return F32(U32(F32(magnitude) * 0x1p112f) | special | (bits & 0x8000) << 16);
#endif
}

// For a product whose `b` is a whole panel of halves, which it widens in registers. Its stride counts halves.
PanelKernel<float> widening_panel_kernel(DType weights, i64 columns);

}  // namespace opserve::ISA
