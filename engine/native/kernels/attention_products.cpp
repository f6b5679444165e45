#include "attention_products.h"

#include "bfloat16.h"

namespace opserve::ISA {
namespace {

// In the register that the sum is in. Left to choose, GCC moves the sums around in an unrolled loop.
template <bool Pairs, class V>
INLINE void add_product(V& sum, V a, V b) {
  if constexpr (Pairs) {
    sum = fma_pairs(a, b, sum);
#ifdef __FMA__
  } else if constexpr (std::is_same_v<V, F32>) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  } else {
    sum = fma(a, b, sum);
  }
}

// The axis along which the elements of `a` are adjacent.
enum class Along { depth, rows };

template <class T, bool Pairs, Along Axis, int Rows, int Vectors>
void tile(const BlockProduct<T>& p, i64 row, i64 column) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>, steps = Pairs || sizeof(T) == 8 || kRegisters == 32 ? 1 : 4;
  const i64 a_row = Axis == Along::rows ? 1 : p.a.row_stride, a_step = Axis == Along::rows ? p.a.column_stride : 1;
  const i64 b_step = p.b.row_stride, c_step = p.c.row_stride;
  const T *a = p.a.data + row * a_row, *b = p.b.data + column;
  V sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = V{}; }
  auto step = [&]() INLINED {
    V right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * lanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const V left = splat(read(a + r * a_row));
      UNROLL for (int v = 0; v < Vectors; ++v) add_product<Pairs>(sums[r][v], left, right[v]);
    }
    a += a_step, b += b_step;
    // Hiding the pointers keeps the compiler from working out every address before the loop and spilling them.
    asm("" : "+r"(b));
    if (Axis == Along::rows) asm("" : "+r"(a));
  };
  i64 left = p.depth;
  for (; steps > 1 && left >= steps; left -= steps) {
    UNROLL for (int k = 0; k < steps; ++k) step();
  }
  _Pragma("GCC unroll 1") for (; left > 0; --left) step();

  T* c = p.c.data + row * c_step + column;
  if (const T* keep = p.keep) {
    UNROLL for (int r = 0; r < Rows; ++r, c += c_step) {
      const V factor = splat(keep[row + r]);
      UNROLL for (int v = 0; v < Vectors; ++v) store(c + v * lanes, fma(load(c + v * lanes), factor, sums[r][v]));
    }
  } else {
    UNROLL for (int r = 0; r < Rows; ++r, c += c_step) {
      UNROLL for (int v = 0; v < Vectors; ++v) store(c + v * lanes, sums[r][v]);
    }
  }
}

// Multiplies a panel of columns, from this row on.
template <class T, bool Pairs, Along Axis, int Vectors = kPanelVectors>
void tiles(const BlockProduct<T>& p, i64 row, i64 column, PrefetchQueue& prefetches) {
  if constexpr (Vectors > 1) {
    if (p.columns - column <= (Vectors - 1) * kLanes<T>) {
      return tiles<T, Pairs, Axis, Vectors - 1>(p, row, column, prefetches);
    }
  }
  // As tall as the registers allow, up to the 8 rows whose addresses fit the other registers.
  constexpr int tallest = lesser(8, kRegisters * 3 / 4 / Vectors);
  static constexpr auto by_height = []<int... Less>(std::integer_sequence<int, Less...>) {
    struct {
      void (*tile[tallest])(const BlockProduct<T>&, i64, i64);
    } table = {tile<T, Pairs, Axis, Less + 1, Vectors>...};
    return table;
  }(std::make_integer_sequence<int, tallest>());
  const i64 work_of_row = p.depth * (Pairs ? 2 : 1) * lesser<i64>(p.columns - column, kPanel<T>);
  while (const i64 left = p.rows - row) {
    // A low tile has too few sums to keep the multipliers busy, so the last three share their rows evenly.
    const i64 height = left > 3 * tallest   ? tallest
                       : left > 2 * tallest ? (left + 2) / 3
                       : left > tallest     ? (left + 1) / 2
                                            : left;
    prefetches.advance(height * work_of_row);
    by_height.tile[height - 1](p, row, column);
    row += height;
  }
}

// A few columns would leave most lanes idle, so squares of `a` are transposed, which puts its rows on the lanes. Takes
// as many rows as fill whole squares, and gives their count.
template <bool Pairs, int Columns>
i64 transposed_tiles(const BlockProduct<float>& p, PrefetchQueue& prefetches) {
  constexpr int lanes = kLanes<float>;
  const i64 a_row = p.a.row_stride, b_step = p.b.row_stride;
  i64 row = 0;
  for (; row + lanes <= p.rows; row += lanes) {
    F32 sums[Columns] = {};
    for (i64 k = 0; k < p.depth; k += lanes) {
      prefetches.advance(lanes * lanes * (Pairs ? 2 : 1) * p.columns);
      const float *a = p.a.at(row, k), *b = p.b.at(k);
      F32 square[lanes];
      UNROLL for (int i = 0; i < lanes; ++i, a += a_row) {
        asm("" : "+r"(a));
        square[i] = load(a);
      }
      transpose(square);
      UNROLL for (int i = 0; i < lanes; ++i, b += b_step) {
        asm("" : "+r"(b));
        UNROLL for (int c = 0; c < Columns; ++c) add_product<Pairs>(sums[c], square[i], splat(b[c]));
      }
    }
    for (int i = 0; i < lanes; ++i) {
      float* line = p.c.at(row + i);
      store(line, F32{});
      UNROLL for (int c = 0; c < Columns; ++c) line[c] = sums[c][i];
    }
  }
  return row;
}

template <class T, bool Pairs>
INLINE void multiply_in(const BlockProduct<T>& p, PrefetchQueue& prefetches) {
  i64 row = 0;
  if constexpr (std::is_same_v<T, float>) {
    if (p.columns <= kLanes<T> / 4 && p.a.column_stride == 1 && p.depth % kLanes<T> == 0 && !p.keep) {
      row = (p.columns == 1 ? transposed_tiles<Pairs, 1> : transposed_tiles<Pairs, kLanes<T> / 4>)(p, prefetches);
    }
  }
  for (i64 column = 0; column < p.columns; column += kPanel<T>) {
    p.a.column_stride == 1 ? tiles<T, Pairs, Along::depth>(p, row, column, prefetches)
                           : tiles<T, Pairs, Along::rows>(p, row, column, prefetches);
  }
}

}  // namespace

template <class T>
void multiply_block(BlockProduct<T> product, PrefetchQueue& prefetches) {
  if constexpr (std::is_same_v<T, float>) {
    if (product.bfloat16) return product.depth = ceil_div(product.depth, 2), multiply_in<T, true>(product, prefetches);
  }
  multiply_in<T, false>(product, prefetches);
}

template void multiply_block(BlockProduct<float>, PrefetchQueue&);
template void multiply_block(BlockProduct<double>, PrefetchQueue&);

}  // namespace opserve::ISA
