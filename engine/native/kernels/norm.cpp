// Layer norm and RMS norm over dense rows, and their gradient.
#include "functions.h"
#include "loop.h"
#include "rounded_rows.h"

namespace opserve::ISA {
namespace {

// A normalised element is (x - shift) * scale + offset. The shift is near the row's mean, which makes a constant row
// exactly zero and keeps a large mean from swamping the rest.
template <class T>
struct Statistics {
  T shift = 0, scale = 1, offset = -T(0);

  INLINE Vec<T> normalized(Vec<T> x) const { return fma(x - shift, splat(scale), splat(offset)); }
};

// Of a row's distances from its shift, lane by lane.
template <class T>
struct Moments {
  Vec<T> sum, squares;

  INLINE Moments with(Vec<T> distance) const { return {sum + distance, fma(distance, distance, squares)}; }
  INLINE Moments operator+(const Moments& other) const { return {sum + other.sum, squares + other.squares}; }
};

// Takes sum = term(position, sum) over a row: in four chains to hide the adds' latency, and in runs so that a
// long row's sum does not drift.
template <class T, class Sum = Vec<T>, class Term>
INLINE Sum sum_row(Context& context, i64 size, const Term& term) {
  constexpr i64 lanes = kLanes<T>, kRun = 256 * lanes;
  auto whole = [](i64 at) INLINED { return Position<T, false>{at, lanes}; };
  Sum total = {};
  i64 at = 0;
  while (at + 4 * lanes <= size) {
    if (at && at % kCheckpointElements == 0 && context.stopped()) return total;
    Sum a = {}, b = {}, c = {}, d = {};
    for (const i64 end = lesser(size, at + kRun); at + 4 * lanes <= end; at += 4 * lanes) {
      a = term(whole(at), a), b = term(whole(at + lanes), b);
      c = term(whole(at + 2 * lanes), c), d = term(whole(at + 3 * lanes), d);
    }
    total = total + ((a + b) + (c + d));
  }
  for (; at + lanes <= size; at += lanes) total = term(whole(at), total);
  return at < size ? term(Position<T, true>{at, int(size - at)}, total) : total;
}

template <class T>
class Normalizer {
 public:
  using V = Vec<T>;
  static constexpr int kGroup = kLanes<T>;

  Normalizer(const Step& step, i64 size, Context& context)
      : context_(context), size_(size), epsilon_(step.real(0)), centered_(step.integer(1)) {}

  // Rows taken together share their sums across lanes, root and division. They should stay in L1 between passes.
  int group() const { return lesser<i64>(kGroup, greater<i64>(1, 8192 / (size_ * sizeof(T)))); }

  // What one pass over a group of rows gives.
  struct Sums {
    alignas(kCacheLine) T shifts[kGroup];
    V sums[kGroup], squares[kGroup];
  };

  // Takes in a row, whose elements are element(i), or vector(position). The latter is called once for each position.
  INLINE void sum_up(Sums& sums, int row, const auto& element, const auto& vector) const {
    const T shift = !centered_  ? 0
                    : size_ < 4 ? element(0)
                                : ((element(0) + element(1)) + (element(2) + element(3))) * T(0.25);
    const Moments<T> moments = sum_row<T, Moments<T>>(
        context_, size_, [&](auto at, Moments<T> so_far) INLINED { return so_far.with(at.trim(vector(at) - shift)); });
    sums.shifts[row] = shift, sums.sums[row] = moments.sum, sums.squares[row] = moments.squares;
  }

  // The statistics of `count` rows that start at x, from their sums.
  INLINE void finish(Sums& sums, const T* x, int count, Statistics<T>* statistics) const {
    auto mean_of = [&](const V* lanes) INLINED {
      V rows[kGroup];
      UNROLL for (int row = 0; row < kGroup; ++row) rows[row] = row < count ? lanes[row] : V{};
      return sum_each(rows) / T(size_);
    };
    const V mean = centered_ ? mean_of(sums.sums) : V{};
    V variance = mean_of(sums.squares) - mean * mean;
    // That difference cancels where an outlier has put the shift far from the mean.
    if (const auto cancels = mean * mean > 3 * variance; max_across(cancels & 1)[0]) [[unlikely]] {
      for (int row = 0; row < count; ++row) {
        if (cancels[row]) variance[row] = variance_around(x + row * size_, sums.shifts[row], mean[row]);
      }
    }
    variance += T(epsilon_);
    const V scale = is_ordinary(variance) ? 1 / sqrt(variance) : V{};
    alignas(kCacheLine) T scales[kGroup], offsets[kGroup];
    store(scales, scale), store(offsets, -mean * scale);
    for (int row = 0; row < count; ++row) statistics[row] = {sums.shifts[row], scales[row], offsets[row]};
  }

  INLINE void measure(const T* x, int count, Statistics<T>* statistics) const {
    Sums sums;
    for (int row = 0; row < count; ++row) {
      const T* own = x + row * size_;
      sum_up(sums, row, [&](i64 i) INLINED { return read(own + i); }, [&](auto at) INLINED { return at.get(own); });
    }
    finish(sums, x, count, statistics);
  }

