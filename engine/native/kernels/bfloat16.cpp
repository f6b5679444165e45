#include "bfloat16.h"

#include "tile.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;

// The columns of both are adjacent.
void pair_across(Matrix<float> to, Matrix<float> from, i64 depth, i64 columns) {
  for (i64 k = 0; k < depth; k += 2) {
    float *pairs = to.at(k / 2), *even = from.at(k), *odd = k + 1 < depth ? from.at(k + 1) : nullptr;
    sweep<float>(columns, [&](auto at) INLINED { at.put(pairs, pair_lanes(at.get(even), odd ? at.get(odd) : F32{})); });
  }
}

// The rows of both are adjacent.
void pair_along(Matrix<float> to, Matrix<float> from, i64 depth, i64 columns) {
  for (i64 column = 0; column < columns; ++column) {
    float *pairs = to.at(0, column), *line = from.at(0, column);
    i64 k = 0;
    for (; k + 2 * kFloats <= depth; k += 2 * kFloats) {
      store(pairs + k / 2, F32(round_to_bfloat16(load(line + k), load(line + k + kFloats))));
    }
    if (const int left = depth - k) {
      const F32 high = left > kFloats ? load(line + k + kFloats, left - kFloats) : F32{};
      store(pairs + k / 2, F32(round_to_bfloat16(load(line + k, lesser(left, kFloats)), high)), (left + 1) / 2);
    }
  }
}

}  // namespace

void pair_rows(Matrix<float> to, Matrix<float> from, i64 depth, i64 columns) {
  if (to.column_stride == 1 && from.column_stride == 1) return pair_across(to, from, depth, columns);
  if (to.row_stride == 1 && from.row_stride == 1) return pair_along(to, from, depth, columns);
  // They lie differently, so each square is first copied to lie as `to` does.
  constexpr i64 kSide = 2 * kFloats;
  alignas(kCacheLine) float memory[kSide * kSide];
  const Matrix<float> square = to.column_stride == 1 ? Matrix<float>{memory, kSide} : Matrix<float>{memory, 1, kSide};
  for (i64 column = 0; column < columns; column += kSide) {
    for (i64 k = 0; k < depth; k += kSide) {
      const i64 height = lesser(kSide, depth - k), width = lesser(kSide, columns - column);
      copy_matrix(square, from.from(k, column), height, width);
      (to.column_stride == 1 ? pair_across : pair_along)(to.from(k / 2, column), square, height, width);
    }
  }
}

PanelKernel<float> paired_panel_kernel(i64 columns) { return choose_panel<float, fma_pairs>(columns); }

void multiply_rounded(Product<float> p, float* scratch) {
  const i64 pairs = ceil_div(p.depth, 2);
  float* const rest = scratch + pairs * kPanel<float>;
  const Matrix<float> b = {scratch, kPanel<float>};
  const Matrix<float> a = p.a.column_stride == 1 ? Matrix<float>{rest, pairs} : Matrix<float>{rest, 1, p.rows};
  pair_rows(b, p.b, p.depth, p.columns);
  pair_rows(a.transposed(), p.a.transposed(), p.depth, p.rows);
  p.a = a, p.b = b, p.depth = pairs;
  paired_panel_kernel(p.columns)(p);
}

}  // namespace opserve::ISA
