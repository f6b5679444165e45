// Products of quantized rows with quantized weights. A band of rows stays in L2 while the panels stream past it.
#include "integer_tile.h"
#include "rows.h"
#include "weights.h"

namespace opserve::ISA {
namespace {

// The depth is taken in runs, so that a band's part of it fits in L2 however long it is.
constexpr i64 kRunGroups = 3 * kBlockGroups;
constexpr i64 kBandBytes = kVectorBytes == 64 ? 384 << 10 : 192 << 10, kMostBandRows = 256;
// Multiply-adds in one run of a task: the least that are worth handing out, and the most, for an even finish.
constexpr i64 kLeastTaskWork = 1 << 18, kMostTaskWork = 1 << 24;

// A band of rows times a panel, over one run.
struct PanelProduct {
  i64 rows;
  int columns, groups;
  Matrix<const Word> a;
  const Word* b;
  Matrix<float> out;
  bool accumulates;
  const float* bias;
  RowFunction<float> activate;
  Matrix<const float> residual;
  Prefetch prefetch;
};

template <class Tile, int Rows>
INLINE void finish_tile(const PanelProduct& p, i64 row, PacedPrefetch& prefetch) {
  constexpr int lanes = kLanes<float>;
  alignas(kCacheLine) float totals[Rows * kWidth];
  auto each_vector = [&](const auto& body) INLINED {
    if (p.columns == kWidth) {
      each_sum<Rows>([&](int r, int v) INLINED { body(r, Position<float, false>{v * lanes, lanes}); });
    } else {
      for (int r = 0; r < Rows; ++r) sweep<float>(p.columns, [&](auto at) INLINED { body(r, at); });
    }
  };
  each_sum<Rows>([&](int r, int v) INLINED { store(totals + r * kWidth + v * lanes, F32{}); });
  if (p.accumulates) {
    each_vector([&](int r, auto at) INLINED { store(totals + r * kWidth + at.at, at.get(p.out.at(row + r))); });
  }
  each_sum<Rows>([&](int r, int v) INLINED {
    if (v * kVectorBytes % kCacheLine) return;
    __builtin_prefetch(p.out.at(row + r) + v * lanes, 1);
    if (p.residual.data) __builtin_prefetch(p.residual.at(row + r) + v * lanes);
  });

  Tile::template multiply<Rows>(totals, {p.a.at(row), p.a.row_stride}, p.b, p.groups, prefetch);

  if (p.bias) {
    each_vector([&](int r, auto at) INLINED {
      store(totals + r * kWidth + at.at, load(totals + r * kWidth + at.at) + at.get(p.bias));
    });
  }
  if (p.activate) p.activate({totals, {totals}, Rows * kWidth});
  each_vector([&](int r, auto at) INLINED {
    const F32 total = load(totals + r * kWidth + at.at);
    at.put(p.out.at(row + r), p.residual.data ? total + at.get(p.residual.at(row + r)) : total);
  });
}

template <class Tile>
void multiply_panel(const PanelProduct p) {
  PacedPrefetch prefetch(p.prefetch, ceil_div(p.rows, kIntegerRows) * p.groups);
  i64 row = 0;
  for (; row + kIntegerRows <= p.rows; row += kIntegerRows) finish_tile<Tile, kIntegerRows>(p, row, prefetch);
  if (p.rows - row == 3) finish_tile<Tile, 3>(p, row, prefetch);
  if (p.rows - row == 2) finish_tile<Tile, 2>(p, row, prefetch);
  if (p.rows - row == 1) finish_tile<Tile, 1>(p, row, prefetch);
}

template <class Tile>
bool operands_fit(const Step& step, i64 groups) {
  const Operand &out = step[0], &a = step[1], &b = step[2], &bias = step[3], &residual = step[4];
  if (out.rank != 2 || !a || !b || groups <= 0 || groups > b.count()) return false;
  const i64 rows = out.shape[0], columns = out.shape[1];
  return out.fits_densely(DType::f32, rows, columns) && a.fits_densely(DType::i32, rows, Tile::row_words(groups)) &&
         b.fits_densely(DType::i32, ceil_div(columns, kWidth), Tile::panel_words(groups)) &&
         bias.fits_densely(DType::f32, columns) && residual.fits(DType::f32, rows, columns) &&
         (!residual || residual.strides[1] == 1 || columns == 1) && step.integer(0) < i64(MapFunction::checked_index);
}

template <class Tile>
void multiply(const Step& step, Context& context) {
  const i64 groups = ceil_div(step.integer(2), kGroupDepth);
  if (!operands_fit<Tile>(step, groups)) return context.malformed();
  const i64 rows = step[0].shape[0], columns = step[0].shape[1], panels = step[2].shape[0];
  const Matrix<float> out = {step[0].as<float>(), columns};
  const Matrix<const Word> a = {step[1].as<Word>(), Tile::row_words(groups)};
  const Matrix<const Word> b = {step[2].as<Word>(), Tile::panel_words(groups)};
  const auto activation = MapFunction(step.integer(0));
  const RowFunction<float> activate = activation == MapFunction::cast ? nullptr : row_function<float>(activation);

  const i64 run = lesser(groups, kRunGroups), tiles = ceil_div(rows, kIntegerRows);
  const i64 bands = ceil_div(rows, lesser<i64>(kMostBandRows, kBandBytes / (Tile::row_words(run) * sizeof(Word))));
  const i64 band_work = ceil_div(tiles, bands) * kIntegerRows * run * kGroupDepth * columns;
  const i64 for_threads = lesser(ceil_div(8 * context.threads(), bands), ceil_div(band_work, kLeastTaskWork));
  const i64 across = lesser(panels, greater(for_threads, ceil_div(band_work, kMostTaskWork))), tasks = bands * across;
  auto first_panel = [&](i64 task) { return task % across * panels / across; };
  auto memory_of_panel = [&](i64 panel, i64 group) {
    const i64 words = Tile::panel_words(lesser(run, groups - group));
    return Prefetch{reinterpret_cast<const char*>(b.at(panel, Tile::panel_words(group))), words * i64(sizeof(Word))};
  };

  context.parallel(tasks, 0, [&](i64 task, char*) {
    const i64 band = task / across, row = band * tiles / bands * kIntegerRows;
    const i64 end_row = lesser(rows, (band + 1) * tiles / bands * kIntegerRows);
    const i64 first = first_panel(task), end = (task % across + 1) * panels / across;
    const i64 thread = context.first_taker(task, tasks);
    const Prefetch after_task = context.first_taker(task + 1, tasks) == thread
                                    ? memory_of_panel(first_panel(task + 1), 0)
                                    : first_panel_of(step[5], thread, context.threads());
    for (i64 group = 0; group < groups && !(group && context.stopped()); group += run) {
      const bool last = group + run >= groups;
      for (i64 panel = first; panel < end; ++panel) {
        const i64 column = panel * kWidth;
        PanelProduct p = {};
        p.rows = end_row - row, p.columns = lesser<i64>(kWidth, columns - column),
        p.groups = lesser(run, groups - group);
        p.a = a.from(row, Tile::row_words(group)), p.b = b.at(panel, Tile::panel_words(group));
        p.out = out.from(row, column);
        p.accumulates = group > 0;
        if (last && step[3]) p.bias = step[3].as<float>() + column;
        if (last) p.activate = activate;
        if (last && step[4])
          p.residual = Matrix<const float>{step[4].as<float>(), step[4].strides[0]}.from(row, column);
        p.prefetch = panel + 1 < end ? memory_of_panel(panel + 1, group)
                     : last          ? after_task
                                     : memory_of_panel(first, group + run);
        multiply_panel<Tile>(p);
      }
    }
  });
}

template <template <bool> class Tile>
void multiply_with_best(const Step& step, Context& context) {
#ifdef __AVX2__
  if (context.has_vnni()) return multiply<Tile<true>>(step, context);
#endif
  multiply<Tile<false>>(step, context);
}

}  // namespace

// out [M, N] <- a [M, words], b [panels, words], bias? [N], residual? [M, N], next?; activation, format, depth
// `quantize` makes a and b. `next` is the packed b of the next product, which is only fetched.
void integer_matmul(const Step& step, Context& context) {
  switch (WeightFormat(step.integer(1))) {
    case WeightFormat::int16: return multiply_with_best<Int16Tile>(step, context);
    case WeightFormat::int8: return multiply_with_best<Int8Tile>(step, context);
    default: return context.malformed();
  }
}

}  // namespace opserve::ISA
