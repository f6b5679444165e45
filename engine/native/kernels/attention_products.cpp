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

// Keeps the compiler from working out every address before a loop and spilling them.
template <class T>
INLINE void hide(T*& pointer) {
  asm("" : "+r"(pointer));
}

// Steps of the depth, each a number or a pair.
template <bool Pairs, class T>
INLINE i64 steps_of(const BlockProduct<T>& p) {
  return Pairs ? (p.depth + 1) >> 1 : p.depth;
}

template <class T, bool Pairs, Along Axis, int Rows, int Vectors>
void tile(const BlockProduct<T>& p, i64 row, i64 column) {
  using V = Vec<T>;
  // With 16 registers a step is so short that the loop's own instructions count.
  constexpr int lanes = kLanes<T>, unrolled = Pairs || sizeof(T) == 8 || kRegisters == 32 ? 1 : 4;
  const i64 a_row = Axis == Along::rows ? 1 : p.a.row_stride, a_step = Axis == Along::rows ? p.a.column_stride : 1;
  const i64 b_step = p.b.row_stride;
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
    hide(b);
    if (Axis == Along::rows) hide(a);
  };
  i64 left = steps_of<Pairs>(p);
  for (; unrolled > 1 && left >= unrolled; left -= unrolled) {
    UNROLL for (int k = 0; k < unrolled; ++k) step();
  }
  _Pragma("GCC unroll 1") for (; left > 0; --left) step();

  // Calls body(sum, its row in the tile, its place in x).
  auto each = [&](const Matrix<T>& x, const auto& body) INLINED {
    const i64 stride = x.row_stride;
    T* line = x.data + row * stride + column;
    UNROLL for (int r = 0; r < Rows; ++r, line += stride) {
      hide(line);
      UNROLL for (int v = 0; v < Vectors; ++v) body(sums[r][v], r, line + v * lanes);
    }
  };
  if (const T* keep = p.keep) {
    each(p.c, [&](V& sum, int r, T* c) INLINED { add_product<false>(sum, load(c), splat(keep[row + r])); });
  }
  if (const T* factors = p.factors; Axis == Along::rows && factors) {
    V checksum = {};
    each(p.out, [&](V sum, int r, T* out) INLINED {
      // Adding 0 turns -0 into 0, as a hidden key's term would.
      store(out, sum = fma(sum, splat(read(factors + row + r)), V{})), checksum += sum;
    });
    *p.checksum += checksum;
    return;
  }
  each(p.c, [](V sum, int, T* c) INLINED { store(c, sum); });
  if (T* maxima = p.maxima; Axis == Along::depth && maxima) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      V maximum = load(maxima + column + v * lanes);
      UNROLL for (int r = 0; r < Rows; ++r) maximum = max(sums[r][v], maximum);
      store(maxima + column + v * lanes, maximum);
    }
  }
}

// Multiplies a panel of columns, from this row on.
template <class T, bool Pairs, Along Axis, int Vectors = kPanelVectors>
INLINE void tiles(const BlockProduct<T>& p, i64 row, i64 column, PrefetchQueue& prefetches) {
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
  const i64 work_of_row = p.depth * lesser<i64>(p.columns - column, kPanel<T>);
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
  // One column's sums are one chain, whose latency two squares at a time hide.
  constexpr int lanes = kLanes<float>, squares = Columns == 1 ? 2 : 1;
  const i64 a_row = p.a.row_stride, b_step = p.b.row_stride, steps = steps_of<Pairs>(p);
  i64 row = 0;
  F32 maximum = p.maxima ? load(p.maxima) : F32{};
  while (row + squares * lanes <= p.rows) {
    F32 sums[squares][Columns] = {};
    for (i64 k = 0; k < steps; k += lanes) {
      const float* a = p.a.data + row * a_row + k;
      UNROLL for (auto& sum : sums) {
        prefetches.advance(lanes * lanes * p.columns << Pairs);
        F32 square[lanes];
        UNROLL for (int i = 0; i < lanes; ++i, a += a_row) hide(a), square[i] = load(a);
        transpose(square);
        const float* b = p.b.data + k * b_step;
        UNROLL for (int i = 0; i < lanes; ++i, b += b_step) {
          hide(b);
          UNROLL for (int c = 0; c < Columns; ++c) add_product<Pairs>(sum[c], square[i], splat(b[c]));
        }
      }
    }
    UNROLL for (const auto& sum : sums) {
      F32 results[lanes];
      UNROLL for (int i = 0; i < lanes; ++i) results[i] = sum[lesser(i, Columns - 1)];
      transpose(results);
      UNROLL for (const F32 result : results) store(p.c.at(row++), result), maximum = max(result, maximum);
    }
  }
  if (p.maxima) store(p.maxima, maximum);
  return row;
}

