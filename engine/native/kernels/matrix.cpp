#include "matrix.h"

namespace opserve::ISA {
namespace {

// `Partial` tiles end within their last vector.
template <class T, int Rows, int Vectors, bool Partial>
INLINE void tile(const Product<T>& p, i64 row, const char*& ahead, i64 ahead_step) {
  constexpr int lanes = kLanes<T>;
  const int last = p.columns - (Vectors - 1) * lanes;
  auto get = [&](const T* from, int v) INLINED {
    return Partial && v == Vectors - 1 ? load(from + v * lanes, last) : load(from + v * lanes);
  };
  Vec<T> sums[Rows][Vectors];
  // Calls body(sum, its row of x, its vector there). Hiding the pointer keeps the compiler from working out every
  // address before the loop and spilling them.
  auto each = [&](Matrix<T> x, const auto& body) INLINED {
    T* line = x.data + row * x.row_stride;
    UNROLL for (int r = 0; r < Rows; ++r, line += x.row_stride) {
      asm volatile("" : "+r"(line));
      UNROLL for (int v = 0; v < Vectors; ++v) body(sums[r][v], line, v);
    }
  };
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec<T>{}; }
  if (p.c_is_far) {
    auto fetch = [](Vec<T>&, T* line, int v) INLINED { __builtin_prefetch(line + v * lanes); };
    each(p.c, fetch);
    if (p.residual.data) each(p.residual, fetch);
  }

  const i64 a_row = p.a.row_stride, a_step = p.a.column_stride, b_step = p.b.row_stride;
  const T *a = p.a.data + row * a_row, *b = p.b.data;
  auto advance = [&]() INLINED {
    Vec<T> right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = get(b, v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> left = splat(read(a + r * a_row));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(left, right[v], sums[r][v]);
    }
    a += a_step, b += b_step;
  };
  i64 k = p.depth;
  auto fetch = [&](i64 bytes) INLINED { __builtin_prefetch(ahead, 0, 2), ahead += bytes; };
  if (ahead_step > kCacheLine) {  // few rows: memory sets the pace
    const i64 quarter = ceil_div(ahead_step, 4);
    for (; k >= 2; k -= 2) fetch(quarter), fetch(quarter), advance(), fetch(quarter), fetch(quarter), advance();
  }
  for (; k >= 2; k -= 2) fetch(ahead_step), advance(), advance();
  if (k) advance();

  if (const T* keep = p.keep) {
    each(p.c, [&](Vec<T>& sum, T* c, int v) INLINED { sum = fma(get(c, v), get(keep, v), sum); });
  } else if (p.accumulates) {
    each(p.c, [&](Vec<T>& sum, T* c, int v) INLINED { sum += get(c, v); });
  }
  if (const T* bias = p.bias) each(p.c, [&](Vec<T>& sum, T*, int v) INLINED { sum += get(bias, v); });
  if (p.residual.data) each(p.residual, [&](Vec<T>& sum, T* residual, int v) INLINED { sum += get(residual, v); });
  each(p.c, [&](Vec<T>& sum, T* c, int v)
                INLINED { Partial&& v == Vectors - 1 ? store(c + v * lanes, sum, last) : store(c + v * lanes, sum); });
}

template <class T, int Vectors, bool Partial>
void panel(const Product<T>& p) {
  // A narrow tile needs more rows to have the 8 independent sums that keep two multipliers busy.
  constexpr int full = Vectors * 2 <= kPanelVectors ? 8 : kTileRows;
  const char* ahead = p.ahead.bytes ? p.ahead.data : reinterpret_cast<const char*>(&p);
  const i64 turns = ceil_div(p.rows, full) * (p.depth / 2);
  const i64 step =
      p.ahead.bytes && turns ? lesser<i64>(4 * kCacheLine, float(p.ahead.bytes) / float(turns) + 0.99f) : 0;
  i64 row = 0;
  // Two tiles of 4 rows are faster than one of 6 and one of 2.
  for (; p.rows - row >= full && (full == 8 || p.rows - row != 8); row += full)
    tile<T, full, Vectors, Partial>(p, row, ahead, step);
  for (; p.rows - row >= 4; row += 4) tile<T, 4, Vectors, Partial>(p, row, ahead, step);
  for (; p.rows - row >= 2; row += 2) tile<T, 2, Vectors, Partial>(p, row, ahead, step);
  if (row < p.rows) tile<T, 1, Vectors, Partial>(p, row, ahead, step);
}

template <class T, int Vectors>
INLINE PanelKernel<T> choose_panel(i64 columns) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes<T>) return choose_panel<T, Vectors - 1>(columns);
  }
  return columns == Vectors * kLanes<T> ? panel<T, Vectors, false> : panel<T, Vectors, true>;
}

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
  return choose_panel<T, kPanelVectors>(columns);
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
