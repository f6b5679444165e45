#include "attention.h"

namespace opserve::ISA {

constexpr i64 kFar = i64(1) << 60;

Attention::Attention(const Step& step, int first)
    : q(step[first]),
      k(step[first + 1]),
      v(step[first + 2]),
      mask(step[first + 3]),
      key_mask(step[first + 4]),
      key_lengths(step[first + 5]),
      bias(step[first + 6]) {
  well_formed = q.rank == 4 && k.rank == 4 && v.rank == 4;
  if (!well_formed) return;
  batches = q.shape[0], heads = q.shape[1], queries = q.shape[2], depth = q.shape[3];
  key_heads = k.shape[1], keys = k.shape[2], value_depth = v.shape[3];
  well_formed = key_heads > 0 && heads % key_heads == 0 && k.fits(q.dtype, batches, key_heads, keys, depth) &&
                v.fits(q.dtype, batches, key_heads, keys, value_depth) && key_lengths.fits(DType::i64, batches) &&
                mask.fits(DType::boolean, batches, heads, queries, keys) &&
                key_mask.fits(DType::boolean, batches, heads, queries, keys) &&
                bias.fits(q.dtype, batches, heads, queries, keys);
  scale = step.real(0) == step.real(0) ? step.real(0) : 1 / __builtin_sqrt(greater<i64>(depth, 1));
  softcap = step.real(1);
  left = step.integer(2) < 0 ? kFar : lesser(step.integer(2), kFar);
  right = step.integer(3) < 0 ? kFar : lesser(step.integer(3), kFar);
  bottom_right = step.integer(4);
}

template <class T>
Head<T>::Head(const Attention& a, i64 batch, i64 head, Context& context)
    : q(head_of<T>(a.q, batch, head)),
      k(head_of<T>(a.k, batch, head / (a.heads / a.key_heads))),
      v(head_of<T>(a.v, batch, head / (a.heads / a.key_heads))),
      attention_(a) {
  const auto mask = head_of<std::uint8_t>(a.mask, batch, head);
  const auto bias = head_of<T>(a.bias, batch, head);
  key_masks_[0] = head_of<std::uint8_t>(a.key_mask, batch, head);
  (mask.row_stride == 0 || a.queries == 1 ? key_masks_[1] : pair_mask_) = mask;
  (bias.row_stride == 0 || a.queries == 1 ? key_bias_ : pair_bias_) = bias;
  by_pair_ = pair_mask_.data || pair_bias_.data;

  i64 length = a.keys;
  if (a.key_lengths) length = read(a.key_lengths.as<i64>() + batch * a.key_lengths.strides[0]);
  length = greater<i64>(0, lesser(length, kFar / 4));
  if (a.bottom_right) position_ = length - a.queries;
  visible_ = {0, lesser(length, a.keys)};
  if (!key_masks_[0].data && !key_masks_[1].data && !key_bias_.data) return;
  auto goes_on = [&](i64 key) { return key % kCheckpointElements != kCheckpointElements - 1 || !context.stopped(); };
  auto& [begin, end] = visible_;
  while (begin < end && key_addend(end - 1) == -kInfinity<T> && goes_on(end)) --end;
  while (begin < end && key_addend(begin) == -kInfinity<T> && goes_on(begin)) ++begin;
  for (i64 key = begin; key < end && !by_key_ && goes_on(key); ++key) by_key_ = key_addend(key) != 0;
}

template <class T>
Strip<T> Head<T>::strip(Range queries, T* memory) const {
  const Strip<T> strip = {queries, round_up(queries.size(), kLanes<T>), memory};
  strip.load(memory, q, attention_.depth, attention_.scale);
  return strip;
}

template <class T>
Range Head<T>::keys_for(Range queries) const {
  return visible_.within({position_ + queries.begin - attention_.left, position_ + queries.end + attention_.right});
}

template <class T>
INLINE T Head<T>::key_addend(i64 key) const {
  for (const auto& mask : key_masks_) {
    if (mask.data && !*mask.at(0, key)) return -kInfinity<T>;
  }
  return key_bias_.data ? read(key_bias_.at(0, key)) : 0;
}

template <class T>
T Head<T>::addend(i64 query, i64 key) const {
  const T own = key_addend(key);
  if (own == -kInfinity<T> || (pair_mask_.data && !*pair_mask_.at(query, key))) return -kInfinity<T>;
  return pair_bias_.data ? read(pair_bias_.at(query, key)) : own;
}

template <class T>
typename Head<T>::Coverage Head<T>::pair_mask_coverage(Range queries, Range keys) const {
  if (!pair_mask_.data) return Coverage::all;
  if (pair_mask_.column_stride != 1) return Coverage::some;
  std::uint8_t lowest = 255, highest = 0;
  for (i64 query = queries.begin; query < queries.end && (lowest || !highest); ++query) {
    const std::uint8_t* row = pair_mask_.at(query, keys.begin);
    for (i64 key = 0; key < keys.size(); ++key) lowest = lesser(lowest, row[key]), highest = greater(highest, row[key]);
  }
  return lowest ? Coverage::all : highest ? Coverage::some : Coverage::none;
}

// Joins the bias and the mask query by query in `rows`, as they lie, and then turns them onto the lanes.
template <class T>
void Head<T>::pair_addends(const Strip<T>& strip, Range keys, T* rows, T* addends) const {
  const i64 count = keys.size();
  for (i64 query = 0; query < strip.width; ++query) {
    T* __restrict row = rows + query * count;
    const bool real = query < strip.queries.size();
    if (real && pair_bias_.data) {
      copy_matrix<T>({row, count}, pair_bias_.from(strip.queries.begin + query, keys.begin), 1, count);
    } else {
      __builtin_memset(row, 0, count * sizeof(T));
    }
    if (!real || !pair_mask_.data) continue;
    const std::uint8_t* keep = pair_mask_.at(strip.queries.begin + query, keys.begin);
    if (const i64 stride = pair_mask_.column_stride; stride == 1) {
      for (i64 key = 0; key < count; ++key) row[key] = keep[key] ? row[key] : -kInfinity<T>;
    } else {
      for (i64 key = 0; key < count; ++key) row[key] = keep[key * stride] ? row[key] : -kInfinity<T>;
    }
  }
  copy_matrix<T>(strip.matrix(addends), {rows, 1, count}, count, strip.width);
}

template <class T>
bool Head<T>::score(const Strip<T>& strip, Range keys, T* scores, T* spare, Prefetch prefetch, T* slopes) const {
  using V = Vec<T>;
  const Coverage coverage = pair_mask_coverage(strip.queries, keys);
  if (coverage == Coverage::none) return false;
  const bool by_pair = pair_bias_.data || coverage == Coverage::some;
  if (by_pair) pair_addends(strip, keys, scores, spare);
  const i64 width = strip.width;
  Product<T> product = {keys.size(),         width, attention_.depth, k.from(keys.begin), strip.matrix(strip.scaled),
                        strip.matrix(scores)};
  product.prefetch = prefetch;
  strip.multiply(product);

  const V hidden = splat(-kInfinity<T>);
  if (const T cap = attention_.softcap) {
    for (i64 at = 0; at < keys.size() * width; at += kLanes<T>) {
      const V curve = tanh(load(scores + at) / cap);
      store(scores + at, curve * cap);
      if (slopes) store(slopes + at, 1 - curve * curve);
    }
  }
  for (i64 at = 0; by_pair && at < keys.size() * width; at += kLanes<T>) {
    const V addend = load(spare + at);
    store(scores + at, addend == hidden ? hidden : load(scores + at) + addend);
  }
  for (i64 key = keys.begin; by_key_ && key < keys.end; ++key) {
    T *row = scores + (key - keys.begin) * width, addend = key_addend(key);
    if (addend == 0) continue;
    strip.each_vector([&](i64 at)
                          INLINED { store(row + at, addend == -kInfinity<T> ? hidden : load(row + at) + addend); });
  }
  // Only keys at the window's edges are seen by some of the strip and not by the rest.
  const i64 first = position_ + strip.queries.begin;
  const Range inner = {first + strip.queries.size() - 1 - attention_.left, first + attention_.right + 1};
  if (keys.begin >= inner.begin && keys.end <= inner.end) return true;
  for (i64 key = keys.begin; key < keys.end; ++key) {
    if (key >= inner.begin && key < inner.end) continue;
    auto lane = [&](i64 position) { return int(greater<i64>(-1, lesser(position - first, width))); };
    const int lowest = lane(key - attention_.right), highest = lane(key + attention_.left);
    T* row = scores + (key - keys.begin) * width;
    strip.each_vector([&](i64 at) INLINED {
      const auto lanes = lane_numbers<T>() + int(at);
      store(row + at, lanes < lowest ? hidden : lanes > highest ? hidden : load(row + at));
    });
  }
  return true;
}

template class Head<float>;
template class Head<double>;

}  // namespace opserve::ISA
