// Layer norm and RMS norm over dense rows, and their gradient.
#include "functions.h"
#include "loop.h"
#include "rounded_rows.h"

namespace opserve::ISA {
namespace {

// A normalised element is ((x - shift) - mean) * scale. The shift is the row's first element, which makes a constant
// row exactly zero and keeps a large mean from swamping the rest.
template <class T>
struct Statistics {
  T shift, mean, scale;

  INLINE Vec<T> normalized(Vec<T> x) const { return (x - shift - mean) * scale; }
};

// Takes sum = term(position, sum) over a row: in four chains to hide the adds' latency, and in runs so that a
// long row's sum does not drift.
template <class T, class Term>
INLINE Vec<T> sum_row(Context& context, i64 size, const Term& term) {
  constexpr i64 lanes = kLanes<T>, kRun = 256 * lanes;
  Vec<T> total = {};
  i64 at = 0;
  while (at + 4 * lanes <= size) {
    if (at && at % kCheckpointElements == 0 && context.stopped()) return total;
    Vec<T> sums[4] = {};
    for (const i64 end = lesser(size, at + kRun); at + 4 * lanes <= end; at += 4 * lanes) {
      UNROLL for (int i = 0; i < 4; ++i) sums[i] = term(Position<T, false>{at + i * lanes, lanes}, sums[i]);
    }
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; at + lanes <= size; at += lanes) total = term(Position<T, false>{at, lanes}, total);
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

  // The statistics of `count` rows that start at x.
  INLINE void measure(const T* x, int count, Statistics<T>* statistics) const {
    alignas(kCacheLine) T shifts[kGroup] = {}, means[kGroup] = {}, variances[kGroup], scales[kGroup];
    auto sum_rows = [&](const auto& row_sum) INLINED {
      V sums[kGroup];
      for (int row = 0; row < kGroup; ++row) sums[row] = row < count ? row_sum(x + row * size_, row) : V{};
      return sum_each(sums) / T(size_);
    };
    if (centered_) {
      store(means, sum_rows([&](const T* row, int index) INLINED {
              const T shift = shifts[index] = read(row);
              return sum_row<T>(context_, size_,
                                [&](auto at, V sum) INLINED { return sum + at.trim(at.get(row) - shift); });
            }));
    }
    const V variance = T(epsilon_) + sum_rows([&](const T* row, int index) INLINED {
                         const T shift = shifts[index], mean = means[index];
                         return sum_row<T>(context_, size_, [&](auto at, V sum) INLINED {
                           const V centered = at.trim(at.get(row) - shift - mean);
                           return fma(centered, centered, sum);
                         });
                       });
    store(variances, variance);
    store(scales, 1 / sqrt(variance));
    for (int row = 0; row < count; ++row)
      statistics[row] = {shifts[row], means[row], is_ordinary(variances[row]) ? scales[row] : 0};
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
  INLINE static bool is_ordinary(T variance) {
    return variance < kInfinity<T> && variance > T(sizeof(T) == 4 ? 1e-30 : 1e-290);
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

template <class T>
void normalize_rows(const Step& step, const RoundedRows* rounded, i64 begin, i64 end, Context& context) {
  using V = Vec<T>;
  const i64 size = step[1].shape[1];
  const Normalizer<T> normalizer(step, size, context);
  const T *gain = step[2].as<T>(), *bias = step[3].as<T>(), *residual = step[4].as<T>();
  const bool keeps = !rounded || step.integer(2);
  for (i64 first = begin, group = normalizer.group(); first < end; first += group) {
    const int count = lesser(group, end - first);
    const T* x = step[1].as<T>() + first * size;
    // Rows that are only rounded all pass through the same memory, which stays in cache.
    T *const results = step[0].as<T>() + (keeps ? first : begin) * size, *out = results;
    const T* next = x + count * size;
    if (residual) {
      sweep_until_stopped<T>(context, count * size,
                             [&](auto at) INLINED { at.put(out, at.get(x) + at.get(residual + first * size)); });
      x = out;
    }
    Statistics<T> statistics[Normalizer<T>::kGroup];
    normalizer.measure(x, count, statistics);
    for (int row = 0; row < count; ++row, x += size, out += size, next += size) {
      Statistics<T> own = statistics[row];
      const T* source = x;
      if (own.scale == 0) normalizer.normalize_carefully(out, x), own = {0, 0, 1}, source = out;
      auto write = [&](const auto& finish) INLINED {
        sweep_until_stopped<T>(context, size, [&](auto at) INLINED {
          __builtin_prefetch(next + at.at, 0, 2);
          __builtin_prefetch(out + keeps * count * size + at.at, 0, 2);
          at.put(out, finish(at, own.normalized(at.get(source))));
        });
      };
      if (gain && bias) {
        write([&](auto at, V y) INLINED { return fma(y, at.get(gain), at.get(bias)); });
      } else {
        write([&](auto at, V y) INLINED { return gain ? y * at.get(gain) : bias ? y + at.get(bias) : y; });
      }
    }
    if constexpr (std::is_same_v<T, float>) {
      if (rounded) write_until_stopped(*rounded, first, results, count, size, context);
    }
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
      if (scale == 0) scale = normalizer.normalize_carefully(d_x, x), own = {0, 0, 1}, x = d_x;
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
  with_float_type(x.dtype, context, [&]<class T>(T) {
    context.parallel_ranges(rows, size,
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
