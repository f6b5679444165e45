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

constexpr int kFloats = kLanes<float>, kDoubles = kLanes<double>;

// Adds rows to the totals in their order, with no row of doubles in between. The totals have room for whole vectors.
void add_rows(double* totals, Matrix<const float> x, i64 rows, i64 columns) {
  sweep<float>(columns, [&](auto at) INLINED {
    F64 first = load(totals + at.at), second = load(totals + at.at + kDoubles);
    for (i64 row = 0; row < rows; ++row) {
      const F32 terms = at.get(x.at(row));
      first += doubles_of<0>(terms), second += doubles_of<1>(terms);
    }
    store(totals + at.at, first), store(totals + at.at + kDoubles, second);
  });
}

// Combines a row in 32 lanes, which are then folded in halves. `neutral` changes no result.
INLINE double fold_row(const float* x, i64 size, float neutral, const auto& combine, Context& context) {
  constexpr int kWidth = 32, kVectors = kWidth / kFloats;
  F64 totals[2 * kVectors];
  UNROLL for (F64& total : totals) total = splat(double(neutral));
  auto take = [&](int v, F32 terms) INLINED {
    totals[2 * v] = combine(totals[2 * v], doubles_of<0>(terms));
    totals[2 * v + 1] = combine(totals[2 * v + 1], doubles_of<1>(terms));
  };
  const i64 whole = size / kWidth * kWidth;
  until_stopped(context, whole, kCheckpointElements, [&](i64 at, i64 end) INLINED {
    for (; at < end; at += kWidth) UNROLL for (int v = 0; v < kVectors; ++v) take(v, load(x + at + v * kFloats));
  });
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Position<float, true> at = {whole + v * kFloats, int(lesser<i64>(kFloats, size - whole - v * kFloats))};
    if (at.count > 0) take(v, at.trim(at.get(x), neutral));
  }
  UNROLL for (int half = kVectors; half > 0; half /= 2) {
    UNROLL for (int v = 0; v < half; ++v) totals[v] = combine(totals[v], totals[v + half]);
  }
  return across(totals[0], combine)[0];
}

// Floats are combined in float64, so a long sum loses nothing that float32 would show. W is double or i64.
template <class W>
class Reducer {
 public:
  Reducer(const Step& step, Context& context)
      : out_(step[0]),
        x_(step[1]),
        context_(context),
        kind_(Reduction(step.integer(0))),
        size_(x_.shape[1]),
        inner_(x_.shape[2]),
        bytes_(size_of(x_.dtype)),
        combine_(row_function<W>(kind_ == Reduction::max    ? MapFunction::max
                                 : kind_ == Reduction::min  ? MapFunction::min
                                 : kind_ == Reduction::prod ? MapFunction::mul
                                                            : MapFunction::add)) {}

  void run() const {
    if (inner_ != 1 || size_ == 0) return in_bands();
    if (size_ <= kMostTurned) return short_rows();
    if constexpr (std::is_same_v<W, double>) {
      if (x_.dtype == DType::f32) return float_rows();
    }
    in_bands();
  }

 private:
  static constexpr i64 kColumns = 256, kMostTurned = 16;

