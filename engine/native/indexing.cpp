// Kernels that vectors do not help, compiled once. Their operands are dense.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "checkpoint.h"

namespace opserve {
namespace {

template <class Body>
void with_number_type(DType dtype, Context& context, const Body& body) {
  if (dtype == DType::f32) return body(float());
  if (dtype == DType::f64) return body(double());
  dtype == DType::i64 ? body(i64()) : context.malformed();
}

// Whether whole [outer, size, inner], picked [outer, count, inner] and indices [count] fit, with every index in range.
bool check_indices(const Operand& whole, const Operand& picked, const Operand& indices, Context& context) {
  if (whole.rank != 3 || indices.rank != 1 || !picked || !whole.is_dense() ||
      !indices.fits_densely(DType::i64, indices.shape[0]) ||
      !picked.fits_densely(whole.dtype, whole.shape[0], indices.shape[0], whole.shape[2])) {
    return context.malformed(), false;
  }
  until_stopped(context, indices.shape[0], kCheckpointElements, [&, size = whole.shape[1]](i64 begin, i64 end) {
    for (i64 at = begin; at < end; ++at) {
      const i64 index = read(indices.as<i64>() + at);
      if (index < -size || index >= size) return context.refuse(kIndexOutOfRange, index, size);
    }
  });
  return !context.stopped();
}

i64 index_at(const Operand& indices, i64 at, i64 size) {
  const i64 index = read(indices.as<i64>() + at);
  return index < 0 ? index + size : index;
}

// Orders NaN above everything, so that sorting has a total order.
template <class T>
bool above(T a, T b) {
  return a > b || (a != a && b == b);
}

// Calls each(function of two elements). Integers wrap around, and a NaN is both the largest and the smallest.
template <class T, class Each>
void with_reduction(Reduction kind, const Each& each) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  switch (kind) {
    case Reduction::prod: return each([](Wrapping a, Wrapping b) { return a * b; });
    case Reduction::max: return each([](T a, T b) { return b > a || b != b ? b : a; });
    case Reduction::min: return each([](T a, T b) { return b < a || b != b ? b : a; });
    default: return each([](Wrapping a, Wrapping b) { return a + b; });
  }
}

// Combines each term into x[its place * stride], where x moves on by `step` from one to the next.
template <class T>
INLINE void update_elements(T* x, i64 stride, i64 size, const i64* places, const T* terms, i64 count, i64 step,
                            const auto& function, Context& context) {
  _Pragma("GCC unroll 4") for (i64 at = 0; at < count; ++at, x += step) {
    i64 place = read(places + at);
    if (std::uint64_t(place) >= std::uint64_t(size)) [[unlikely]] {
      if (place < -size || place >= size) return context.refuse(kIndexOutOfRange, place, size);
      place += size;
    }
    x[place * stride] = T(function(x[place * stride], read(terms + at)));
  }
}

// The standard algorithms can be left only by an exception from their comparison.
struct Stopped {};

// Whether no element lies beyond `bound`, nor is NaN. It has no branch, so the compiler gives it vectors.
template <class T>
bool all_within(const T* x, i64 count, T bound, bool upper) {
  int within = 0;
  if (upper) {
    for (i64 at = 0; at < count; ++at) within += read(x + at) <= bound;
  } else {
    for (i64 at = 0; at < count; ++at) within += read(x + at) >= bound;
  }
  return within == count;
}

// Fills `best` with the places of the k largest or smallest elements in order, the earlier of equal ones first.
template <class T>
void select(i64* best, i64 k, const T* x, i64 size, bool largest, Context& context) {
  auto beats = [largest](T a, T b) { return largest ? above(a, b) : above(b, a); };
  i64 comparisons = 0;
  auto before = [&](i64 a, i64 b) {
    if (++comparisons % kCheckpointElements == 0 && context.stopped()) throw Stopped();
    return a < b ? !beats(read(x + b), read(x + a)) : beats(read(x + a), read(x + b));
  };
  auto each = [&](i64 count, i64 elements, const auto& body) {
    each_until_stopped(context, count, elements, body);
    if (count * elements > kCheckpointElements && context.stopped()) throw Stopped();
  };
  // The best k so far, as a heap with the worst of them on top.
  each(k, 1, [&](i64 at) { best[at] = at; });
  std::make_heap(best, best + k, before);
  T worst = read(x + best[0]);
  constexpr i64 kRun = 32;  // few runs hold an element that enters the heap
  each(ceil_div(size - k, kRun), kRun, [&](i64 run) {
    const i64 begin = k + run * kRun, end = lesser(size, begin + kRun);
    if (all_within(x + begin, end - begin, worst, largest)) return;
    for (i64 at = begin; at < end; ++at) {
      if (!beats(read(x + at), worst)) continue;
      std::pop_heap(best, best + k, before);
      best[k - 1] = at;
      std::push_heap(best, best + k, before);
      worst = read(x + best[0]);
    }
  });
  std::sort(best, best + k, before);
}

}  // namespace

