// The products of attention's blocks. They are shallow, so what a tile spends outside its loop counts: unlike those of
// matmul, these tiles have whole vectors and few options.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

// Matrices that are needed soon. Products fetch them as they go, a row of each at a time and at an even pace, since a
// burst of cache misses would stall them.
class PrefetchQueue {
 public:
  INLINE void clear() { count_ = rows_ = 0; }

  template <class T>
  INLINE void add(Matrix<T> x, i64 rows, i64 columns) {
    if (x.column_stride != 1 || x.row_stride <= 0 || rows <= 0 || columns <= 0) return;
    constexpr i64 size = sizeof(T);
    items_[count_++] = {reinterpret_cast<const char*>(x.data), rows, columns * size, x.row_stride * size};
    rows_ = greater(rows_, rows);
  }

  // Spreads them over products of this many multiply-adds in all.
  INLINE void spread_over(i64 work) { row_ = due_ = 0, interval_ = float(work) / float(rows_ + 1); }

  // Fetches the share of this many multiply-adds.
  INLINE void advance(i64 work) {
    i64 due = due_ + work, row = row_;
    for (; due > 0 && row < rows_; due -= interval_, ++row) {
      for (const Item* item = items_; item < items_ + count_; ++item) {
        if (row >= item->rows) continue;
        const char *line = item->data + row * item->stride, *last = line + item->bytes - 1;
        for (; line < last; line += kCacheLine) __builtin_prefetch(line, 0, 2);
        __builtin_prefetch(last, 0, 2);
      }
    }
    due_ = due, row_ = row;
  }

 private:
  struct Item {
    const char* data;
    i64 rows, bytes, stride;
  };

  Item items_[4];
  i64 count_ = 0;
  i64 rows_ = 0, row_ = 0;      // of the tallest matrix, and the next to fetch
  i64 interval_ = 0, due_ = 0;  // in multiply-adds
};

// c = a * b. Each element is summed in the order of the depth, whatever the other sizes are.
//
// The rows or the columns of `a` are adjacent. The columns of `b` and `c` are adjacent and fill whole vectors, so what
// lies past `columns` in the last one is read in `b` and overwritten in `c`.
template <class T>
struct BlockProduct {
  i64 rows, columns, depth;
  Matrix<T> a, b, c;
  bool bfloat16 = false;    // `a` and `b` hold pairs along the depth, which still counts single numbers
  const T* keep = nullptr;  // if given, each row of c is multiplied by its number here, and added
};

template <class T>
void multiply_block(BlockProduct<T> product, PrefetchQueue& prefetches);

}  // namespace opserve::ISA
