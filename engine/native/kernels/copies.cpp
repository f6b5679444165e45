// Copies of small matrices.
#include "matrix.h"

namespace opserve::ISA {
namespace {

// Copies `width` lines of `height` elements as `height` lines of `width`. A processor follows few streams, so each line
// asks for what comes later in it. Hiding the pointers keeps the compiler from working out every address beforehand and
// spilling them.
template <bool IsWhole, class T>
INLINE void turn_square(T* to, i64 to_stride, const T* from, i64 from_stride, int height, int width, T factor) {
  constexpr int lanes = kLanes<T>, kAhead = 4 * kCacheLine / sizeof(T);
  Vec<T> square[lanes];
  UNROLL for (int i = 0; i < lanes; ++i, from += from_stride) {
    asm volatile("" : "+r"(from));
    square[i] = IsWhole ? load(from) * factor : i < width ? load(from, height) * factor : Vec<T>{};
    if (IsWhole || i < width) __builtin_prefetch(from + kAhead);
  }
  transpose(square);
  UNROLL for (int i = 0; i < lanes; ++i, to += to_stride) {
    asm volatile("" : "+r"(to));
    if (IsWhole || i < height)
      IsWhole ? store(to, square[i]) : store(to, square[i], width), __builtin_prefetch(to + kAhead);
  }
}

// Columns of `to` and rows of `from` are adjacent.
template <class T>
INLINE void copy_turning(Matrix<T> to, Matrix<T> from, i64 rows, i64 columns, T factor) {
  constexpr int lanes = kLanes<T>;
  for (i64 column = 0; column < columns; column += lanes) {
    for (i64 row = 0; row < rows; row += lanes) {
      const int height = lesser<i64>(lanes, rows - row), width = lesser<i64>(lanes, columns - column);
      const T* source = from.data + row + column * from.column_stride;
      T* target = to.data + row * to.row_stride + column;
      if (height == lanes && width == lanes) {
        turn_square<true>(target, to.row_stride, source, from.column_stride, height, width, factor);
      } else {
        turn_square<false>(target, to.row_stride, source, from.column_stride, height, width, factor);
      }
    }
  }
}

}  // namespace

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

template void copy_matrix(Matrix<float>, Matrix<float>, i64, i64, float);
template void copy_matrix(Matrix<double>, Matrix<double>, i64, i64, double);

}  // namespace opserve::ISA