// out [outer, count, inner] <- x [outer, size, inner], indices [count]
void gather(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1], &indices = step[2];
  if (!check_indices(x, out, indices, context)) return;
  const i64 count = indices.shape[0], bytes = x.shape[2] * size_of(x.dtype);
  context.parallel_ranges(x.shape[0] * count, 4 + bytes / 4, [&](i64 begin, i64 end) {
    // As far as the compiler knows, a copy could overwrite anything that is reached by reference.
    auto each = [&](const auto bytes, const auto& copy) {
      const Operand places = indices;
      char* to = out.data + begin * bytes;
      for (i64 left = end - begin, outer = begin / count, at = begin % count, size = x.shape[1]; left > 0;
           ++outer, at = 0) {
        const char* from = x.data + outer * size * bytes;
        const i64 last = lesser(count, at + left);
        for (left -= last - at; at < last; ++at, to += bytes) copy(to, from + index_at(places, at, size) * bytes);
      }
    };
    if (bytes == 4)
      return each(std::integral_constant<i64, 4>(), [](char* to, const char* from) { std::memcpy(to, from, 4); });
    each(bytes, [&](char* to, const char* from) {
      until_stopped(context, bytes, 4 * kCheckpointElements,
                    [&](i64 first, i64 last) { std::memcpy(to + first, from + first, last - first); });
    });
  });
}

// out [outer, size, inner] += updates [outer, count, inner] at indices [count]; a reduction to use in place of the sum
void scatter_add(const Step& step, Context& context) {
  const Operand &out = step[0], &updates = step[1], &indices = step[2];
  if (!check_indices(out, updates, indices, context)) return;
  const auto kind = Reduction(step.integer(0));
  // Indices may repeat, so tasks share out the result and each adds in the indices' order. They take columns, and where
  // those are too few for all threads but worth looking at every index, rows as well.
  constexpr i64 kColumns = 256, kLeastSharedColumns = 16, kBatch = 256;
  const i64 count = indices.shape[0], size = out.shape[1], inner = out.shape[2], bands = ceil_div(inner, kColumns);
  const i64 shares = inner < kLeastSharedColumns ? 1 : ceil_div(context.threads(), out.shape[0] * bands);
  with_number_type(out.dtype, context, [&]<class T>(T) {
    const i64 cost = count * lesser(inner, kColumns) / shares;
    context.parallel_ranges(out.shape[0] * bands * shares, cost, [&](i64 begin, i64 end) {
      for (i64 part = begin; part < end; ++part) {
        const i64 band = part / shares, rows = ceil_div(size, shares), first_row = part % shares * rows;
        const i64 outer = band / bands, first = band % bands * kColumns, last = lesser(inner, first + kColumns);
        T* to = out.as<T>() + outer * size * inner + first;
        const T* from = updates.as<T>() + outer * count * inner + first;
        with_reduction<T>(kind, [&](const auto& function) {
          auto combine = [&](i64 at, i64 columns) {
            T* target = to + index_at(indices, at, size) * inner;
            const T* source = from + at * inner;
            _Pragma("GCC unroll 4") for (i64 k = 0; k < columns; ++k) target[k] =
                T(function(target[k], read(source + k)));
          };
          if (inner == 1) return each_until_stopped(context, count, 1, [&](i64 at) { combine(at, 1); });
          until_stopped(context, count, kBatch, [&](i64 at, i64 batch_end) {
            i64 own[kBatch], found = 0;  // listed with no branch, which could not be predicted
            for (; at < batch_end; ++at) {
              own[found] = at, found += std::uint64_t(index_at(indices, at, size) - first_row) < std::uint64_t(rows);
            }
            for (i64 index = 0; index < found; ++index) {
              const T* coming = from + own[lesser(index + 4, found - 1)] * inner;
              for (i64 k = 0; k < last - first; k += 64 / sizeof(T)) __builtin_prefetch(coming + k);
              combine(own[index], last - first);
            }
          });
        });
      }
    });
  });
}

