// What attention's forward and backward kernels share: which keys a query sees, and its scores.
//
// Queries lie on the vector lanes, a strip of them at a time, and scores are keys x queries. So keys and values are
// broadcast from where they lie, whatever their strides, and softmax needs no sums across lanes.
#pragma once

#include "bfloat16.h"
#include "functions.h"
#include "loop.h"

namespace opserve::ISA {

// Keys are taken in blocks that start at multiples of this, so a query's sums are the same beside any padding.
// More would not fit L1 as a column of values, where rows of 64 floats reach only a quarter of its sets.
constexpr i64 kKeyBlock = kVectorBytes == 64 ? 128 : 96;

template <class T>
INLINE Matrix<T> head_of(const Operand& x, i64 batch, i64 head) {
  if (!x) return {};
  return {x.as<T>() + batch * x.strides[0] + head * x.strides[1], x.strides[2], x.strides[3]};
}

// q [B, H, Tq, D], k [B, Hk, Tk, D], v [B, Hk, Tk, Dv], mask?, key_mask? [B, H, Tq, Tk], key_lengths? [B], bias? [B, H,
// Tq, Tk]; scale (NaN for 1 / sqrt(D)), softcap, left, right, bottom_right
struct Attention {
  Attention(const Step& step, int first_input);

  // About how many multiply-adds this many queries take, up to a bound that is ample for choosing tasks.
  INLINE i64 work(i64 count) const {
    return round_up(lesser<i64>(count, 1024) + 1, kLanes<float>) * (lesser<i64>(keys, 1024) + 8) *
           (depth + value_depth + 8);
  }

  const Operand &q, &k, &v, &mask, &key_mask, &key_lengths, &bias;
  bool well_formed;
  i64 batches, heads, key_heads, queries, keys, depth, value_depth;
  double scale, softcap;
  i64 left, right;  // far beyond any length when there is no bound
  bool bottom_right;
};

struct Range {
  i64 begin, end;

  INLINE i64 size() const { return end - begin; }
  INLINE Range within(Range other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }
};

// Calls body(block) for the part of each key block that lies in `keys`, until the run is stopped.
template <class Body>
INLINE void each_block(Context& context, Range keys, const Body& body) {
  for (i64 start = keys.begin / kKeyBlock * kKeyBlock; start < keys.end && keys.size() > 0; start += kKeyBlock) {
    if (start > keys.begin + kKeyBlock && context.stopped()) return;
    body(keys.within({start, start + kKeyBlock}));
  }
}

// Calls body(pieces, scratch) on any thread, for ranges that cover 0..count. Small pieces are grouped, so that a task
// is worth handing out. So are very many, since even a task that a stopped run skips takes some time.
template <class Body>
INLINE void parallel_pieces(Context& context, i64 count, i64 work_of_one, i64 scratch_bytes, const Body& body) {
  constexpr i64 kTaskWork = 1 << 18, kMostTasks = 1 << 14;
  const i64 worthwhile = ceil_div(kTaskWork, work_of_one), each = greater(worthwhile, ceil_div(count, kMostTasks));
  context.parallel(ceil_div(count, each), scratch_bytes, [&](i64 task, char* scratch) {
    [[maybe_unused]] const FlushTinyResults flush;
    const i64 first = task * each;
    until_stopped(context, lesser(each, count - first), worthwhile,
                  [&](i64 begin, i64 end) { body(Range{first + begin, first + end}, scratch); });
  });
}

// Memory that is needed soon, the most urgent first. Each product fetches one item.
struct PrefetchQueue {
  Prefetch items[4];

  INLINE Prefetch next() {
    for (Prefetch& item : items) {
      if (const Prefetch taken = item; taken.bytes) return item = {}, taken;
    }
    return {};
  }
};

// Up to kPanel queries. Its matrices have a row of `width` lanes for each feature or key.
template <class T>
struct Strip {
  Range queries;
  i64 width;
  T* scaled;              // the queries, times the scale
  T* rounding = nullptr;  // scratch memory, if its products are rounded to bfloat16

  INLINE Matrix<T> matrix(T* rows) const { return {rows, width}; }
  INLINE void multiply(const Product<T>& product) const {
    if constexpr (std::is_same_v<T, float>) {
      if (rounding) return multiply_rounded(product, rounding);
    }
    panel_kernel<T>(width)(product);
  }
  // Calls body(offset) for each vector of a row.
  template <class Body>
  INLINE void each_vector(const Body& body) const {
    for (i64 lane = 0; lane < width; lane += kLanes<T>) body(lane);
  }
  // Puts the strip's rows of x on the lanes, with zeros in those left over.
  void load(T* to, Matrix<T> x, i64 features, T factor = 1) const {
    if (queries.size() < width) __builtin_memset(to, 0, features * width * sizeof(T));
    copy_matrix(matrix(to), x.from(queries.begin).transposed(), features, queries.size(), factor);
  }
  void store(Matrix<T> x, T* from, i64 features, T factor = 1) const {
    copy_matrix(x.from(queries.begin), matrix(from).transposed(), queries.size(), features, factor);
  }
};

// While a query has seen no key, its scores are taken from 0, since -Inf less -Inf is NaN.
template <class V>
INLINE V base_of(V peak) {
  return peak == -kInfinity<Lane<V>> ? V{} : peak;
}

// A query's weights are exp(score - base) * factor.
template <class T>
struct Softmax {
  T base, factor;
};

template <class T>
class Head {
 public:
  Head(const Attention& attention, i64 batch, i64 head, Context& context);

  Strip<T> strip(Range queries, T* memory) const;
  // The keys that lengths, padding and the window leave to any of these queries.
  Range keys_for(Range queries) const;
  // What is added to one score: the bias, or -Inf if a mask hides the key.
  T addend(i64 query, i64 key) const;

  // Fills `scores` for a block of keys, with -Inf where hidden; false if all are. `spare` is as large as `scores`.
  // `slopes`, if given and there is a softcap, gets its derivative.
  bool score(const Strip<T>& strip, Range keys, T* scores, T* spare, Prefetch prefetch = {}, T* slopes = nullptr) const;

  // Writes one query's row of `out`. `scaled` and `sums` are scratch, for a query and for a value.
  Softmax<T> attend_alone(i64 query, Matrix<T> out, T* scaled, T* sums, Context& context) const;

  // Whether scores within `keys_for` can be hidden or biased.
  bool is_masked() const { return by_key_ || by_pair_; }
  bool can_hide() const {
    return is_masked() || attention_.left < attention_.keys + attention_.queries ||
           attention_.right < attention_.keys + attention_.queries || attention_.bottom_right;
  }

  const Matrix<T> q, k, v;

 private:
  T key_addend(i64 key) const;
  enum class Coverage { none, some, all };
  Coverage pair_mask_coverage(Range queries, Range keys) const;
  void pair_addends(const Strip<T>& strip, Range keys, T* rows, T* addends) const;

  const Attention& attention_;
  // A mask or bias that is the same for all queries is looked at once, and often turns out to be mere padding.
  Matrix<std::uint8_t> key_masks_[2] = {}, pair_mask_ = {};
  Matrix<T> key_bias_ = {}, pair_bias_ = {};
  Range visible_;
  i64 position_ = 0;  // of query 0
  bool by_key_ = false, by_pair_;
};

}  // namespace opserve::ISA
