// Attention with an online softmax: only one block of scores exists at a time.
#include "attention.h"

namespace opserve::ISA {
namespace {

// A piece takes up to this many queries through each block of keys and values while that is in cache.
constexpr i64 kPieceQueries = 256;
// Keys and values are fetched about this far ahead.
constexpr i64 kPrefetchedKeys = 2 * kKeyBlock;

enum Slot { kOut, kWeights, kStatistics, kFirstInput, kSegments = kFirstInput + 7 };

struct Piece {
  i64 index;
  Sequence sequence;
  Range queries;
};

// The first of these keys, to be fetched together. A short rest would leave no time to fetch what follows it.
INLINE Range first_run(Range keys) {
  return keys.size() < 2 * kPrefetchedKeys ? keys : Range{keys.begin, keys.begin + kPrefetchedKeys};
}

template <class T>
class Forward {
 public:
  using V = Vec<T>;

  // For pieces of up to `queries`.
  Forward(const Step& step, const Attention& attention, i64 queries, Context& context, BumpAllocator& memory)
      : step_(step), a_(attention), context_(context), strip_queries_(a_.has_window() ? kNarrowStrip : kPanel<T>) {
    const i64 keys = lesser(kKeyBlock, a_.keys), width = lesser(strip_queries_, round_up(queries, kLanes<T>));
    scores_ = memory.take<T>(keys * width), spare_ = memory.take<T>(keys * width);
    key_room_ = take_rows<T>(memory, keys, a_.bfloat16 ? ceil_div(a_.depth, 2) : a_.depth);
    value_room_ = take_rows<T>(memory, keys, a_.value_depth);
    for (i64 index = 0; index * strip_queries_ < queries; ++index) {
      states_[index].strip.scaled = memory.take<T>(a_.depth * width);
      states_[index].sums = take_rows<T>(memory, lesser(width, queries), a_.value_depth);
    }
  }

  // `next` is what this thread will most likely be given after this.
  void run(const Piece& piece, const Piece& next) {
    const Range queries = piece.queries;
    const Head<T> head(a_, piece.sequence, context_);
    out_ = a_.part<T>(step_[kOut], piece.sequence);
    end_ = states_;
    for (i64 first = queries.begin; first < queries.end; first += strip_queries_) {
      start(head, *end_++, queries.within({first, first + strip_queries_}));
    }
    const Range seen = head.keys_for(queries);
    Range run = {seen.begin, seen.begin};
    each_block(context_, seen, head.origin, [&](Range block) {
      if (block.begin >= run.end) prefetch_after(run = first_run({block.begin, seen.end}), seen, piece, next);
      const Matrix<T> k = head.key_rows(block, key_room_);
      const Matrix<T> v = value_rows(head.v.from(block.begin), block.size(), queries.size());
      for (State* state = states_; state < end_; ++state) {
        const Range keys = block.within(state->keys);
        const i64 skipped = keys.begin - block.begin;
        if (keys.size() > 0 &&
            head.score(state->strip, keys, k.from(skipped), {scores_, spare_, state->maximum}, prefetches_)) {
          absorb(*state, v.from(a_.bfloat16 ? skipped / 2 : skipped), keys.size(), keys.end == state->keys.end);
        }
      }
    });
    for (State* state = states_; state < end_; ++state) finish(head, piece.sequence, *state);
  }

 private:
  // Each query of a strip is scored against all keys that any of them sees, so under a window a narrow one wastes less.
  static constexpr i64 kNarrowStrip = 2 * kLanes<T>;

  // The online softmax of a strip. `total` sums its weights and `sums` its weighted values, both relative to `earlier`,
  // which is the row maximum before the scores at hand. In the end `total` is replaced by its reciprocal.
  struct State {
    alignas(kCacheLine) T maximum[kPanel<T>], earlier[kPanel<T>], total[kPanel<T>];
    V checksum;  // of the results, so not finite if one of them is not
    Strip<T> strip;
    Range keys;
    Matrix<T> sums;  // queries x features
    bool started, written;
  };

  INLINE void start(const Head<T>& head, State& state, Range queries) const {
    state.strip = head.strip(queries, state.strip.scaled), state.keys = head.keys_for(queries);
    state.started = state.written = false, state.checksum = V{};
    UNROLL for (int at = 0; at < kPanel<T>; at += kLanes<T>) store(state.maximum + at, splat(-kInfinity<T>));
  }

