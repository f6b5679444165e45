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

// Joins three lines into a run of triples, as an image's colours become its pixels. Gives how many it has made.
template <class T>
i64 interleave_three(T* to, const T* from, i64 from_stride, i64 count, T factor) {
  constexpr int lanes = kLanes<T>;
  i64 done = 0;
  for (; done + lanes <= count; done += lanes, from += lanes, to += 3 * lanes) {
    const Vec<T> a = load(from), b = load(from + from_stride), c = load(from + 2 * from_stride);
    auto part = [&]<int First>() INLINED {
      constexpr auto of_two = [](int lane) { return (First + lane) / 3 + (First + lane) % 3 % 2 * kLanes<T>; };
      constexpr auto with_third = [](int lane) {
        return (First + lane) % 3 == 2 ? (First + lane) / 3 + kLanes<T> : lane;
      };
      store(to + First, shuffle<with_third>(shuffle<of_two>(a, b), c) * factor);
    };
    part.template operator()<0>(), part.template operator()<lanes>(), part.template operator()<2 * lanes>();
  }
  return done;
}

// Columns of `to` and rows of `from` are adjacent.
template <class T>
INLINE void copy_turning(Matrix<T> to, Matrix<T> from, i64 rows, i64 columns, T factor) {
  constexpr int lanes = kLanes<T>;
  const i64 done =
      columns == 3 && to.row_stride == 3 ? interleave_three(to.data, from.data, from.column_stride, rows, factor) : 0;
  for (i64 column = 0; column < columns; column += lanes) {
    for (i64 row = done; row < rows; row += lanes) {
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
    if (to.column_stride == 1 && from.column_stride == 1 && factor == 1) {
      sweep<T>(columns, [&](auto at) INLINED { at.put(target, at.get(source)); });
    } else if (to.column_stride == 1 && from.column_stride == 1) {
      sweep<T>(columns, [&](auto at) INLINED { at.put(target, at.get(source) * factor); });
    } else {
      for (i64 i = 0; i < columns; ++i) target[i * to.column_stride] = read(source + i * from.column_stride) * factor;
    }
  }
}

template void copy_matrix(Matrix<float>, Matrix<float>, i64, i64, float);
template void copy_matrix(Matrix<double>, Matrix<double>, i64, i64, double);

}  // namespace opserve::ISA
