#include "matrix.h"

#include "tile.h"

namespace opserve::ISA {
namespace {

template <class T>
using Fused = Vec<T> (*)(Vec<T>, Vec<T>, Vec<T>);

// Columns of `to` and rows of `from` are adjacent.
template <class T>
void copy_turning(Matrix<T> to, Matrix<T> from, i64 rows, i64 columns, T factor) {
  constexpr int lanes = kLanes<T>;
  for (i64 column = 0; column < columns; column += lanes) {
    for (i64 row = 0; row < rows; row += lanes) {
      const int height = lesser<i64>(lanes, rows - row), width = lesser<i64>(lanes, columns - column);
      const T* source = from.data + row + column * from.column_stride;
      T* target = to.data + row * to.row_stride + column;
      Vec<T> block[lanes];
      if (height == lanes && width == lanes) {
        UNROLL for (int i = 0; i < lanes; ++i) block[i] = load(source + i * from.column_stride) * factor;
        transpose(block);
        UNROLL for (int i = 0; i < lanes; ++i) store(target + i * to.row_stride, block[i]);
      } else {
        UNROLL for (int i = 0; i < lanes; ++i) {
          block[i] = i < width ? load(source + i * from.column_stride, height) * factor : Vec<T>{};
        }
        transpose(block);
        UNROLL for (int i = 0; i < lanes; ++i) {
          if (i < height) store(target + i * to.row_stride, block[i], width);
        }
      }
    }
  }
}

}  // namespace

template <class T>
PanelKernel<T> panel_kernel(i64 columns) {
  return choose_panel<T, Fused<T>(fma)>(columns);
}

template <class T>
void copy_matrix(Matrix<T> to, Matrix<T> from, i64 rows, i64 columns, T factor) {
  if (to.column_stride != 1 && to.row_stride == 1)
    return copy_matrix(to.transposed(), from.transposed(), columns, rows, factor);
  if (to.column_stride == 1 && from.column_stride != 1 && from.row_stride == 1)
    return copy_turning(to, from, rows, columns, factor);
  for (i64 row = 0; row < rows; ++row) {
    T *target = to.at(row), *source = from.at(row);
    if (to.column_stride == 1 && from.column_stride == 1) {
      sweep<T>(columns, [&](auto at) INLINED { at.put(target, at.get(source) * factor); });
    } else {
      for (i64 i = 0; i < columns; ++i) target[i * to.column_stride] = read(source + i * from.column_stride) * factor;
    }
  }
}

template PanelKernel<float> panel_kernel<float>(i64);
template PanelKernel<double> panel_kernel<double>(i64);
template void copy_matrix(Matrix<float>, Matrix<float>, i64, i64, float);
template void copy_matrix(Matrix<double>, Matrix<double>, i64, i64, double);

}  // namespace opserve::ISA