  // A block of values as its product with this many queries takes it.
  INLINE Matrix<T> value_rows(const Matrix<T>& v, i64 count, i64 queries) const {
    const bool usable = v.column_stride == 1 && a_.value_depth % kLanes<T> == 0;
    // Rows with gaps, such as one head's among several, fall on few of the cache's sets and evict each other. That
    // costs more than a copy if many tiles read them.
    const bool in_place = usable && (v.row_stride <= a_.value_depth || queries <= 32 || a_.bfloat16);
    return paired(value_room_, in_place ? v : pack(value_room_, v, count, a_.value_depth), count,
                  value_room_.row_stride);
  }

  // The rows of x as a product takes them along its depth: in bfloat16, as pairs in `room`.
  INLINE Matrix<T> paired(const Matrix<T>& room, const Matrix<T>& x, i64 rows, i64 columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (a_.bfloat16) return pair_rows(room, x, rows, columns), room;
    }
    return x;
  }

  // Has the products of one run of keys fetch the next run, or else what ends this piece and begins the next.
  void prefetch_after(Range run, Range seen, const Piece& piece, const Piece& next) {
    const bool last = run.end == seen.end;
    const Sequence owner = a_.of_keys(last ? next.sequence : piece.sequence);
    const i64 guess = greater<i64>(0, next.queries.begin - a_.left);  // of the next piece's first key
    const Range coming =
        first_run(last ? Range{guess, lesser(guess + seen.size(), owner.keys)} : Range{run.end, seen.end});
    prefetches_.clear();
    if (last) prefetches_.add(out_.from(piece.queries.begin), piece.queries.size(), a_.value_depth);
    if (last) prefetches_.add(a_.part<T>(a_.q, next.sequence).from(next.queries.begin), next.queries.size(), a_.depth);
    prefetches_.add(a_.part<T>(a_.k, owner).from(coming.begin), coming.size(), a_.depth);
    prefetches_.add(a_.part<T>(a_.v, owner).from(coming.begin), coming.size(), a_.value_depth);
    i64 scores = 0;
    for (const State* state = states_; state < end_; ++state) {
      scores += state->strip.queries.size() * greater<i64>(0, run.within(state->keys).size());
    }
    prefetches_.spread_over(scores * (a_.depth + a_.value_depth));
  }

  // Turns scores into weights relative to the row maximum, and gives the factor that brings earlier sums to it.
  template <bool Pairs, int Vectors = kPanelVectors>
  INLINE void weigh(State& state, i64 count, T* keep) const {
    if constexpr (Vectors > 1) {
      if (state.strip.width < Vectors * kLanes<T>) return weigh<Pairs, Vectors - 1>(state, count, keep);
    }
    constexpr int lanes = kLanes<T>, width = Vectors * lanes;
    V bases[Vectors], totals[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) bases[v] = base_of(load(state.maximum + v * lanes)), totals[v] = V{};
    auto weight = [&](const T* row, int v) INLINED {
      const V result = exp_weight(load(row + v * lanes) - bases[v]);
      return totals[v] += result, result;
    };
    for (T *from = scores_, *to = from, *end = from + count * width; from < end; from += width << Pairs, to += width) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        V weights = weight(from, v);
        if constexpr (Pairs) weights = pair_lanes(weights, from + width < end ? weight(from + width, v) : V{});
        store(to + v * lanes, weights);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const int at = v * lanes;
      if (state.started) {
        store(keep + at, exp_weight(load(state.earlier + at) - bases[v]));
        totals[v] = fma(load(state.total + at), load(keep + at), totals[v]);
      }
      store(state.total + at, totals[v]), store(state.earlier + at, load(state.maximum + at));
    }
  }

