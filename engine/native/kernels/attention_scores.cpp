#include "attention.h"

namespace opserve::ISA {

constexpr i64 kFar = i64(1) << 60;

Attention::Attention(const Step& step, int first, const Operand& segments)
    : q(step[first]),
      k(step[first + 1]),
      v(step[first + 2]),
      mask(step[first + 3]),
      key_mask(step[first + 4]),
      key_lengths(step[first + 5]),
      bias(step[first + 6]),
      segments(segments) {
  well_formed = q.rank == 4 && k.rank == 4 && v.rank == 4;
  if (!well_formed) return;
  batches = q.shape[0], heads = q.shape[1], queries = q.shape[2], depth = q.shape[3];
  key_heads = k.shape[1], keys = k.shape[2], value_depth = v.shape[3];
  rows = segments.rank == 2 ? segments.shape[0] : batches, longest = segments ? step.integer(6) : queries;
  auto fits_scores = [&](const Operand& x, DType dtype) {
    return x.fits(dtype, batches, heads, queries, keys) || (segments && x.fits(dtype, rows, heads, longest, longest));
  };
  well_formed =
      key_heads > 0 && heads % key_heads == 0 && k.fits(q.dtype, batches, key_heads, keys, depth) &&
      v.fits(q.dtype, batches, key_heads, keys, value_depth) && key_lengths.fits(DType::i64, rows) &&
      fits_scores(mask, DType::boolean) && fits_scores(key_mask, DType::boolean) && fits_scores(bias, q.dtype) &&
      (!segments || (segments.fits_densely(DType::i64, rows, 2) && batches == 1 && queries == keys && longest > 0));
  scale = step.real(0) == step.real(0) ? step.real(0) : 1 / __builtin_sqrt(greater<i64>(depth, 1));
  softcap = step.real(1);
  left = step.integer(2) < 0 ? kFar : lesser(step.integer(2), kFar);
  right = step.integer(3) < 0 ? kFar : lesser(step.integer(3), kFar);
  bottom_right = step.integer(4), rounding = Rounding(step.integer(5)), bfloat16 = rounding == Rounding::bfloat16;
}

template <class T>
Head<T>::Head(const Attention& a, const Sequence& sequence, Context& context)
    : q(a.part<T>(a.q, sequence)),
      k(a.part<T>(a.k, a.of_keys(sequence))),
      v(a.part<T>(a.v, a.of_keys(sequence))),
      attention_(a) {
  const auto mask = a.pairs<std::uint8_t>(a.mask, sequence);
  const auto bias = a.pairs<T>(a.bias, sequence);
  key_masks_[0] = a.pairs<std::uint8_t>(a.key_mask, sequence);
  (mask.row_stride == 0 || sequence.queries == 1 ? key_masks_[1] : pair_mask_) = mask;
  (bias.row_stride == 0 || sequence.queries == 1 ? key_bias_ : pair_bias_) = bias;

  i64 length = sequence.keys;
  if (a.key_lengths) length = read(a.key_lengths.as<i64>() + sequence.row * a.key_lengths.strides[0]);
  length = greater<i64>(0, lesser(length, kFar / 4));
  if (a.bottom_right) position_ = length - sequence.queries;
  visible_ = {0, lesser(length, sequence.keys)};
  auto surely_shows_all = [&](const Matrix<std::uint8_t>& mask) {
    const bool is_quick = mask.column_stride == 1 && visible_.end < kCheckpointElements;
    return !mask.data || (is_quick && !__builtin_memchr(mask.data, 0, visible_.end));
  };
  if (key_bias_.data || !surely_shows_all(key_masks_[0]) || !surely_shows_all(key_masks_[1]))
    find_visible_keys(context);
}

template <class T>
void Head<T>::find_visible_keys(Context& context) {
  auto goes_on = [&](i64 key) { return key % kCheckpointElements != kCheckpointElements - 1 || !context.stopped(); };
  auto& [begin, end] = visible_;
  while (begin < end && key_addend(end - 1) == -kInfinity<T> && goes_on(end)) --end;
  while (begin < end && key_masks_[0].data && !*key_masks_[0].at(0, begin) && goes_on(begin)) origin = ++begin;
  while (begin < end && key_addend(begin) == -kInfinity<T> && goes_on(begin)) ++begin;
  begin -= (begin - origin) & 1;
  for (i64 key = begin; key < end && !by_key_ && goes_on(key); ++key) by_key_ = key_addend(key) != 0;
}

template <class T>
INLINE T Head<T>::key_addend(i64 key) const {
  for (const auto& mask : key_masks_) {
    if (mask.data && !*mask.at(0, key)) return -kInfinity<T>;
  }
  return key_bias_.data ? read(key_bias_.at(0, key)) : 0;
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

// Joins the bias and the mask query by query in `rows`, as they lie, and then transposes them onto the lanes.
template <class T>
void Head<T>::pair_addends(const Strip<T>& strip, Range keys, Coverage coverage, const ScoreBlock<T>& block) const {
  const i64 count = keys.size();
  T *rows = block.scores, *addends = block.spare;
  if (coverage == Coverage::all) return strip.load(addends, pair_bias_.from(0, keys.begin), count);
  for (i64 query = 0; query < strip.queries.size(); ++query) {
    T* __restrict row = rows + query * count;
    if (pair_bias_.data) {
      copy_matrix<T>({row, count}, pair_bias_.from(strip.queries.begin + query, keys.begin), 1, count);
    } else {
      __builtin_memset(row, 0, count * sizeof(T));
    }
    const std::uint8_t* keep = pair_mask_.at(strip.queries.begin + query, keys.begin);
    if (const i64 stride = pair_mask_.column_stride; stride == 1) {
      for (i64 key = 0; key < count; ++key) row[key] = keep[key] ? row[key] : -kInfinity<T>;
    } else {
      for (i64 key = 0; key < count; ++key) row[key] = keep[key * stride] ? row[key] : -kInfinity<T>;
    }
  }
  transpose_onto_lanes<T>(addends, {rows, count}, strip.queries.size(), count, 1);
}

template <class T>
void Head<T>::hide_outside_window(const Strip<T>& strip, Range keys, T* scores) const {
  const Range inner = inside_window(strip.queries);
  const i64 first = position_ + strip.queries.begin, width = strip.width;
  const Vec<T> hidden = splat(-kInfinity<T>);
  auto lane = [&](i64 position) { return int(greater<i64>(-1, lesser(position - first, width))); };
  for (i64 key = keys.begin; key < keys.end; ++key, scores += width) {
    if (key >= inner.begin && key < inner.end) continue;
    const int lowest = lane(key - attention_.right), highest = lane(key + attention_.left);
    strip.each_vector([&](i64 at) INLINED {
      const auto lanes = lane_numbers<T>() + int(at);
      store(scores + at, lanes < lowest ? hidden : lanes > highest ? hidden : load(scores + at));
    });
  }
}

template <class T>
bool Head<T>::score(const Strip<T>& strip, Range keys, const Matrix<T>& key_rows, const ScoreBlock<T>& block,
                    PrefetchQueue& prefetches) const {
  return score_with(strip, keys, block, [&](T* maxima) INLINED {
    multiply_block<Along::depth, T>({.rows = keys.size(),
                                     .columns = strip.queries.size(),
                                     .depth = attention_.depth,
                                     .a = {key_rows.data, key_rows.row_stride},
                                     .b = strip.matrix(strip.scaled),
                                     .c = strip.matrix(block.scores),
                                     .bfloat16 = attention_.bfloat16,
                                     .maxima = maxima},
                                    prefetches);
  });
}

template <class T>
void Head<T>::adjust(const Strip<T>& strip, Range keys, const ScoreBlock<T>& block, bool by_pair, bool at_edge) const {
  using V = Vec<T>;
  T *const scores = block.scores, *const spare = block.spare, *const maxima = block.maxima,
           *const slopes = block.slopes;
  const i64 width = strip.width, count = keys.size() * width;
  const V hidden = splat(-kInfinity<T>);
  if (const T cap = attention_.softcap) {
    for (i64 at = 0; at < count; at += kLanes<T>) {
      const V curve = tanh(load(scores + at) / cap);
      store(scores + at, curve * cap);
      if (slopes) store(slopes + at, 1 - curve * curve);
    }
  }
  for (i64 at = 0; by_pair && at < count; at += kLanes<T>) {
    const V addend = load(spare + at);
    store(scores + at, addend == hidden ? hidden : load(scores + at) + addend);
  }
  for (i64 key = keys.begin; by_key_ && key < keys.end; ++key) {
    T *row = scores + (key - keys.begin) * width, addend = key_addend(key);
    if (addend == 0) continue;
    strip.each_vector([&](i64 at)
                          INLINED { store(row + at, addend == -kInfinity<T> ? hidden : load(row + at) + addend); });
  }
  if (at_edge) hide_outside_window(strip, keys, scores);
  for (i64 lane = 0; maxima && lane < width; lane += kLanes<T>) {
    // From both ends, for two independent chains.
    V upper = load(maxima + lane), lower = upper;
    for (i64 low = lane, high = count - width + lane; low <= high; low += width, high -= width) {
      upper = max(load(scores + low), upper), lower = max(load(scores + high), lower);
    }
    store(maxima + lane, max(upper, lower));
  }
}

template class Head<float>;
template class Head<double>;

}  // namespace opserve::ISA