// out <- x [outer, size, inner], updates and indices [outer, count, inner]; the reduction, or -1 to replace
void scatter_elements(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1], &updates = step[2], &indices = step[3];
  if (x.rank != 3 || updates.rank != 3 || !indices || !x.is_dense()) return context.malformed();
  const i64 size = x.shape[1], inner = x.shape[2], count = updates.shape[1];
  if (!out.fits_densely(x.dtype, x.shape[0], size, inner) || !updates.fits_densely(x.dtype, x.shape[0], count, inner) ||
      !indices.fits_densely(DType::i64, x.shape[0], count, inner)) {
    return context.malformed();
  }
  // A task copies its part of x just before it updates it.
  const i64 width = lesser(inner, std::clamp<i64>(inner / (2 * context.threads()), 64, 4096)),
            bands = ceil_div(inner, width);
  auto scatter = [&]<class T>(T, const auto& function) {
    context.parallel_ranges(x.shape[0] * bands, (size / 4 + count) * width, [&](i64 begin, i64 end) {
      for (i64 band = begin; band < end; ++band) {
        const i64 outer = band / bands, first = band % bands * width, columns = lesser(width, inner - first);
        T* to = out.as<T>() + outer * size * inner + first;
        const T *from = x.as<T>() + outer * size * inner + first,
                *terms = updates.as<T>() + outer * count * inner + first;
        const i64* places = indices.as<i64>() + outer * count * inner + first;
        // Calls body(begin, end) for the runs of adjacent elements in this band of some rows.
        auto each_run = [&](i64 rows, const auto& body) {
          if (bands == 1) return until_stopped(context, rows * inner, kCheckpointElements / inner * inner, body);
          each_until_stopped(context, rows, columns, [&](i64 row) { body(row * inner, row * inner + columns); });
        };
        each_run(size, [&](i64 at, i64 last) { std::memcpy(to + at, from + at, (last - at) * sizeof(T)); });
        each_run(count, [&](i64 at, i64 last) {
          if (inner == 1) return update_elements(to, 1, size, places + at, terms + at, last - at, 0, function, context);
          for (; at < last; at += columns)
            update_elements(to, inner, size, places + at, terms + at, columns, 1, function, context);
        });
      }
    });
  };
  with_number_type(x.dtype, context, [&]<class T>(T) {
    if (step.integer(0) < 0) return scatter(T(), [](T, T update) { return update; });
    with_reduction<T>(Reduction(step.integer(0)), [&](const auto& function) { scatter(T(), function); });
  });
}

// values, indices [rows, k] <- x [rows, size]; largest
void top_k(const Step& step, Context& context) {
  const Operand &values = step[0], &indices = step[1], &x = step[2];
  if (x.rank != 2 || values.rank != 2 || !indices) return context.malformed();
  const i64 rows = x.shape[0], size = x.shape[1], k = values.shape[1];
  if (k > size || !x.is_dense() || !values.fits_densely(x.dtype, rows, k) ||
      !indices.fits_densely(DType::i64, rows, k)) {
    return context.malformed();
  }
  const bool largest = step.integer(0);
  with_number_type(x.dtype, context, [&]<class T>(T) {
    context.parallel_ranges(rows, 4 * size, [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) {
        const T* from = x.as<T>() + row * size;
        i64* best = indices.as<i64>() + row * k;
        try {
          select(best, k, from, size, largest, context);
        } catch (Stopped) {
          return;
        }
        each_until_stopped(context, k, 1, [&](i64 at) { values.as<T>()[row * k + at] = read(from + best[at]); });
      }
    });
  });
}

// out <- x, both [outer, size, inner]; exclusive, reverse
void cum_sum(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1];
  if (x.rank != 3 || !x.is_dense() || !out.fits_densely(x.dtype, x.shape[0], x.shape[1], x.shape[2])) {
    return context.malformed();
  }
  constexpr i64 kColumns = 64;
  const i64 size = x.shape[1], inner = x.shape[2], bands = ceil_div(inner, kColumns);
  const bool exclusive = step.integer(0), reverse = step.integer(1);
  with_number_type(x.dtype, context, [&]<class T>(T) {
    using Sum = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;
    // A width that is known when this is compiled lets the sums stay in registers.
    auto sum_band = [&](i64 first, auto columns) {
      const i64 stride = reverse ? -inner : inner, start = reverse ? first + (size - 1) * inner : first;
      Sum sums[kColumns];
      std::fill_n(sums, i64(columns), 0);
      each_until_stopped(context, size, columns, [&](i64 at) {
        const T* from = x.as<T>() + start + at * stride;
        T* to = out.as<T>() + start + at * stride;
        for (i64 column = 0; column < columns; ++column) {
          const Sum earlier = sums[column], later = earlier + Sum(read(from + column));
          sums[column] = later, to[column] = T(exclusive ? earlier : later);
        }
      });
    };
    context.parallel_ranges(x.shape[0] * bands, size * lesser(inner, kColumns), [&](i64 begin, i64 end) {
      for (i64 band = begin; band < end; ++band) {
        const i64 column = band % bands * kColumns, first = band / bands * size * inner + column;
        inner == 1 ? sum_band(first, std::integral_constant<i64, 1>())
                   : sum_band(first, lesser(inner - column, kColumns));
      }
    });
  });
}

// out <- 0, 1, 2...
void iota(const Step& step, Context& context) {
  const Operand& out = step[0];
  if (out.dtype != DType::i64 || !out.is_dense()) return context.malformed();
  context.parallel_ranges(out.count(), 1,
                          [&](i64 begin, i64 end) { std::iota(out.as<i64>() + begin, out.as<i64>() + end, begin); });
}

// out <- the parameters
void literal(const Step& step, Context& context) {
  const Operand& out = step[0];
  if (out.dtype != DType::i64 || !out.is_dense() || out.count() != step.parameter_count) return context.malformed();
  std::copy_n(step.parameters, step.parameter_count, out.as<i64>());
}

}  // namespace opserve