  // Takes in the scores of `count` keys, which have these values. With the last keys it writes the results.
  void absorb(State& state, const Matrix<T>& values, i64 count, bool is_last) {
    const Strip<T>& strip = state.strip;
    alignas(kCacheLine) T keep[kPanel<T>];
    a_.bfloat16 ? weigh<std::is_same_v<T, float>>(state, count, keep) : weigh<false>(state, count, keep);
    if (is_last) {
      strip.each_vector([&](i64 at) INLINED {
        const V total = load(state.total + at);
        store(state.total + at, total == 0 ? V{} : 1 / total);
      });
    }
    const bool takes_vectors = out_.column_stride == 1 && a_.value_depth % kLanes<T> == 0;
    const Matrix<T> out = out_.from(strip.queries.begin);
    multiply_block<Along::rows, T>({.rows = strip.queries.size(),
                                    .columns = a_.value_depth,
                                    .depth = count,
                                    .a = strip.matrix(scores_).transposed(),
                                    .b = {values.data, values.row_stride},
                                    .c = state.sums,
                                    .bfloat16 = a_.bfloat16,
                                    .keep = state.started ? keep : nullptr,
                                    .factors = is_last ? state.total : nullptr,
                                    .out = takes_vectors ? Matrix<T>{out.data, out.row_stride} : state.sums,
                                    .checksum = &state.checksum},
                                   prefetches_);
    if (is_last && !takes_vectors) copy_matrix(out, state.sums, strip.queries.size(), a_.value_depth);
    state.started = true, state.written = is_last;
  }

  INLINE void finish(const Head<T>& head, const Sequence& sequence, State& state) {
    if (!state.written) absorb(state, value_room_, 0, true);
    const Range queries = state.strip.queries;
    if (const Matrix<T> statistics = a_.part<T>(step_[kStatistics], sequence); statistics.data) {
      for (i64 lane = 0; lane < queries.size(); ++lane) {
        *statistics.at(queries.begin + lane, 0) = base_of(splat(state.maximum[lane]))[0];
        *statistics.at(queries.begin + lane, 1) = state.total[lane];
      }
    }
    if (step_[kWeights]) write_weights(head, state, a_.part<T>(step_[kWeights], sequence));
    if (sum_across(state.checksum)[0] * 0 == 0) return;
    for (i64 query = queries.begin; query < queries.end && !context_.stopped(); ++query) {
      if (!is_finite(query)) redo_without_hidden_values(head, state, query);
    }
  }

  bool is_finite(i64 query) const {
    T poison = 0;
    for (i64 feature = 0; feature < a_.value_depth; ++feature) poison += *out_.at(query, feature) * 0;
    return poison == 0;
  }

  // A hidden key's weight of 0 gives NaN with a value that is not finite. With zeros for those values, the query gets
  // the bits that it has beside finite ones.
  void redo_without_hidden_values(const Head<T>& head, State& state, i64 query) {
    start(head, state, {query, query + 1});
    each_block(context_, state.keys, head.origin, [&](Range keys) {
      if (!head.score(state.strip, keys, head.key_rows(keys, key_room_), {scores_, spare_, state.maximum}, prefetches_))
        return;
      const Matrix<T> v = pack(value_room_, head.v.from(keys.begin), keys.size(), a_.value_depth);
      for (i64 key = 0; key < keys.size(); ++key) {
        if (scores_[key * state.strip.width] == -kInfinity<T>) __builtin_memset(v.at(key), 0, v.row_stride * sizeof(T));
      }
      absorb(state, paired(v, v, keys.size(), v.row_stride), keys.size(), false);
    });
    absorb(state, value_room_, 0, true);
  }

  void write_weights(const Head<T>& head, const State& state, const Matrix<T>& weights) {
    const Strip<T>& strip = state.strip;
    each_block(context_, {0, a_.keys}, 0, [&](Range block) {
      const Range keys = block.within(state.keys);
      T* const first = scores_ + (keys.begin - block.begin) * strip.width;
      const bool any =
          keys.size() > 0 && head.score(strip, keys, head.key_rows(keys, key_room_), {first, spare_}, prefetches_);
      for (i64 key = block.begin; key < block.end; ++key) {
        T* row = scores_ + (key - block.begin) * strip.width;
        const bool seen = any && key >= keys.begin && key < keys.end;
        strip.each_vector([&](i64 at) INLINED {
          store(row + at,
                seen ? exp_weight(load(row + at) - base_of(load(state.maximum + at))) * load(state.total + at) : V{});
        });
      }
      strip.store(weights.from(0, block.begin), scores_, block.size());
    });
  }

  const Step& step_;
  const Attention& a_;
  Context& context_;
  const i64 strip_queries_;
  T *scores_, *spare_;
  State states_[kPieceQueries / kNarrowStrip], *end_;
  Matrix<T> key_room_, value_room_, out_;
  PrefetchQueue prefetches_;
};