  // A reduced last axis is read as rows of kColumns, which are then folded in halves.
  void in_bands() const {
    constexpr i64 kLineFloats = kCacheLine / sizeof(float), kRowsAtOnce = 8;
    const bool last_axis = inner_ == 1, adds_rows = !last_axis && x_.dtype == DType::f32 && kind_ <= Reduction::mean;
    const i64 band_width = lesser(kColumns, round_up(ceil_div(x_.shape[0] * inner_, context_.threads()), kLineFloats));
    const i64 bands = ceil_div(inner_, band_width), stride = last_axis ? kColumns : inner_;
    const i64 later_rows = (last_axis ? ceil_div(size_, kColumns) : size_) - 1, each = adds_rows ? kRowsAtOnce : 1;
    const i64 turns = size_ ? ceil_div(later_rows, each) : 0;
    context_.parallel_ranges(x_.shape[0] * bands, size_ * lesser(inner_, band_width) + 64, [&](i64 begin, i64 end) {
      alignas(kCacheLine) W totals[kColumns], row[kColumns];
      for (i64 band = begin; band < end; ++band) {
        const i64 outer = band / bands, first = band % bands * band_width, columns = lesser(band_width, inner_ - first);
        const i64 width = last_axis ? lesser(size_, kColumns) : columns, length = size_ * inner_ - first;
        const char* from = x_.data + (outer * size_ * inner_ + first) * bytes_;
        for (i64 i = 0; size_ == 0 && i < columns; ++i) totals[i] = of_nothing<W>(kind_, x_.dtype);
        if (size_) load_row(totals, from, x_.dtype, 1, width);
        each_until_stopped(context_, turns, each * kColumns, [&](i64 turn) {
          const i64 at = (1 + turn * each) * stride, count = lesser(width, length - at);
          if constexpr (std::is_same_v<W, double>) {
            const Matrix<const float> rows = {reinterpret_cast<const float*>(from + at * bytes_), stride};
            if (adds_rows) return add_rows(totals, rows, lesser(each, later_rows - turn * each), count);
          }
          load_row(row, from + at * bytes_, x_.dtype, 1, count), combine_({totals, {totals, row}, count});
        });
        if (last_axis) fold_halves(totals, width, 1);
        finish(totals, outer * inner_ + first, columns);
      }
    });
  }

  // Many rows are turned on their side, and folded together.
  void short_rows() const {
    constexpr i64 kRows = 128;
    context_.parallel_ranges(x_.shape[0], 2 * size_, [&](i64 begin, i64 end) {
      alignas(kCacheLine) W terms[kMostTurned * kRows];
      for (i64 rows; begin < end; begin += rows) {
        rows = lesser(kRows, end - begin);
        for (i64 at = 0; at < size_; ++at) {
          load_row(terms + at * rows, x_.data + (begin * size_ + at) * bytes_, x_.dtype, size_, rows);
        }
        fold_halves(terms, size_, rows), finish(terms, begin, rows);
      }
    });
  }

  void float_rows() const {
    switch (kind_) {
      case Reduction::max: return fold_rows(-kInfinity<float>, [](F64 a, F64 b) { return max_keeping_nan(a, b); });
      case Reduction::min: return fold_rows(kInfinity<float>, [](F64 a, F64 b) { return a != a ? a : min(a, b); });
      case Reduction::prod: return fold_rows(1, [](F64 a, F64 b) { return a * b; });
      default: return fold_rows(-0.f, [](F64 a, F64 b) { return a + b; });
    }
  }

  void fold_rows(float neutral, const auto& combine) const {
    context_.parallel_ranges(x_.shape[0], size_ + 16, [&](i64 begin, i64 end) {
      alignas(kCacheLine) W totals[kColumns];
      for (i64 rows; begin < end; begin += rows) {
        rows = lesser(kColumns, end - begin);
        for (i64 row = 0; row < rows; ++row) {
          totals[row] = fold_row(x_.as<float>() + (begin + row) * size_, size_, neutral, combine, context_);
        }
        finish(totals, begin, rows);
      }
    });
  }

  // Combines `count` terms of `length` elements each into the first.
  void fold_halves(W* terms, i64 count, i64 length) const {
    for (i64 half = kColumns / 2; half > 0; half /= 2) {
      if (count > half) combine_({terms, {terms, terms + half * length}, (count - half) * length}), count = half;
    }
  }

  void finish(W* totals, i64 first, i64 count) const {
    for (i64 i = 0; kind_ == Reduction::mean && i < count; ++i) {
      totals[i] = std::is_integral_v<W> && size_ == 0 ? 0 : totals[i] / W(size_);
    }
    store_row(out_.data + first * bytes_, out_.dtype, 1, totals, count);
  }

  const Operand &out_, &x_;
  Context& context_;
  const Reduction kind_;
  const i64 size_, inner_, bytes_;
  const RowFunction<W> combine_;
};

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
  x.dtype <= DType::bf16 ? Reducer<double>(step, context).run() : Reducer<i64>(step, context).run();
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
