// The products of attention's blocks. They are shallow, so what a tile spends outside its loop counts: unlike those of
// matmul, these tiles have whole vectors and few options.
#pragma once

#include "matrix.h"

namespace opserve::ISA {

// Matrices that are needed soon. Products fetch them as they go, row by row and at an even pace, since a burst of cache
// misses would stall them.
class PrefetchQueue {
 public:
  INLINE void clear() { next_ = count_ = lines_ = due_ = 0; }

  template <class T>
  INLINE void add(const Matrix<T>& x, i64 rows, i64 columns) {
    if (x.column_stride != 1 || x.row_stride <= 0 || rows <= 0 || columns <= 0) return;
    constexpr i64 size = sizeof(T);
    // A row with a gap after it may end on a line that the next does not start on.
    const i64 offset = x.row_stride > columns ? std::uintptr_t(x.data) % kCacheLine : 0;
    const i64 lines = ceil_div(offset + columns * size, kCacheLine);
    items_[count_++] = {std::uintptr_t(x.data), rows, lines, x.row_stride * size}, lines_ += rows * lines;
  }

  // Spreads them over products of this many multiply-adds in all.
  INLINE void spread_over(i64 work) { interval_ = float(work) / float(lines_ + 1); }

  // Fetches the share of this many multiply-adds.
  INLINE void advance(i64 work) {
    i64 due = due_ + work;
    while (due > 0 && next_ < count_) {
      auto [row, rows, lines, stride] = items_[next_];
      const i64 cost = lines * interval_;
      for (; due > 0 && rows > 0; due -= cost, --rows, row += stride) {
        for (i64 line = 0; line < lines; ++line) __builtin_prefetch(reinterpret_cast<char*>(row + line * kCacheLine));
      }
      items_[next_].row = row, items_[next_].rows = rows, next_ += rows == 0;
    }
    due_ = due;
  }

 private:
  struct Item {
    std::uintptr_t row;
    i64 rows, lines, stride;  // `lines` is those of one row
  };

  Item items_[4];
  i64 count_ = 0, next_ = 0, lines_ = 0;
  i64 interval_ = 0, due_ = 0;  // in multiply-adds: between two lines, and how far behind the fetching is
};

// The axis along which the elements of a product's left operand are adjacent.
enum class Along { depth, rows };

// c = a * b. Each element is summed in the order of the depth, whatever the other sizes are.
//
// The columns of all but `a` are adjacent and fill whole vectors, so what lies past `columns` in the last one is read
// and overwritten.
template <class T>
struct BlockProduct {
  i64 rows, columns, depth;
  Matrix<T> a, b, c;
  bool bfloat16 = false;    // `a` and `b` hold pairs along the depth, which still counts single numbers
  const T* keep = nullptr;  // if given, each row of c is multiplied by its number here, and added

  // Along::depth, for scores. If given, each is raised to the largest result in its column.
  T* maxima = nullptr;

  // Along::rows, for the last block of values. If given, each row is multiplied by its number here, and goes to `out`
  // in place of c. All results are added to the lanes of `checksum`.
  const T* factors = nullptr;
  Matrix<T> out = {};
  Vec<T>* checksum = nullptr;
};

template <Along Axis, class T>
void multiply_block(const BlockProduct<T>& product, PrefetchQueue& prefetches);

// Copies `factor` * x into rows of whole vectors, with zeros in the lanes that are left over. Returns `to`.
template <class T>
const Matrix<T>& pack(const Matrix<T>& to, const Matrix<T>& x, i64 rows, i64 columns, T factor = 1);

// Gives `to` a row of whole vectors for each column of `factor` * x. Lanes that are left over hold zeros or x's last
// row.
template <class T>
void transpose_onto_lanes(T* to, const Matrix<T>& x, i64 rows, i64 columns, T factor);

}  // namespace opserve::ISA