// How the queries of all heads are cut into pieces, which changes no bit.
template <class T>
class Pieces {
 public:
  Pieces(const Attention& a, Context& context) : a_(a), context_(context) {
    const i64 heads = a.rows * a.heads, queries = lesser(a.longest, a.queries);
    // Fewer queries keep very wide heads in cache, and give every thread several pieces where heads are few.
    const i64 most = a.depth + a.value_depth > 256 ? kPieceQueries / 4 : kPieceQueries;
    const i64 wanted = greater(ceil_div(queries, most), ceil_div(4 * context.threads(), greater<i64>(heads, 1)));
    each = lesser(queries, round_up(ceil_div(queries, wanted), kPanel<T>));
    parts_ = ceil_div(queries, each), count = heads * parts_;
  }

  // The first piece from this index on.
  Piece from(i64 index) const {
    const i64 head = index / parts_;
    return first_of(index, head / a_.heads, head % a_.heads, index % parts_);
  }

  INLINE Piece after(const Piece& piece) const {
    const auto& [index, sequence, queries] = piece;
    if (queries.begin > 0) return {index + 1, sequence, {queries.begin - each, queries.begin}};
    if (index + 1 == count) return {count, {}, {}};
    const bool is_last = sequence.head + 1 == a_.heads;
    return first_of(index + 1, sequence.row + is_last, is_last ? 0 : sequence.head + 1, 0);
  }

  i64 count, each;  // `each` is the most queries in one

 private:
  // Later queries come first: under a causal mask they are the long pieces. A short segment skips the parts that only
  // longer ones have.
  INLINE Piece first_of(i64 index, i64 row, i64 head, i64 part) const {
    const Sequence sequence = a_.segments ? segment(row, head) : a_.whole(row, head);
    const i64 needed = sequence.queries <= each ? 1 : ceil_div(sequence.queries, each);
    const i64 skipped = greater<i64>(parts_ - needed - part, 0), first = (parts_ - 1 - part - skipped) * each;
    return {index + skipped, sequence, {first, lesser(sequence.queries, first + each)}};
  }

  INLINE Sequence segment(i64 row, i64 head) const {
    const i64* bounds = a_.segments.as<i64>() + 2 * row;
    const i64 start = read(bounds), length = greater<i64>(read(bounds + 1), 0);
    if (start < 0 || length > a_.longest || start > a_.keys - length)
      return context_.malformed(), Sequence{row, head, 0, 0, 0};
    return {row, head, start, length, length};
  }

  const Attention& a_;
  Context& context_;
  i64 parts_;
};

template <class T>
void attend(const Step& step, const Attention& a, Context& context) {
  const Pieces<T> pieces(a, context);
  BumpAllocator measured;
  Forward<T>(step, a, pieces.each, context, measured);
  const i64 keys = a.segments ? a.keys / greater<i64>(a.rows, 1) : a.keys;  // of an average sequence
  const i64 work = a.work(a.segments ? lesser(pieces.each, keys) : pieces.each, keys);
  parallel_pieces(context, pieces.count, work, measured.bytes, [&](Range some, char* scratch) {
    BumpAllocator memory(scratch);
    Forward<T> forward(step, a, pieces.each, context, memory);
    for (Piece piece = pieces.from(some.begin), next; piece.index < some.end; piece = next) {
      forward.run(piece, next = pieces.after(piece));
    }
  });
}

bool operands_fit(const Step& step, const Attention& a, const Context& context) {
  if (!a.well_formed || !step[kOut] || (a.segments && step[kWeights])) return false;
  auto by_query = [&](Slot slot, i64 size) { return step[slot].fits(a.q.dtype, a.batches, a.heads, a.queries, size); };
  return by_query(kOut, a.value_depth) && by_query(kWeights, a.keys) && by_query(kStatistics, 2) &&
         (!a.bfloat16 || context.has_bfloat16(a.q.dtype));
}

}  // namespace

// out [B, H, Tq, Dv], weights? [B, H, Tq, Tk], statistics? [B, H, Tq, 2] <- the operands of `Attention`, segments?;
// the parameters of `Attention`
void attention(const Step& step, Context& context) {
  const Attention a(step, kFirstInput, step[kSegments]);
  if (!operands_fit(step, a, context)) return context.malformed();
  if (a.queries > 0) with_float_type(a.q.dtype, context, [&]<class T>(T) { attend<T>(step, a, context); });
}

}  // namespace opserve::ISA
