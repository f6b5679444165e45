// Elementwise functions and dtype conversions over runs of adjacent elements.
#pragma once

#include "simd.h"

namespace opserve::ISA {

template <class T>
struct RowArguments {
  T* out;  // may be one of the inputs
  const T* in[3];
  i64 count;
  Context* context = nullptr;  // for functions that can refuse their data
  i64 size = 0;                // of the axis that `checked_index` indexes
};

template <class T>
using RowFunction = void (*)(const RowArguments<T>&);

// T is float, double or i64. Null if the function is not defined on T. A comparison gives 0 or 1.
template <class T>
RowFunction<T> row_function(MapFunction function);

// For relu and relu6, which a kernel can apply in its registers, their upper bound. For other functions, 0.
template <class T>
INLINE T ceiling_of(MapFunction function) {
  return function == MapFunction::relu ? kInfinity<T> : function == MapFunction::relu6 ? 6 : 0;
}

// Strides count elements.
template <class T>
void load_row(T* to, const char* from, DType dtype, i64 stride, i64 count);
template <class T>
void store_row(char* to, DType dtype, i64 stride, const T* from, i64 count);

}  // namespace opserve::ISA
