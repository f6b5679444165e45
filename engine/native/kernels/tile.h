// The one multiplying micro-kernel, for whichever instruction `MultiplyAdd` is.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

// Spreads the fetching of a `Prefetch` over a product's turns, which are two steps of the depth each.
class Prefetcher {
 public:
  INLINE Prefetcher(const Prefetch& prefetch, i64 turns) : next(prefetch.data), prefetch_(prefetch) {
    // Going from row to row costs more than fetching short ones gains.
    if (!prefetch.bytes || !turns || (prefetch.rows > 1 && prefetch.bytes < 8 * kCacheLine)) {
      next = reinterpret_cast<const char*>(&prefetch);
    } else if (prefetch.rows == 1) {
      step = lesser<i64>(4 * kCacheLine, float(prefetch.bytes) / float(turns) + 0.99f);
      is_memory_bound = step > kCacheLine;
    } else {
      turns_left = turns_of_row_ = greater(turns / prefetch.rows, ceil_div(prefetch.bytes, kCacheLine));
      step = ceil_div(prefetch.bytes, turns_of_row_);
    }
  }

  // Where to go on after `turns_left`.
  INLINE const char* next_row() {
    turns_left = turns_of_row_, row_ = lesser(row_ + 1, prefetch_.rows - 1);
    return prefetch_.data + row_ * prefetch_.stride;
  }

  const char* next;
  i64 step = 0;                   // in each turn
  i64 turns_left = i64(1) << 62;  // in this row
  bool is_memory_bound = false;   // few rows: memory sets the pace

 private:
  const Prefetch& prefetch_;
  i64 row_ = 0, turns_of_row_ = 0;
};

// `Partial` tiles end within their last vector. b's elements are really of type B, which may be a half.
template <class T, auto MultiplyAdd, int Rows, int Vectors, bool Partial, class B, bool IsScattered>
INLINE void tile(const Product<T>& p, i64 row, Prefetcher& prefetcher) {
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

  const i64 a_step = IsScattered ? 1 : p.a.column_stride, b_step = p.b.row_stride;
  i64 a_rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) a_rows[r] = IsScattered ? p.scattered.row_starts[row + r] : r * p.a.row_stride;
  const T* a;
  const B* b = reinterpret_cast<const B*>(p.b.data);
  const char* ahead = prefetcher.next;
  auto advance = [&]() INLINED {
    Vec<T> right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if constexpr (std::is_same_v<B, T>) {
        right[v] = get(b, v);
      } else {
        right[v] = widen(b + v * lanes);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> left = splat(read(a + a_rows[r]));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = MultiplyAdd(left, right[v], sums[r][v]);
    }
    a += a_step, b += b_step;
  };
  auto fetch = [&](i64 bytes) INLINED { __builtin_prefetch(ahead, 0, 2), ahead += bytes; };
  for (i64 run = 0; run < (IsScattered ? p.scattered.runs : 1); ++run) {
    a = p.a.data + (IsScattered ? p.scattered.run_starts[run * p.scattered.step] : row * p.a.row_stride);
    i64 k = p.depth;
    if (prefetcher.is_memory_bound) {
      const i64 half = (prefetcher.step + 1) >> 1;
      for (; k >= 2; k -= 2) fetch(half), advance(), fetch(half), advance();
    }
    for (const i64 step = prefetcher.step; k >= 2;) {
      i64 turns = lesser(k >> 1, prefetcher.turns_left);
      k -= 2 * turns, prefetcher.turns_left -= turns;
      for (; turns > 0; --turns) fetch(step), advance(), advance();
      if (prefetcher.turns_left == 0) ahead = prefetcher.next_row();
    }
    if (k) advance();
  }
  prefetcher.next = ahead;

  if (const T* keep = p.keep) {
    each(p.c, [&](Vec<T>& sum, T* c, int v) INLINED { sum = fma(get(c, v), get(keep, v), sum); });
  } else if (p.accumulates) {
    each(p.c, [&](Vec<T>& sum, T* c, int v) INLINED { sum += get(c, v); });
  }
  if (const T* bias = p.bias) each(p.c, [&](Vec<T>& sum, T*, int v) INLINED { sum += get(bias, v); });
  if (const T ceiling = p.ceiling) each(p.c, [&](Vec<T>& sum, T*, int) INLINED { sum = rectified(sum, ceiling); });
  if (p.residual.data) each(p.residual, [&](Vec<T>& sum, T* residual, int v) INLINED { sum += get(residual, v); });
  each(p.c, [&](Vec<T>& sum, T* c, int v)
                INLINED { Partial&& v == Vectors - 1 ? store(c + v * lanes, sum, last) : store(c + v * lanes, sum); });
}

template <class T, auto MultiplyAdd, int Vectors, bool Partial, class B, bool IsScattered>
void panel(const Product<T>& p) {
  // A narrow tile needs more rows to have the 8 independent sums that keep two multipliers busy.
  constexpr int full = Vectors * 2 <= kPanelVectors ? 8 : kTileRows;
  Prefetcher prefetcher(p.prefetch, ceil_div(p.rows, full) * (p.depth / 2) * (IsScattered ? p.scattered.runs : 1));
  i64 row = 0;
  // Two tiles of 4 rows are faster than one of 6 and one of 2.
  for (; p.rows - row >= full && (full == 8 || p.rows - row != 8); row += full)
    tile<T, MultiplyAdd, full, Vectors, Partial, B, IsScattered>(p, row, prefetcher);
  for (; p.rows - row >= 4; row += 4) tile<T, MultiplyAdd, 4, Vectors, Partial, B, IsScattered>(p, row, prefetcher);
  for (; p.rows - row >= 2; row += 2) tile<T, MultiplyAdd, 2, Vectors, Partial, B, IsScattered>(p, row, prefetcher);
  if (row < p.rows) tile<T, MultiplyAdd, 1, Vectors, Partial, B, IsScattered>(p, row, prefetcher);
}

template <class T, auto MultiplyAdd, int Vectors = kPanelVectors, class B = T, bool IsScattered = false>
INLINE PanelKernel<T> choose_panel(i64 columns) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes<T>) return choose_panel<T, MultiplyAdd, Vectors - 1, B, IsScattered>(columns);
  }
  return columns == Vectors * kLanes<T> ? panel<T, MultiplyAdd, Vectors, false, B, IsScattered>
                                        : panel<T, MultiplyAdd, Vectors, true, B, IsScattered>;
}

}  // namespace opserve::ISA
