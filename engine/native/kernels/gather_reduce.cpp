// Combines rows that are picked by index, without copying them first, as for a bag of embeddings.
#include "loop.h"

namespace opserve::ISA {
namespace {

constexpr int kMostTaps = 256;
constexpr int kWindows = 8;  // at once, which covers the latency of a multiply-add

// Calls fold(total, value, tap, position) over each window's taps in order, starting from `initial`.
template <class T, class Fold>
void fold_windows(const Step& step, Context& context, T initial, const Fold& fold) {
  const Operand &out = step[0], &x = step[1], &indices = step[2];
  const i64 size = x.shape[1], inner = x.shape[2], windows = indices.shape[0], taps = indices.shape[1];
  const i64 groups = ceil_div(windows, kWindows);
  context.parallel_ranges(x.shape[0] * groups, kWindows * taps * (4 + inner / 8), [&](i64 begin, i64 end) {
    for (i64 group = begin; group < end; ++group) {
      const i64 outer = group / groups, first = group % groups * kWindows;
      const T* from = x.as<T>() + outer * size * inner;
      T* to[kWindows];
      i64 offsets[kMostTaps][kWindows];
      for (int k = 0; k < kWindows; ++k) {
        const i64 window = lesser(first + k, windows - 1);  // a short group repeats its last
        const i64* picked = indices.as<i64>() + window * taps;
        to[k] = out.as<T>() + (outer * windows + window) * inner;
        for (i64 tap = 0; tap < taps; ++tap) {
          const i64 index = read(picked + tap), row = index < 0 ? index + size : index;
          if (std::uint64_t(row) >= std::uint64_t(size)) return context.refuse(kIndexOutOfRange, index, size);
          offsets[tap][k] = row * inner;
        }
      }
      sweep_until_stopped<T>(context, inner, [&](auto at) INLINED {
        Vec<T> totals[kWindows];
        UNROLL for (int k = 0; k < kWindows; ++k) totals[k] = splat(initial);
        for (i64 tap = 0; tap < taps; ++tap) {
          UNROLL for (int k = 0; k < kWindows; ++k) totals[k] =
              fold(totals[k], at.get(from + offsets[tap][k]), tap, at);
        }
        UNROLL for (int k = 0; k < kWindows; ++k) at.put(to[k], totals[k]);
      });
    }
  });
}

}  // namespace

// out [outer, windows, inner] <- x [outer, size, inner], indices [windows, taps], weights? [taps, inner]; sum or max
void gather_reduce(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1], &indices = step[2], &weights = step[3];
  if (x.rank != 3 || indices.rank != 2 || !x.is_dense()) return context.malformed();
  const i64 inner = x.shape[2], windows = indices.shape[0], taps = indices.shape[1];
  if (taps > kMostTaps || !indices.fits_densely(DType::i64, windows, taps) ||
      !out.fits_densely(x.dtype, x.shape[0], windows, inner) || !weights.fits_densely(x.dtype, taps, inner)) {
    return context.malformed();
  }
  with_float_type(x.dtype, context, [&]<class T>(T) {
    using V = Vec<T>;
    if (Reduction(step.integer(0)) == Reduction::max) {
      fold_windows(step, context, -kInfinity<T>,
                   [](V most, V value, i64, auto) INLINED { return max_keeping_nan(value, most); });
    } else if (weights) {
      fold_windows(step, context, T(0), [inner, factors = weights.as<T>()](V sum, V value, i64 tap, auto at) INLINED {
        return fma(value, at.get(factors + tap * inner), sum);
      });
    } else {
      fold_windows(step, context, T(0), [](V sum, V value, i64, auto) INLINED { return sum + value; });
    }
  });
}

}  // namespace opserve::ISA
