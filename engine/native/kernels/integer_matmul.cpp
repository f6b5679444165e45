// Products of quantized rows with quantized weights. A band of rows stays in L2 while the panels stream past it.
#include "block_tile.h"
#include "integer_tile.h"
#include "rounded_rows.h"
#include "rows.h"
#include "weights.h"

namespace opserve::ISA {
namespace {

// The depth is taken in runs, so that a band's part of it fits in L2 however long it is.
constexpr i64 kRunGroups = 3 * Int16Layout::kBlockGroups;
constexpr i64 kBandBytes = kVectorBytes == 64 ? 384 << 10 : 192 << 10, kMostBandRows = 256;
// With this many rows for each thread, each takes rows of its own and reads all the weights. Its rows then stay in its
// own cache from one step to the next.
constexpr i64 kLeastOwnRows = 48;
// Multiply-adds in one run of a task: the least that are worth handing out, and the most, for an even finish.
constexpr i64 kLeastTaskWork = 1 << 18, kMostTaskWork = 1 << 24;

// Results that are only rounded pass through this many floats of scratch, and are finished a few rows at a time, in L1.
constexpr i64 kPassingFloats = 8192, kMostPassingFloats = kBandBytes * 2 / 3 / sizeof(float), kFinishedFloats = 2048;

// From this many rows on, int4's codes are looked up once for all of them, and not by each tile.
constexpr i64 kLeastExpandedRows = kVectorBytes == 64 ? 48 : 20;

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

constexpr int kFloats = kLanes<float>;

// Calls body(r, v, the place of that vector) over a tile of x. Hiding the pointer keeps the compiler from working out
// every address beforehand and spilling them.
template <int Rows, int Vectors, class T>
INLINE void each_place(Matrix<T> x, i64 row, const auto& body) {
  T* line = x.data + row * x.row_stride;
  repeat<Rows>([&](int r) INLINED {
    asm volatile("" : "+r"(line));
    repeat<Vectors>([&](int v) INLINED { body(r, v, line + v * kFloats); });
    line += x.row_stride;
  });
}

// The start of a tile after the first run of the depth.
__attribute__((noinline)) void resume(const PanelProduct& p, Matrix<float> totals, i64 row, int rows) {
  for (int r = 0; r < rows; ++r) {
    sweep<float>(p.columns, [&](auto at) INLINED { store(totals.at(r, at.at), at.get(p.out.at(row + r))); });
  }
}

// The end of a tile in the last panel, if that is not full.
__attribute__((noinline)) void finish_partly(const PanelProduct& p, Matrix<float> totals, i64 row, int rows) {
  for (int r = 0; r < rows; ++r) {
    float* line = totals.at(r);
    if (p.bias) sweep<float>(p.columns, [&](auto at) INLINED { at.put(line, at.get(line) + at.get(p.bias)); });
    if (p.activate) p.activate({line, {line}, p.columns});
    sweep<float>(p.columns, [&](auto at) INLINED {
      at.put(p.out.at(row + r), p.residual.data ? at.get(line) + at.get(p.residual.at(row + r)) : at.get(line));
    });
  }
}

template <class Tile, int Rows>
__attribute__((noinline)) void multiply_tile(const Tile& __restrict tile, const PanelProduct& __restrict p, i64 row,
                                             PacedPrefetch prefetch) {
  constexpr int kVectors = Tile::kVectors, kWidth = Tile::kWidth;
  auto fetch = [](int, int v, const float* place) INLINED {
    // A shallow tile is over before memory answers, so it also asks for its place in the next panel.
    if (v * kVectorBytes % kCacheLine == 0) __builtin_prefetch(place), __builtin_prefetch(place + kWidth, 0, 2);
  };
  each_place<Rows, kVectors>(p.out, row, fetch);
  if (p.residual.data) each_place<Rows, kVectors>(p.residual, row, fetch);

  // The totals wait in `memory` while the sums need their registers, and across calls.
  alignas(kCacheLine) float memory[Rows * kWidth];
  F32 totals[Rows][kVectors] = {};
  auto each = [&](const auto& body) INLINED {
    each_sum<Rows, kVectors>([&](int r, int v) INLINED { body(totals[r][v], memory + r * kWidth + v * kFloats, v); });
  };
  auto save = [&]() INLINED { each([](F32 total, float* place, int) INLINED { store(place, total); }); };
  auto restore = [&]() INLINED { each([](F32& total, float* place, int) INLINED { total = load(place); }); };
  if (p.accumulates || !Tile::kHoldsTotals) save();
  if (p.accumulates) resume(p, {memory, kWidth}, row, Rows), restore();

  RowPointers<Rows> a(p.a.from(row));
  const Word* b = p.b;
  for (int left = p.groups; left > 0; left -= Tile::kScaleGroups) {
    tile.multiply(a, b, lesser(left, Tile::kScaleGroups), prefetch,
                  [&](int r, int v, F32 product, F32 row_scale) INLINED {
                    float* place = memory + r * kWidth + v * kFloats;
                    if constexpr (Tile::kHoldsTotals) {
                      totals[r][v] = fma(product, row_scale, totals[r][v]);
                    } else {
                      store(place, fma(product, row_scale, load(place)));
                    }
                  });
    if (!Tile::kHoldsTotals) asm volatile("" : "+m"(memory));
  }
  if (!Tile::kHoldsTotals) restore();

  if (p.columns < kWidth) return save(), finish_partly(p, {memory, kWidth}, row, Rows);
  if (const float* bias = p.bias) each([&](F32& total, float*, int v) INLINED { total += load(bias + v * kFloats); });
  if (p.activate) save(), p.activate({memory, {memory}, Rows * kWidth}), restore();
  if (p.residual.data) {
    each_place<Rows, kVectors>(p.residual, row, [&](int r, int v, const float* x) INLINED { totals[r][v] += load(x); });
  }
  each_place<Rows, kVectors>(p.out, row, [&](int r, int v, float* place) INLINED { store(place, totals[r][v]); });
}

// For a tile of `rows`, which is at most `Rows`.
template <class Tile, int Rows = Tile::kRows>
INLINE void multiply_tile_of(const Tile& tile, i64 rows, const PanelProduct& p, i64 row, PacedPrefetch prefetch) {
  if (rows == Rows) return multiply_tile<Tile, Rows>(tile, p, row, prefetch);
  if constexpr (Rows > 1) multiply_tile_of<Tile, Rows - 1>(tile, rows, p, row, prefetch);
}

template <class Tile>
void multiply_panel(const Tile& tile, const PanelProduct& p) {
  const i64 calls = p.groups * (kGroupWords / kPaceWords);
  // Fetching from a null pointer would miss the TLB every time.
  PacedPrefetch prefetch = {p.prefetch.bytes ? p.prefetch.data : reinterpret_cast<const char*>(&p),
                            ceil_div(p.prefetch.bytes, ceil_div(p.rows, Tile::kRows) * calls)};
  for (i64 row = 0, rows; row < p.rows; row += rows, prefetch.next += calls * prefetch.step) {
    // The last two tiles are alike, as each fetches as much, and a short one would wait for memory.
    const i64 left = p.rows - row;
    rows = left <= Tile::kRows ? left : lesser<i64>(Tile::kRows, ceil_div(left, 2));
    multiply_tile_of(tile, rows, p, row, prefetch);
  }
}

template <class Tile>
void multiply_panel(const Tile& tile, const PanelProduct& p, char*) {
  multiply_panel(tile, p);
}

template <bool Vnni>
void multiply_panel(const Int8Tile<Vnni, true>& tile, PanelProduct p, char* scratch) {
  if (!scratch) return multiply_panel(tile, p);
  tile.expand(reinterpret_cast<Word*>(scratch), p.b, p.groups);
  p.b = reinterpret_cast<const Word*>(scratch);
  multiply_panel(Int8Tile<Vnni>(), p);
}

// What to fetch during a panel that is read once, if the `next` follows it in memory. Reading is up to an eighth faster
// a few KB behind the fetches than a whole panel behind. The next panel's pages are touched now, so that those fetches
// seldom wait for the TLB.
INLINE Prefetch just_ahead(const Word* panel, Prefetch next, i64 bytes) {
  constexpr i64 kAheadBytes = 8 << 10, kPageBytes = 4 << 10;
  const char* start = reinterpret_cast<const char*>(panel);
  if (next.data != start + bytes || bytes <= kAheadBytes) return next;
  for (i64 at = 0; at < bytes; at += kPageBytes) __builtin_prefetch(next.data + at, 0, 2);
  return {start + kAheadBytes, bytes};
}

template <class Tile>
bool operands_fit(const Tile& tile, const Step& step, i64 groups) {
  const Operand &out = step[0], &a = step[1], &b = step[2], &bias = step[3], &residual = step[4];
  if (out.rank != 2 || !a || !b || groups <= 0 || groups > b.count()) return false;
  const i64 rows = out.shape[0], columns = out.shape[1];
  return out.fits_densely(DType::f32, rows, columns) && a.fits_densely(DType::i32, rows, tile.row_words(groups)) &&
         b.fits_densely(DType::i32, ceil_div(columns, Tile::kWidth), tile.panel_words(groups)) &&
         bias.fits_densely(DType::f32, columns) && residual.fits(DType::f32, rows, columns) &&
         (!residual || residual.strides[1] == 1 || columns == 1) && step.integer(0) < i64(MapFunction::checked_index);
}

// Activates and rounds a dense part of the results.
void finish_rounded(const RoundedRows& rounded, RowFunction<float> activate, float* x, i64 row, i64 column, i64 rows,
                    i64 columns) {
  for (i64 done = 0, each = ceil_div(kFinishedFloats, columns); done < rows; done += each, x += each * columns) {
    const i64 count = lesser(each, rows - done);
    if (activate) activate({x, {x}, count * columns});
    rounded.write(row + done, column, {x, columns}, count, columns);
  }
}

template <class Tile>
void multiply(const Step& step, const RoundedRows* rounded, Context& context, const Tile& tile = {}) {
  const i64 groups = ceil_div(step.integer(2), Tile::kGroupDepth);
  if (!operands_fit(tile, step, groups)) return context.malformed();
  const i64 rows = step[0].shape[0], columns = step[0].shape[1], panels = step[2].shape[0];
  if (rounded && (step[4] || !rounded->fit(rows))) return context.malformed();
  const Matrix<float> out = {step[0].as<float>(), columns};
  const Matrix<const Word> a = {step[1].as<Word>(), tile.row_words(groups)};
  const Matrix<const Word> b = {step[2].as<Word>(), tile.panel_words(groups)};
  const auto activation = MapFunction(step.integer(0));
  const RowFunction<float> activate = activation == MapFunction::cast ? nullptr : row_function<float>(activation);

  // One tile reads each weight once, so its panels are taken whole, as they lie in memory.
  const bool streams = rows <= Tile::kRows && rows * a.row_stride * i64(sizeof(Word)) <= kBandBytes;
  const i64 run = streams ? groups : lesser(groups, kRunGroups), tiles = ceil_div(rows, Tile::kRows);
  i64 band_rows = lesser<i64>(kMostBandRows, kBandBytes / (tile.row_words(run) * sizeof(Word)));
  if (rounded) band_rows = lesser(band_rows, kMostPassingFloats / rounded->together());
  i64 bands = ceil_div(rows, band_rows);
  if (rows >= kLeastOwnRows * context.threads()) bands = round_up(bands, context.threads());
  // A task can round its own results if it has all columns that share a scale. That must leave enough tasks.
  const bool passes =
      rounded && groups == run &&
      (bands % context.threads() == 0 || bands * columns >= 4 * context.threads() * rounded->together());
  const i64 unit = passes ? rounded->together() / Tile::kWidth : 1, units = ceil_div(panels, unit);  // of panels
  const i64 most_rows = ceil_div(tiles, bands) * Tile::kRows, band_work = most_rows * run * Tile::kGroupDepth * columns;
  const i64 passing_panels = unit * greater<i64>(1, kPassingFloats / (most_rows * unit * Tile::kWidth));
  const i64 for_threads = lesser(ceil_div(8 * context.threads(), bands), ceil_div(band_work, kLeastTaskWork));
  const i64 across = lesser(units, greater(for_threads, ceil_div(band_work, kMostTaskWork))), tasks = bands * across;
  auto first_panel = [&](i64 task) { return task % across * units / across * unit; };
  auto memory_of_panel = [&](i64 panel, i64 group) {
    const i64 words = tile.panel_words(lesser(run, groups - group));
    return Prefetch{reinterpret_cast<const char*>(b.at(panel, tile.panel_words(group))), words * i64(sizeof(Word))};
  };

  const bool expands = requires { &Tile::kLevels; } && rows >= kLeastExpandedRows;
  const i64 expanded_bytes = expands ? Int8Layout<true>::panel_words(run) * sizeof(Word) : 0;
  const i64 passing_bytes = passes ? most_rows * passing_panels * Tile::kWidth * sizeof(float) : 0;
  context.parallel(tasks, passing_bytes + expanded_bytes, [&](i64 task, char* scratch) {
    const i64 band = task / across, row = band * tiles / bands * Tile::kRows;
    const i64 end_row = lesser(rows, (band + 1) * tiles / bands * Tile::kRows);
    const i64 first = first_panel(task), end = lesser(panels, (task % across + 1) * units / across * unit);
    const i64 thread = context.first_taker(task, tasks);
    const Prefetch after_task = context.first_taker(task + 1, tasks) == thread
                                    ? memory_of_panel(first_panel(task + 1), 0)
                                    : first_panel_of(step[5], thread, context.threads());
    for (i64 group = 0; group < groups && !(group && context.stopped()); group += run) {
      const bool last = group + run >= groups;
      for (i64 panel = first; panel < end; ++panel) {
        const i64 column = panel * Tile::kWidth;
        PanelProduct p = {};
        p.rows = end_row - row, p.columns = lesser<i64>(Tile::kWidth, columns - column),
        p.groups = lesser(run, groups - group);
        p.a = a.from(row, tile.row_words(group)), p.b = b.at(panel, tile.panel_words(group));
        // The columns that pass through the scratch with this panel.
        const i64 left = passes ? column - (panel - first) % passing_panels * Tile::kWidth : 0;
        const i64 right = lesser(columns, lesser(end * Tile::kWidth, left + passing_panels * Tile::kWidth));
        float* const passing = reinterpret_cast<float*>(scratch);
        p.out = passes ? Matrix<float>{passing + (column - left), right - left} : out.from(row, column);
        p.accumulates = group > 0;
        if (last && step[3]) p.bias = step[3].as<float>() + column;
        if (last && !passes) p.activate = activate;
        if (last && step[4])
          p.residual = Matrix<const float>{step[4].as<float>(), step[4].strides[0]}.from(row, column);
        p.prefetch = panel + 1 < end ? memory_of_panel(panel + 1, group)
                     : last          ? after_task
                                     : memory_of_panel(first, group + run);
        if (streams) p.prefetch = just_ahead(p.b, p.prefetch, b.row_stride * sizeof(Word));
        multiply_panel(tile, p, expands ? scratch + passing_bytes : nullptr);
        if (passes && column + p.columns == right)
          finish_rounded(*rounded, activate, passing, row, left, p.rows, right - left);
      }
    }
  });
  if (rounded && !passes) rounded->write_all(context, {out.data, columns});
}

template <bool Vnni>
void multiply_blocks(const Step& step, const RoundedRows* rounded, Context& context, const BlockFormat& format) {
  auto run = [&]<class Packed>(Packed) { multiply(step, rounded, context, BlockTile<Vnni, Packed>(format)); };
  if (step.integer(2) % format.values || !IntegerCodes::choose(format.codes, run)) context.malformed();
}

void multiply_in_format(const Step& step, const RoundedRows* rounded, Context& context) {
  const auto format = WeightFormat(step.integer(1));
  const BlockFormat* blocks = block_format(format);
#ifdef __AVX2__
  if (context.has_vnni() && format == WeightFormat::int16) {
    // AMD's processors add on other units than they multiply on. Three rows in five keep both kinds busy.
    if constexpr (kRegisters == 32) {
      if (__builtin_cpu_is("amd")) return multiply<Int16Tile<true, 5, 0b10101>>(step, rounded, context);
    }
    return multiply<Int16Tile<true, 6, 0>>(step, rounded, context);
  }
#endif
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
  if (context.has_vnni() && blocks) return multiply_blocks<true>(step, rounded, context, *blocks);
  if (context.has_vnni() && format == WeightFormat::int8_vnni) return multiply<Int8Tile<true>>(step, rounded, context);
  if (context.has_vnni() && format == WeightFormat::int4_vnni)
    return multiply<Int8Tile<true, true>>(step, rounded, context);
#endif
  if (blocks) return multiply_blocks<false>(step, rounded, context, *blocks);
  if (format == WeightFormat::int16) return multiply<Int16Tile<false, 4, 0b1111>>(step, rounded, context);
  if (format == WeightFormat::int8) return multiply<Int8Tile<false>>(step, rounded, context);
  if (format == WeightFormat::int4) return multiply<Int8Tile<false, true>>(step, rounded, context);
  context.malformed();
}

}  // namespace

// out [M, N] <- a [M, words], b [panels, words], bias? [N], residual? [M, N], next?; activation, format, depth
// `quantize` makes a and b, or for a block format `quantize_groups` and `pack_blocks`. `next` is the packed b of the
// next product, which is only fetched. With no residual it can round its rows, as rounded_rows.h says.
void integer_matmul(const Step& step, Context& context) {
  with_rounded_rows(step, 1, columns_of_output,
                    [&](const Step& own, const RoundedRows* rounded) { multiply_in_format(own, rounded, context); });
}

}  // namespace opserve::ISA
