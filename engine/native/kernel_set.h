// The list of kernels. Few files include it, so that adding one compiles little again.
#pragma once

#include "step.h"

namespace opserve {

// Python reads these names, and passes positions in them.
// clang-format off
#define VECTOR_KERNELS(X)                                                                                   \
  X(map) X(matmul) X(integer_matmul) X(quantize) X(norm) X(norm_backward) X(softmax) X(reduce) X(attention) \
  X(attention_backward) X(paged_attention) X(rotary) X(dequantize_blocks) X(pack_blocks) X(quantize_groups) \
  X(expert_matmul) X(expert_outer) X(distance_bias) X(gather_reduce) X(causal_conv) X(delta_rule)     \
  X(windows)
#define INDEXING_KERNELS(X) X(gather) X(scatter_add) X(scatter_elements) X(top_k) X(cum_sum) X(iota) X(literal)
// clang-format on

#define AS_DECLARATION(name) Kernel name;
INDEXING_KERNELS(AS_DECLARATION)

// The kernels of one instruction set.
struct KernelSet {
#define AS_MEMBER(name) Kernel* name;
  VECTOR_KERNELS(AS_MEMBER)
  int panel_bytes;  // the width of a packed right operand's panels
  bool imitates_bfloat16;
  double (*spin_fma)(i64 turns);  // does nothing but multiply and add; gives the count of operations
  FormatSizes (*sizes_of)(WeightFormat format, i64 depth);
};

}  // namespace opserve
