// What attention's forward and backward kernels share: which keys a query sees, and its scores.
//
// Scores are keys x queries, with a strip of queries on the vector lanes, so softmax needs no sums across lanes. The
// product with the values has features on the lanes, so its results lie as the output does.
#pragma once

#include "attention_products.h"
#include "bfloat16.h"
#include "functions.h"
#include "loop.h"

namespace opserve::ISA {

// Keys are taken in blocks of this many, a multiple of every tile's height. A strip's scores then take at most 24 KB.
constexpr i64 kKeyBlock = 96;

struct Range {
  i64 begin, end;

  INLINE i64 size() const { return end - begin; }
  INLINE Range within(Range other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }
};

// What the products multiply in. `int8` has only the one with the values in bytes, and the scores in int16.
enum class Rounding { none, bfloat16, int16, int8 };

// One head of one sequence, which is a row of the batch or a segment of the packed tokens.
struct Sequence {
  i64 row, head;
  i64 start, queries, keys;  // `start` is where a segment begins among the packed tokens
};

// The operands are q [B, H, Tq, D], k [B, Hk, Tk, D], v [B, Hk, Tk, Dv], mask? and key_mask? [B, H, Tq, Tk],
// key_lengths? [B] and bias? [B, H, Tq, Tk]. The parameters are scale (NaN for 1 / sqrt(D)), softcap, left, right,
// bottom_right, the `Rounding`, and the longest that a segment may be.
//
// `segments` is [rows, 2], the start and length of each sequence where B is 1 and Tq = Tk counts the packed tokens. A
// mask or the bias may then also be [rows, H, longest, longest], as it would be if the tokens were not packed.
struct Attention {
  Attention(const Step& step, int first_input, const Operand& segments = kAbsent);

  // About how many multiply-adds this many queries and keys take, up to a bound that is ample for choosing tasks.
  INLINE i64 work(i64 query_count, i64 key_count) const {
    return (lesser<i64>(query_count, 1024) + 8) * (lesser<i64>(key_count, 1024) + 8) * (depth + value_depth + 8);
  }

  INLINE bool has_window() const { return left < keys || right < keys; }

  INLINE Sequence whole(i64 row, i64 head) const { return {row, head, 0, queries, keys}; }
  // The same, with the head of its keys and values.
  INLINE Sequence of_keys(Sequence sequence) const {
    if (heads != key_heads) sequence.head /= heads / key_heads;
    return sequence;
  }

  // A sequence's part of an operand whose third axis is time.
  template <class T>
  INLINE Matrix<T> part(const Operand& x, const Sequence& sequence) const {
    if (!x) return {nullptr, 0, 0};
    const i64 offset = segments ? sequence.start * x.strides[2] : sequence.row * x.strides[0];
    return {x.as<T>() + offset + sequence.head * x.strides[1], x.strides[2], x.strides[3]};
  }
  // The same for a mask or the bias.
  template <class T>
  INLINE Matrix<T> pairs(const Operand& x, const Sequence& sequence) const {
    if (!x) return {nullptr, 0, 0};
    if (x.shape[0] == batches && x.shape[3] == keys) return part<T>(x, sequence).from(0, sequence.start);
    return {x.as<T>() + sequence.row * x.strides[0] + sequence.head * x.strides[1], x.strides[2], x.strides[3]};
  }

  static constexpr Operand kAbsent = {nullptr, DType::i64, -1, nullptr, nullptr};