template <Along Axis, bool Pairs, class T>
void multiply_in(const BlockProduct<T>& p, PrefetchQueue& prefetches) {
  i64 row = 0;
  if constexpr (std::is_same_v<T, float> && Axis == Along::depth) {
    if (p.columns <= kLanes<T> / 4 && p.rows >= kLanes<T> && steps_of<Pairs>(p) % kLanes<T> == 0 && !p.keep) {
      row = (p.columns == 1 ? transposed_tiles<Pairs, 1> : transposed_tiles<Pairs, kLanes<T> / 4>)(p, prefetches);
    }
  }
  for (i64 column = 0; column < p.columns; column += kPanel<T>) tiles<T, Pairs, Axis>(p, row, column, prefetches);
}

}  // namespace

template <Along Axis, class T>
void multiply_block(const BlockProduct<T>& product, PrefetchQueue& prefetches) {
  if constexpr (std::is_same_v<T, float>) {
    if (product.bfloat16) return multiply_in<Axis, true>(product, prefetches);
  }
  multiply_in<Axis, false>(product, prefetches);
}

template <class T>
const Matrix<T>& pack(const Matrix<T>& to, const Matrix<T>& x, i64 rows, i64 columns, T factor) {
  const i64 to_stride = to.row_stride, stride = x.row_stride, spare = columns % kLanes<T>;
  if (x.column_stride != 1) {
    for (i64 row = 0; row < rows && spare; ++row) store(to.at(row, columns - spare), Vec<T>{});
    return copy_matrix(to, x, rows, columns, factor), to;
  }
  for (T *target = to.data, *source = x.data; rows > 0; --rows, target += to_stride, source += stride) {
    sweep<T>(columns, [&](auto at) INLINED { store(target + at.at, at.get(source) * factor); });
  }
  return to;
}

template <class T>
void transpose_onto_lanes(T* to, const Matrix<T>& x, i64 rows, i64 columns, T factor) {
  constexpr int lanes = kLanes<T>;
  const i64 width = round_up(rows, lanes), stride = x.row_stride;
  if (x.column_stride != 1) return void(pack<T>({to, width}, x.transposed(), columns, rows, factor));
  for (i64 row = 0; row < rows; row += lanes) {
    const T *first = x.at(row), *last = x.at(rows - 1);
    sweep<T>(columns, [&](auto at) INLINED {
      Vec<T> square[lanes];
      const T* line = first;
      UNROLL for (int i = 0; i < lanes; ++i) hide(line), square[i] = at.get(line) * factor,
                                                         line += line == last ? 0 : stride;
      transpose(square);
      T* target = to + at.at * width + row;
      UNROLL for (int i = 0; i < lanes; ++i) {
        if (i < at.count) hide(target), store(target, square[i]), target += width;
      }
    });
  }
}

template void multiply_block<Along::depth>(const BlockProduct<float>&, PrefetchQueue&);
template void multiply_block<Along::rows>(const BlockProduct<float>&, PrefetchQueue&);
template void multiply_block<Along::depth>(const BlockProduct<double>&, PrefetchQueue&);
template void multiply_block<Along::rows>(const BlockProduct<double>&, PrefetchQueue&);
template const Matrix<float>& pack(const Matrix<float>&, const Matrix<float>&, i64, i64, float);
template const Matrix<double>& pack(const Matrix<double>&, const Matrix<double>&, i64, i64, double);
template void transpose_onto_lanes(float*, const Matrix<float>&, i64, i64, float);
template void transpose_onto_lanes(double*, const Matrix<double>&, i64, i64, double);

}  // namespace opserve::ISA
