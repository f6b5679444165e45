// Products of float32 operands that are rounded to bfloat16, and summed in float32.
//
// The instruction multiplies two neighbours along the depth at once, so an operand is held as pairs. A pair is as wide
// as a float and is carried as one, so tiles, panels and packing are those of float32 at half the depth.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

// Only some AVX-512 processors have the two instructions, so they are in assembly, which needs no compiler flag. The
// other sets imitate them, which is slow but lets any machine test all that is built on them.

// The lanes of `low` and then those of `high`, rounded to nearest.
INLINE U16 round_to_bfloat16(F32 low, F32 high) {
#ifdef __AVX512F__
  U16 rounded;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(low), "v"(high));
  return rounded;
#else
  auto round = [](F32 x) INLINED { return U16(x != x ? U32{} + 0x7fc00000 : U32(x) + 0x7fff + (U32(x) >> 16 & 1)); };
  return shuffle<[](int lane) { return 2 * lane + 1; }>(round(low), round(high));
#endif
}

// c + the two products in each lane.
INLINE F32 fma_pairs(F32 a, F32 b, F32 c) {
#ifdef __AVX512F__
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#else
  return fma(F32(U32(a) << 16), F32(U32(b) << 16), fma(F32(U32(a) & 0xffff0000), F32(U32(b) & 0xffff0000), c));
#endif
}

// Each lane of `even` beside the same lane of `odd`.
INLINE F32 pair_lanes(F32 even, F32 odd) {
  const U16 rounded = round_to_bfloat16(even, odd);
  return F32(shuffle<[](int half) { return half / 2 + half % 2 * kLanes<float>; }>(rounded, rounded));
}

// Row i of `to` gets rows 2i and 2i + 1 of `from`, or zeros past its depth. The rows or the columns of `to` are
// adjacent.
void pair_rows(Matrix<float> to, Matrix<float> from, i64 depth, i64 columns);

// For a product whose `a` and `b` are pairs, of up to kPanel columns.
PanelKernel<float> paired_panel_kernel(i64 columns);

// For a product of floats, of up to kPanel columns. `scratch` holds both operands as pairs.
void multiply_rounded(Product<float> product, float* scratch);
INLINE i64 rounding_scratch(i64 rows, i64 depth) { return (rows + kPanel<float>)*ceil_div(depth, 2); }

}  // namespace opserve::ISA
