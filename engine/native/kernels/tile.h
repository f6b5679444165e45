// The one multiplying micro-kernel, for whichever instruction `MultiplyAdd` is.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

// The depth is taken this many steps at a time, and a b that is in L2 is fetched this many steps early.
constexpr int kTurn = 4, kEarly = 6;

// `Partial` tiles end within their last vector.
template <class T, auto MultiplyAdd, int Rows, int Vectors, bool Partial>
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
  i64 k = p.depth;
  // Takes the depth in turns of `steps`, while that many are left. All but the strides are constants.
  auto turns = [&](int steps, i64 a_row, i64 a_step, i64 b_step, int fetches, bool b_is_in_l2) INLINED {
    // Rows of a have a pointer each, unless they are adjacent. Hiding those keeps the compiler from deriving them anew.
    const int pointers = __builtin_constant_p(a_row) ? 1 : Rows;
    const T* lines[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) lines[r] = a + r * a_row;
    const i64 count = std::uint64_t(k) / steps, stride = (ahead_step + fetches - 1) / std::uint64_t(fetches);
    for (i64 left = count; left > 0; --left) {
      UNROLL for (int step = 0; step < steps; ++step) {
        if (step % (steps / fetches) == 0) __builtin_prefetch(ahead, 0, 2), ahead += stride;
        Vec<T> right[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          right[v] = get(b, v);
          if (b_is_in_l2) __builtin_prefetch(b + kEarly * b_step + v * lanes);
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec<T> left = splat(read(pointers == 1 ? lines[0] + r : lines[r]));
          UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = MultiplyAdd(left, right[v], sums[r][v]);
        }
        UNROLL for (int r = 0; r < Rows; ++r) lines[r] += a_step;
        b += b_step;
      }
      UNROLL for (int r = 0; r < Rows; ++r) if (r < pointers) asm volatile("" : "+r"(lines[r]));
      asm volatile("" : "+r"(b), "+r"(ahead));
    }
    a = lines[0];
    k -= count * steps;
  };
  // The multipliers leave the processor few slots for anything else, so the usual strides get loops of their own.
  constexpr int width = Vectors * lanes;
  if (Partial || Rows < 4) {
  } else if (b_step == width && a_step == 1) {
    if (Vectors == kPanelVectors && ahead_step > kTurn / 2 * kCacheLine) {  // few rows: memory sets the pace
      turns(kTurn, a_row, 1, width, kTurn, false);
    } else if (Vectors == kPanelVectors && !kPanelFitsL1 && p.is_large) {
      turns(kTurn, a_row, 1, width, 1, true);
    } else {
      turns(kTurn, a_row, 1, width, kTurn / 2, false);
    }
  } else if (a_row == 1 && b_step == width) {
    turns(kTurn, 1, a_step, width, kTurn / 2, false);
  } else if (a_step == 1) {
    turns(kTurn, a_row, 1, b_step, kTurn / 2, false);
  }
  for (; k > 0; --k, a += a_step, b += b_step) {
    Vec<T> right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = get(b, v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> left = splat(read(a + r * a_row));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = MultiplyAdd(left, right[v], sums[r][v]);
    }
  }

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

template <class T, auto MultiplyAdd, int Vectors, bool Partial>
void panel(const Product<T>& p) {
  // A narrow tile needs more rows to have the 8 independent sums that keep two multipliers busy.
  constexpr int full = Vectors * 2 <= kPanelVectors ? 8 : kTileRows;
  const char* ahead = p.ahead.bytes ? p.ahead.data : reinterpret_cast<const char*>(&p);
  const i64 turns = ceil_div(p.rows, full) * (p.depth / kTurn);
  const i64 step =
      p.ahead.bytes && turns ? lesser<i64>(2 * kTurn * kCacheLine, float(p.ahead.bytes) / float(turns) + 0.99f) : 0;
  i64 row = 0;
  // Two tiles of 4 rows are faster than one of 6 and one of 2.
  for (; p.rows - row >= full && (full == 8 || p.rows - row != 8); row += full)
    tile<T, MultiplyAdd, full, Vectors, Partial>(p, row, ahead, step);
  for (; p.rows - row >= 4; row += 4) tile<T, MultiplyAdd, 4, Vectors, Partial>(p, row, ahead, step);
  for (; p.rows - row >= 2; row += 2) tile<T, MultiplyAdd, 2, Vectors, Partial>(p, row, ahead, step);
  if (row < p.rows) tile<T, MultiplyAdd, 1, Vectors, Partial>(p, row, ahead, step);
}

template <class T, auto MultiplyAdd, int Vectors = kPanelVectors>
INLINE PanelKernel<T> choose_panel(i64 columns) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes<T>) return choose_panel<T, MultiplyAdd, Vectors - 1>(columns);
  }
  return columns == Vectors * kLanes<T> ? panel<T, MultiplyAdd, Vectors, false> : panel<T, MultiplyAdd, Vectors, true>;
}

}  // namespace opserve::ISA
