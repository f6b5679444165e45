// Reductions and softmax.
#include "functions.h"
#include "loop.h"
#include "matrix.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

template <class W>
W of_nothing(Reduction kind, DType dtype) {
  if (kind != Reduction::max && kind != Reduction::min) return kind == Reduction::prod;
  if (dtype <= DType::bf16) return W(kind == Reduction::max ? -__builtin_inf() : __builtin_inf());
  const i64 top = dtype == DType::boolean ? 1 : dtype == DType::u8 ? 255 : INT64_MAX >> (64 - 8 * size_of(dtype));
  return kind == Reduction::min ? top : dtype >= DType::u8 ? 0 : -top - 1;
}

// Adds rows to the totals in their order, with no row of doubles in between.
void add_rows(double* totals, Matrix<const float> x, i64 rows, i64 columns) {
  constexpr int kDoubles = kLanes<double>;
  i64 column = 0;
  for (; column + kDoubles <= columns; column += kDoubles) {
    F64 total = load(totals + column);
    for (i64 row = 0; row < rows; ++row) total += load_as_doubles(x.at(row) + column);
    store(totals + column, total);
  }
  for (; column < columns; ++column) {
    for (i64 row = 0; row < rows; ++row) totals[column] += read(x.at(row) + column);
  }
}

// Floats are combined in float64, so a long sum loses nothing that float32 would show. W is double or i64.
template <class W>
void reduce_in(const Step& step, Context& context) {
  constexpr i64 kColumns = 256, kLineFloats = kCacheLine / sizeof(float), kRowsAtOnce = 8;
  const Operand &out = step[0], &x = step[1];
  const auto kind = Reduction(step.integer(0));
  const i64 size = x.shape[1], inner = x.shape[2], bytes = size_of(x.dtype);
  const RowFunction<W> combine = row_function<W>(kind == Reduction::max    ? MapFunction::max
                                                 : kind == Reduction::min  ? MapFunction::min
                                                 : kind == Reduction::prod ? MapFunction::mul
                                                                           : MapFunction::add);
  // A reduced last axis is read as rows of kColumns, which are then folded in halves.
  const bool last_axis = inner == 1;
  const bool adds_rows = !last_axis && x.dtype == DType::f32 && kind <= Reduction::mean;
  const i64 band_width = lesser(kColumns, round_up(ceil_div(x.shape[0] * inner, context.threads()), kLineFloats));
  const i64 bands = ceil_div(inner, band_width);
  context.parallel_ranges(x.shape[0] * bands, size * lesser(inner, band_width) + 64, [&](i64 begin, i64 end) {
    alignas(kCacheLine) W totals[kColumns], row[kColumns];
    for (i64 band = begin; band < end; ++band) {
      const i64 outer = band / bands, first = band % bands * band_width, columns = lesser(band_width, inner - first);
      const i64 stride = last_axis ? kColumns : inner, length = size * inner - first;
      const char* from = x.data + (outer * size * inner + first) * bytes;
      i64 width = last_axis ? lesser(size, kColumns) : columns;
      for (i64 i = 0; size == 0 && i < columns; ++i) totals[i] = of_nothing<W>(kind, x.dtype);
      if (size) load_row(totals, from, x.dtype, 1, width);
      const i64 later_rows = (last_axis ? ceil_div(size, kColumns) : size) - 1, each = adds_rows ? kRowsAtOnce : 1;
      each_until_stopped(context, size ? ceil_div(later_rows, each) : 0, each * kColumns, [&](i64 index) {
        const i64 at = (1 + index * each) * stride, count = lesser(width, length - at);
        if constexpr (std::is_same_v<W, double>) {
          const Matrix<const float> rows = {reinterpret_cast<const float*>(from) + at, stride};
          if (adds_rows) return add_rows(totals, rows, lesser(each, later_rows - index * each), count);
        }
        load_row(row, from + at * bytes, x.dtype, 1, count), combine({totals, {totals, row}, count});
      });
      for (i64 half = kColumns / 2; last_axis && half > 0; half /= 2) {
        if (width > half) combine({totals, {totals, totals + half}, width - half}), width = half;
      }
      for (i64 i = 0; kind == Reduction::mean && i < columns; ++i) {
        totals[i] = std::is_integral_v<W> && size == 0 ? 0 : totals[i] / W(size);
      }
      store_row(out.data + (outer * inner + first) * bytes, out.dtype, 1, totals, columns);
    }
  });
}

template <class T>
void softmax_row(T* out, const T* x, i64 size, bool logarithm, Context& context) {
  using V = Vec<T>;
  V maximum = splat(-kInfinity<T>), total = {};
  sweep_until_stopped<T>(context, size,
                         [&](auto at) INLINED { maximum = max(at.trim(at.get(x), -kInfinity<T>), maximum); });
  maximum = max_across(maximum);
  // In runs, so that a long row's sum does not drift. For a logarithm the maxima's weights of 1 are counted apart:
  // beside them the sum would lose the small rest, which is all that a likely class's result consists of.
  V ones = {};
  constexpr i64 kRun = 1024;
  each_until_stopped(context, ceil_div(size, kRun), kRun, [&](i64 index) INLINED {
    const i64 start = index * kRun;
    V run = {};
    sweep<T>(lesser(kRun, size - start), [&](auto at) INLINED {
      const V below = at.get(x + start) - maximum, weight = at.trim(exp_weight(below));
      if (logarithm) {
        ones += below == 0 ? weight : V{}, run += below == 0 ? V{} : weight;
      } else {
        run += weight, at.put(out + start, weight);
      }
    });
    total += run;
  });
  total = sum_across(total);
  if (logarithm) {
    const T shift = __builtin_log1p(sum_across(ones)[0] - 1 + total[0]);
    sweep_until_stopped<T>(context, size, [&](auto at) INLINED { at.put(out, at.get(x) - maximum - shift); });
  } else {
    const V factor = 1 / total;
    sweep_until_stopped<T>(context, size, [&](auto at) INLINED { at.put(out, at.get(out) * factor); });
  }
}

}  // namespace

// out [outer, inner] <- x [outer, size, inner]; kind
void reduce(const Step& step, Context& context) {
  const Operand& x = step[1];
  if (x.rank != 3 || !x.is_dense() || !step[0].fits_densely(x.dtype, x.shape[0], x.shape[2]))
    return context.malformed();
  x.dtype <= DType::bf16 ? reduce_in<double>(step, context) : reduce_in<i64>(step, context);
}

// out <- x, both [rows, size]; logarithm
void softmax(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1];
  if (x.rank != 2 || !x.is_dense() || !out.fits_densely(x.dtype, x.shape[0], x.shape[1])) return context.malformed();
  const i64 size = x.shape[1];
  with_float_type(x.dtype, context, [&]<class T>(T) {
    context.parallel_ranges(x.shape[0], 2 * size + 32, [&](i64 begin, i64 end) {
      [[maybe_unused]] const FlushTinyResults flush;
      for (i64 row = begin; row < end; ++row)
        softmax_row(out.as<T>() + row * size, x.as<T>() + row * size, size, step.integer(0), context);
    });
  });
}

}  // namespace opserve::ISA