  const Operand &q, &k, &v, &mask, &key_mask, &key_lengths, &bias, &segments;
  bool well_formed;
  i64 batches, heads, key_heads, queries, keys, depth, value_depth;
  i64 rows, longest;  // how many sequences there are, and the most queries in one
  double scale, softcap;
  i64 left, right;  // far beyond any length when there is no bound
  Rounding rounding;
  bool bottom_right, bfloat16;
};

// Calls body(block) for the part of each key block that lies in `keys`, until the run is stopped. The first block
// starts at `origin`.
template <class Body>
INLINE void each_block(Context& context, Range keys, i64 origin, const Body& body) {
  if (keys.size() <= 0) return;
  for (i64 start = keys.begin - (keys.begin - origin) % kKeyBlock; start < keys.end; start += kKeyBlock) {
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

// Scratch rows of whole vectors.
template <class T>
INLINE Matrix<T> take_rows(BumpAllocator& memory, i64 count, i64 columns) {
  const i64 stride = round_up(columns, kLanes<T>);
  return {memory.take<T>(count * stride), stride};
}

// While a query has seen no key, its scores are taken from 0, since -Inf less -Inf is NaN.
template <class V>
INLINE V base_of(V row_maximum) {
  return row_maximum == -kInfinity<Lane<V>> ? V{} : row_maximum;
}

// A few vectors of queries, one on each lane. Its matrices have a row of `width` lanes for each feature or key.
template <class T>
struct Strip {
  Range queries;
  i64 width;
  T* scaled;  // the queries, times the scale

  INLINE Matrix<T> matrix(T* rows) const { return {rows, width}; }
  // Calls body(offset) for each vector of a row.
  template <class Body>
  INLINE void each_vector(const Body& body) const {
    for (i64 lane = 0; lane < width; lane += kLanes<T>) body(lane);
  }
  // Puts the strip's rows of x on the lanes.
  INLINE void load(T* to, const Matrix<T>& x, i64 features, T factor = 1) const {
    transpose_onto_lanes(to, x.from(queries.begin), queries.size(), features, factor);
  }
  INLINE void store(Matrix<T> x, T* from, i64 features) const {
    copy_matrix(x.from(queries.begin), matrix(from).transposed(), queries.size(), features);
  }
};

// Where a strip's scores for a block of keys go.
template <class T>
struct ScoreBlock {
  T *scores, *spare;    // keys x lanes
  T* maxima = nullptr;  // if given, each query's is raised to its largest score
  T* slopes = nullptr;  // if given and there is a softcap, gets its derivative
};

template <class T>
class Head {
 public:
  Head(const Attention& attention, const Sequence& sequence, Context& context);

  INLINE Strip<T> strip(Range queries, T* memory) const {
    const Strip<T> strip = {queries, round_up(queries.size(), kLanes<T>), memory};
    strip.load(memory, q, attention_.depth, attention_.scale);
    if constexpr (std::is_same_v<T, float>) {
      if (attention_.bfloat16) pair_rows(strip.matrix(memory), strip.matrix(memory), attention_.depth, strip.width);
    }
    return strip;
  }

  // The keys that lengths, padding and the window leave to any of these queries. They begin an even number of keys
  // after the origin, so that bfloat16 pairs the same keys in any strip.
  INLINE Range keys_for(Range queries) const {
    const i64 first = position_ + queries.begin - attention_.left;
    return visible_.within({first - ((first - origin) & 1), position_ + queries.end + attention_.right});
  }

  // These keys' rows of k as `score` takes them: where they lie if possible, and otherwise in `room`.
  INLINE Matrix<T> key_rows(Range keys, const Matrix<T>& room) const {
    if constexpr (std::is_same_v<T, float>) {
      if (attention_.bfloat16) {
        return pair_rows(room.transposed(), k.from(keys.begin).transposed(), attention_.depth, keys.size()), room;
      }
    }
    return k.column_stride == 1 ? k.from(keys.begin) : pack(room, k.from(keys.begin), keys.size(), attention_.depth);
  }

  // Fills `block.scores` for keys of one block, with -Inf where hidden; false if all are.
  bool score(const Strip<T>& strip, Range keys, const Matrix<T>& key_rows, const ScoreBlock<T>& block,
             PrefetchQueue& prefetches) const;

  // The same, where multiply(maxima) writes the scaled products, and raises the maxima if it is given any.
  template <class Multiply>
  INLINE bool score_with(const Strip<T>& strip, Range keys, const ScoreBlock<T>& block,
                         const Multiply& multiply) const {
    const Coverage coverage = pair_mask_coverage(strip.queries, keys);
    if (coverage == Coverage::none) return false;
    const bool by_pair = pair_bias_.data || coverage == Coverage::some;
    if (by_pair) pair_addends(strip, keys, coverage, block);
    const Range inner = inside_window(strip.queries);
    const bool at_edge = keys.begin < inner.begin || keys.end > inner.end;
    const bool are_plain = !attention_.softcap && !by_pair && !by_key_ && !at_edge;
    multiply(are_plain ? block.maxima : nullptr);
    if (!are_plain) adjust(strip, keys, block, by_pair, at_edge);
    return true;
  }

  const Matrix<T> q, k, v;
  // The first key that key_mask shows. Blocks are counted from it, so padding on either side changes no query's sums.
  i64 origin = 0;

 private:
  void find_visible_keys(Context& context);
  // What is added to all scores of a key: the bias, or -Inf if a mask hides it.
  T key_addend(i64 key) const;
  enum class Coverage { none, some, all };
  Coverage pair_mask_coverage(Range queries, Range keys) const;
  // The keys that the window shows to all of these queries.
  INLINE Range inside_window(Range queries) const {
    return {position_ + queries.end - 1 - attention_.left, position_ + queries.begin + attention_.right + 1};
  }
  void hide_outside_window(const Strip<T>& strip, Range keys, T* scores) const;
  // Fills `block.spare` with the bias, and -Inf where the mask hides a pair.
  void pair_addends(const Strip<T>& strip, Range keys, Coverage coverage, const ScoreBlock<T>& block) const;
  // Turns products into scores.
  void adjust(const Strip<T>& strip, Range keys, const ScoreBlock<T>& block, bool by_pair, bool at_edge) const;

  const Attention& attention_;
  // A mask or bias that is the same for all queries is looked at once, and often turns out to be mere padding.
  Matrix<std::uint8_t> key_masks_[2] = {}, pair_mask_ = {};
  Matrix<T> key_bias_ = {}, pair_bias_ = {};
  Range visible_;
  i64 position_ = 0;  // of query 0
  bool by_key_ = false;
};

}  // namespace opserve::ISA
