// Attention for a query that would leave the other lanes idle, so features lie on the lanes instead. Time goes to
// reading keys and values, so each is read once and in order.
#include "attention.h"

namespace opserve::ISA {

template <class T>
Softmax<T> Head<T>::attend_alone(i64 query, Matrix<T> out, T* scaled, T* sums, Context& context) const {
  constexpr int lanes = kLanes<T>;
  const i64 depth = attention_.depth, features = attention_.value_depth;
  using V = Vec<T>;
  const Range keys = keys_for({query, query + 1});
  copy_matrix<T>({scaled, depth}, q.from(query), 1, depth, attention_.scale);
  __builtin_memset(sums, 0, features * sizeof(T));
  V peak = splat(-kInfinity<T>), total = {};
  for (i64 start = keys.begin; start < keys.end; start += lanes) {
    if ((start - keys.begin) % 256 == 128 && context.stopped()) break;
    const int count = lesser<i64>(lanes, keys.end - start);
    V products[lanes], addends = lane_numbers<T>() < count ? V{} : splat(-kInfinity<T>);
    for (int lane = 0; lane < lanes; ++lane) {
      V sum = {};
      const T *key = k.at(start + lane), *value = v.at(start + lane), *next = k.at(start + lane + lanes);
      sweep<T>(lane < count ? depth : 0, [&](auto at) INLINED {
        __builtin_prefetch(value + at.at), __builtin_prefetch(next + at.at);
        sum = fma(at.get(key), at.get(scaled), sum);
      });
      products[lane] = sum;
      if (is_masked() && lane < count) addends[lane] = addend(query, start + lane);
    }
    V scores = sum_each(products);
    if (const T cap = attention_.softcap) scores = tanh(scores / cap) * cap;
    scores = addends == -kInfinity<T> ? addends : scores + addends;
    const V earlier = peak, base = base_of(peak = max_across(max(scores, peak)));
    const V keep = exp_weight(earlier - base), weights = exp_weight(scores - base);
    total = fma(total, keep, weights);
    sweep<T>(features, [&](auto at) INLINED {
      V sum = {};
      for (int lane = 0; lane < count; ++lane) {
        if (addends[lane] != -kInfinity<T>) sum = fma(splat(weights[lane]), at.get(v.at(start + lane)), sum);
      }
      at.put(sums, fma(at.get(sums), keep, sum));
    });
  }
  const T sum = sum_across(total)[0], factor = sum == 0 ? 0 : 1 / sum;
  copy_matrix<T>(out.from(query), {sums, features}, 1, features, factor);
  return {base_of(peak)[0], factor};
}

template Softmax<float> Head<float>::attend_alone(i64, Matrix<float>, float*, float*, Context&) const;
template Softmax<double> Head<double>::attend_alone(i64, Matrix<double>, double*, double*, Context&) const;

}  // namespace opserve::ISA
