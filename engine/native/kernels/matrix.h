// Small matrices in cache: their products, and copies that turn them around.
#pragma once

#include "simd.h"

namespace opserve::ISA {

template <class T>
struct Matrix {
  T* data;
  i64 row_stride, column_stride = 1;

  INLINE T* at(i64 row, i64 column = 0) const { return data + row * row_stride + column * column_stride; }
  INLINE Matrix from(i64 row, i64 column = 0) const { return {at(row, column), row_stride, column_stride}; }
  INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// to = factor * from, with any strides. Adjacent columns keep their bits if the factor is 1.
template <class T>
void copy_matrix(Matrix<T> to, Matrix<T> from, i64 rows, i64 columns, T factor = 1);

// A tile of the result stays in registers: 6 rows of 4 vectors where there are 32, and of 2 where there are 16. That
// leaves room for a row of b and one element of a.
constexpr int kPanelVectors = kRegisters / 8, kTileRows = 6;
template <class T>
constexpr int kPanel = kPanelVectors * kLanes<T>;

// Memory that is needed next. A product brings it into L2 while it multiplies.
struct Prefetch {
  const char* data = nullptr;
  i64 bytes = 0;  // of each row
  i64 rows = 1, stride = 0;
};

// The memory of a matrix, or none if it has wide gaps.
template <class T>
INLINE Prefetch memory_of(Matrix<T> x, i64 rows, i64 columns) {
  const i64 span = (rows - 1) * x.row_stride + (columns - 1) * x.column_stride + 1;
  const bool compact = rows > 0 && x.row_stride >= 0 && x.column_stride >= 0 && span < 2 * rows * columns;
  return {reinterpret_cast<const char*>(x.data), compact ? span * i64(sizeof(T)) : 0};
}

// The same, or else its rows one by one, such as those of one head among several.
template <class T>
INLINE Prefetch rows_of(Matrix<T> x, i64 rows, i64 columns) {
  const Prefetch whole = memory_of(x, rows, columns);
  if (whole.bytes || rows < 2 || x.column_stride != 1 || x.row_stride < 0) return whole;
  return {whole.data, columns * i64(sizeof(T)), rows, x.row_stride * i64(sizeof(T))};
}

// A left operand whose depth comes in `runs`. Run k of row r starts at a.data + row_starts[r] + run_starts[k * step].
struct Scattered {
  const int *row_starts, *run_starts;
  i64 runs, step;
};

// c = a * b, and then whatever is given: + c (times `keep`, by column), + bias, `rectified` at the ceiling, + residual.
// Each element is summed in the order of `depth`, whatever the other sizes are. The columns of all but `a` are
// adjacent.
template <class T>
struct Product {
  i64 rows, columns, depth;
  Matrix<T> a, b, c;
  bool accumulates = false;
  const T* keep = nullptr;
  const T* bias = nullptr;
  Matrix<T> residual = {};
  Prefetch prefetch = {};
  bool c_is_far = false;  // not in L1, so each tile asks for its part before it multiplies
  Scattered scattered = {};
  T ceiling = 0;
};

// For up to kPanel columns.
template <class T>
using PanelKernel = void (*)(const Product<T>&);
template <class T>
PanelKernel<T> panel_kernel(i64 columns);
// The same for a product whose `a` is scattered. Its `depth` is that of one run.
PanelKernel<float> scattered_panel_kernel(i64 columns);

// For any number of columns, and a product with nothing but c to add.
template <class T>
INLINE void multiply(Product<T> product) {
  for (i64 left = product.columns; left > 0; left -= kPanel<T>) {
    product.columns = lesser<i64>(left, kPanel<T>);
    panel_kernel<T>(product.columns)(product);
    product.b.data += kPanel<T>, product.c.data += kPanel<T>;
  }
}

}  // namespace opserve::ISA