  // A row whose squares overflow or vanish has a scale of 0, and is normalised here in a wider range. Gives the real
  // scale, which for a constant row with no epsilon is still 0.
  __attribute__((noinline)) T normalize_carefully(T* out, const T* x) const {
    // Dividing by the largest magnitude first keeps the squares of a float64 row in range too.
    double unit = 0x1p-1000, mean = 0, variance = 0;
    auto each = [&](const auto& body) { each_until_stopped(context_, size_, 1, body); };
    each([&](i64 i) { unit = greater(unit, __builtin_fabs(read(x + i))); });
    int exponent;
    __builtin_frexp(unit, &exponent);
    const double factor = __builtin_ldexp(1, -exponent), shift = centered_ ? read(x) * factor : 0;
    auto centered = [&](i64 i) { return read(x + i) * factor - shift - mean; };
    double sum = 0;
    if (centered_) each([&](i64 i) { sum += centered(i); });
    mean = sum / size_;
    each([&](i64 i) { variance += centered(i) * centered(i); });
    variance = variance / size_ + epsilon_ * factor * factor;
    const double scale = variance == 0 ? 0 : 1 / __builtin_sqrt(variance);
    each([&](i64 i) { out[i] = centered(i) * scale; });
    return scale * factor;
  }

  bool centered() const { return centered_; }

 private:
  INLINE static auto is_ordinary(V variance) {
    return (variance < kInfinity<T>)&(variance > T(sizeof(T) == 4 ? 1e-30 : 1e-290));
  }

  __attribute__((noinline)) T variance_around(const T* x, T shift, T mean) const {
    const V squares = sum_row<T>(context_, size_, [&](auto at, V sum) INLINED {
      const V centered = at.trim(at.get(x) - shift - mean);
      return fma(centered, centered, sum);
    });
    return sum_across(squares)[0] / T(size_);
  }

