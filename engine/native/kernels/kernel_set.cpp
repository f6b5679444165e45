#include "../kernel_set.h"

#include "quantized.h"

namespace opserve::ISA {

VECTOR_KERNELS(AS_DECLARATION)

namespace {

double spin_fma(i64 turns) {
  constexpr int kSums = 12;  // more than the multipliers have in flight, and few enough for 16 registers
  volatile float seed = 0.5f;
  const F32 factor = splat(float(seed));
  F32 sums[kSums];
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] = factor + float(i);
  for (i64 turn = 0; turn < turns; ++turn) {
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = fma(sums[i], factor, factor);
  }
  UNROLL for (int i = 0; i < kSums; ++i) seed = sum_across(sums[i])[0];
  return 2.0 * turns * kSums * kLanes<float>;
}

}  // namespace

extern const KernelSet kernels = {VECTOR_KERNELS(AS_ENUMERATOR) kPanelVectors * kVectorBytes, kVectorBytes < 64,
                                  spin_fma, sizes_of};

}  // namespace opserve::ISA