  Context& context_;
  const i64 size_;
  const double epsilon_;
  const bool centered_;
};

INLINE void write_until_stopped(const RoundedRows& rounded, i64 first, const float* x, i64 rows, i64 size,
                                Context& context) {
  until_stopped(context, size, kCheckpointElements,
                [&](i64 begin, i64 end) INLINED { rounded.write(first, begin, {x + begin, size}, rows, end - begin); });
}

// Each group of rows is written in the same loop that sums up the next, so reading and writing memory overlap.
template <class T>
void normalize_rows(const Step& step, const RoundedRows* rounded, i64 begin, i64 end, Context& context) {
  constexpr i64 kAhead = 4096 / sizeof(T);  // the processor's own fetching stops while a group is finished
  const i64 size = step[1].shape[1];
  const Normalizer<T> normalizer(step, size, context);
  const T *const gain = step[2].as<T>(), *const bias = step[3].as<T>();
  const i64 group = normalizer.group();
  // Rows that are only rounded all pass through the memory of two groups, which stays in cache.
  const bool keeps = !rounded || step.integer(2);
  auto results_of = [&](i64 first) {
    return step[0].as<T>() + (keeps ? first : begin + (first - begin) % (2 * group)) * size;
  };
  typename Normalizer<T>::Sums sums;
  Statistics<T> statistics[Normalizer<T>::kGroup];
  const T* measured = nullptr;
  T* results = nullptr;
  for (i64 next = begin, count = 0; count || next < end; next += group) {
    const i64 coming = greater<i64>(0, lesser(group, end - next));
    const T* const x = coming ? step[1].as<T>() + next * size : nullptr;
    const T* const residual = coming && step[4] ? step[4].as<T>() + next * size : nullptr;
    T* const next_results = coming ? results_of(next) : nullptr;
    for (i64 row = 0, at_row = 0; row < greater(count, coming); ++row, at_row += size) {
      Statistics<T> own = row < count ? statistics[row] : Statistics<T>();
      T* const out = row < count ? results + at_row : nullptr;
      const T* source = row < count ? measured + at_row : nullptr;
      if (own.scale == 0) [[unlikely]]
        normalizer.normalize_carefully(out, source), own = {}, source = out;
      auto write = [&](auto at) INLINED {
        const Vec<T> y = own.normalized(at.get(source));
        at.put(out, gain && bias ? fma(y, at.get(gain), at.get(bias))
                    : gain       ? y * at.get(gain)
                    : bias       ? y + at.get(bias)
                                 : y);
      };
      if (row >= coming) {
        sweep_until_stopped<T>(context, size, write);
        continue;
      }
      auto element = [&](i64 i) INLINED { return read(x + at_row + i) + (residual ? read(residual + at_row + i) : 0); };
      normalizer.sum_up(sums, row, element, [&](auto at) INLINED {
        __builtin_prefetch(x + at_row + at.at + kAhead);
        Vec<T> vector = at.get(x + at_row);
        if (residual) at.put(next_results + at_row, vector += at.get(residual + at_row));
        if (out) write(at);
        return vector;
      });
    }
    measured = residual ? next_results : x;
    if (coming) normalizer.finish(sums, measured, coming, statistics);
    if constexpr (std::is_same_v<T, float>) {
      if (rounded && count) write_until_stopped(*rounded, next - group, results, count, size, context);
    }
    count = coming, results = next_results;
  }
}

// With y the normalised row and g = grad * gain: d_x = (g - mean(g) - y * mean(g * y)) * scale.
template <class T>
void backward_rows(const Step& step, i64 part, i64 begin, i64 end, Context& context) {
  using V = Vec<T>;
  const i64 size = step[3].shape[1];
  const Normalizer<T> normalizer(step, size, context);
  const T* gain = step[4].as<T>();
  T* d_gain = step[1] ? step[1].as<T>() + part * size : nullptr;
  T* d_bias = step[2] ? step[2].as<T>() + part * size : nullptr;
  sweep_until_stopped<T>(context, size, [&](auto at) INLINED {
    if (d_gain) at.put(d_gain, V{});
    if (d_bias) at.put(d_bias, V{});
  });
  const i64 group = normalizer.group();
  each_until_stopped(context, ceil_div(end - begin, group), group * size, [&](i64 index) {
    const i64 first = begin + index * group;
    const int count = lesser(group, end - first);
    Statistics<T> statistics[Normalizer<T>::kGroup];
    normalizer.measure(step[3].as<T>() + first * size, count, statistics);
    for (i64 row = first; row < first + count; ++row) {
      const T *x = step[3].as<T>() + row * size, *grad = step[5].as<T>() + row * size;
      T* d_x = step[0].as<T>() + row * size;
      Statistics<T> own = statistics[row - first];
      T scale = own.scale;
      if (scale == 0) scale = normalizer.normalize_carefully(d_x, x), own = {}, x = d_x;
      auto scaled_grad = [&](auto at) INLINED { return gain ? at.get(grad) * at.get(gain) : at.get(grad); };
      auto mean = [&](const auto& term) INLINED { return sum_across(sum_row<T>(context, size, term)) / T(size); };
      const V offset =
          normalizer.centered() ? mean([&](auto at, V sum) INLINED { return sum + scaled_grad(at); }) : V{};
      const V slope =
          mean([&](auto at, V sum) INLINED { return fma(scaled_grad(at), at.trim(own.normalized(at.get(x))), sum); });
      sweep_until_stopped<T>(context, size, [&](auto at) INLINED {
        const V y = own.normalized(at.get(x));
        if (d_gain) at.put(d_gain, fma(at.get(grad), y, at.get(d_gain)));
        if (d_bias) at.put(d_bias, at.get(d_bias) + at.get(grad));
        at.put(d_x, fma(-y, slope, scaled_grad(at) - offset) * scale);
      });
    }
  });
}

void normalize(const Step& step, const RoundedRows* rounded, Context& context) {
  const Operand& x = step[1];
  if (x.rank != 2 || !x.is_dense()) return context.malformed();
  const i64 rows = x.shape[0], size = x.shape[1];
  if (rounded && (x.dtype != DType::f32 || !rounded->fit(rows))) return context.malformed();
  if (!step[0].fits_densely(x.dtype, rows, size) || !step[2].fits_densely(x.dtype, size) ||
      !step[3].fits_densely(x.dtype, size) || !step[4].fits_densely(x.dtype, rows, size)) {
    return context.malformed();
  }
  // A task's first and last rows overlap with nothing, so with plenty of work the tasks are longer.
  const i64 cost = rows * size > context.threads() * (i64(1) << 18) ? size / 4 : size;
  with_float_type(x.dtype, context, [&]<class T>(T) {
    context.parallel_ranges(rows, cost,
                            [&](i64 begin, i64 end) { normalize_rows<T>(step, rounded, begin, end, context); });
  });
}

}  // namespace

// out <- x [rows, size], gain? [size], bias? [size], residual? [rows, size]; epsilon, centered, whether `out` is needed
// beside the rounded rows that rounded_rows.h adds
void norm(const Step& step, Context& context) {
  with_rounded_rows(step, 1, columns_of_output,
                    [&](const Step& own, const RoundedRows* rounded) { normalize(own, rounded, context); });
}

// d_x, d_gain? [parts, size], d_bias? [parts, size] <- x [rows, size], gain? [size], grad; epsilon, centered, parts
void norm_backward(const Step& step, Context& context) {
  const Operand& x = step[3];
  const i64 parts = step.integer(2);
  if (x.rank != 2 || !x.is_dense() || !step[0] || !step[5] || parts < 1) return context.malformed();
  const i64 rows = x.shape[0], size = x.shape[1], each = ceil_div(rows, parts);
  if (!step[0].fits_densely(x.dtype, rows, size) || !step[1].fits_densely(x.dtype, parts, size) ||
      !step[2].fits_densely(x.dtype, parts, size) || !step[4].fits_densely(x.dtype, size) ||
      !step[5].fits_densely(x.dtype, rows, size)) {
    return context.malformed();
  }
  with_float_type(x.dtype, context, [&]<class T>(T) {
    context.parallel(parts, 0, [&](i64 part, char*) {
      backward_rows<T>(step, part, part * each, lesser(rows, part * each + each), context);
    });
  });
}

}  // namespace opserve::ISA
