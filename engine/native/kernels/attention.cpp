// Attention with an online softmax: only one block of scores exists at a time.
#include "attention.h"

namespace opserve::ISA {
namespace {

// A piece takes up to this many queries through each block of keys and values while that is in cache.
constexpr i64 kPieceQueries = 256;
// Keys and values are fetched about this far ahead.
constexpr i64 kPrefetchedKeys = 192;

enum Slot { kOut, kWeights, kStatistics, kFirstInput, kSegments = kFirstInput + 7 };

struct Piece {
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
      : step_(step), a_(attention), context_(context) {
    const i64 keys = lesser(kKeyBlock, a_.keys), width = lesser<i64>(kPanel<T>, round_up(queries, kLanes<T>));
    scores_ = memory.take<T>(keys * width), spare_ = memory.take<T>(keys * width);
    key_room_ = take_rows<T>(memory, keys, a_.bfloat16 ? ceil_div(a_.depth, 2) : a_.depth);
    value_room_ = take_rows<T>(memory, keys, a_.value_depth);
    for (i64 index = 0; index < ceil_div(queries, kPanel<T>); ++index) {
      states_[index].strip.scaled = memory.take<T>(a_.depth * width);
      states_[index].sums = take_rows<T>(memory, lesser(width, queries), a_.value_depth);
    }
  }

  // `next` is what this thread will most likely be given after this.
  void run(const Piece& piece, const Piece& next) {
    const auto& [sequence, queries] = piece;
    const Head<T> head(a_, sequence, context_);
    out_ = a_.part<T>(step_[kOut], sequence);
    weights_ = a_.part<T>(step_[kWeights], sequence), statistics_ = a_.part<T>(step_[kStatistics], sequence);
    State* end = states_;
    for (i64 first = queries.begin; first < queries.end; first += kPanel<T>) {
      start(head, *end++, queries.within({first, first + kPanel<T>}));
    }
    const Range seen = head.keys_for(queries);
    Range run = {seen.begin, seen.begin};
    each_block(context_, seen, head.origin, [&](Range block) {
      if (block.begin >= run.end) prefetch_after(run = first_run({block.begin, seen.end}), seen, piece, next);
      const Matrix<T> k = head.key_rows(block, key_room_),
                      v = value_rows(head.v.from(block.begin), block.size(), queries.size());
      for (State* state = states_; state < end; ++state) {
        const Range keys = block.within(head.keys_for(state->strip.queries));
        const i64 skipped = keys.begin - block.begin;
        if (keys.size() > 0 && head.score(state->strip, keys, k.from(skipped), scores_, spare_, prefetches_)) {
          absorb(*state, v.from(a_.bfloat16 ? skipped / 2 : skipped), keys.size());
        }
      }
    });
    for (State* state = states_; state < end; ++state) finish(head, *state);
  }

 private:
  // The online softmax of a strip. `total` sums its weights and `sums` its weighted values, both relative to `maximum`.
  struct State {
    alignas(kCacheLine) T maximum[kPanel<T>], total[kPanel<T>];
    Strip<T> strip;
    Matrix<T> sums;  // queries x features
    bool started;
  };

  void start(const Head<T>& head, State& state, Range queries) const {
    state.strip = head.strip(queries, state.strip.scaled), state.started = false;
    state.strip.each_vector(
        [&](i64 at) INLINED { store(state.maximum + at, splat(-kInfinity<T>)), store(state.total + at, V{}); });
  }

  // A block of values as its product with this many queries takes it.
  Matrix<T> value_rows(Matrix<T> v, i64 count, i64 queries) const {
    // Rows with gaps, such as one head's among several, fall on few of the cache's sets and evict each other.
    const bool stays_in_cache = v.row_stride <= a_.value_depth || queries <= 16;
    const bool usable = v.column_stride == 1 && a_.value_depth % kLanes<T> == 0;
    if (!usable || !(stays_in_cache || a_.bfloat16)) v = pack(value_room_, v, count, a_.value_depth);
    return paired(value_room_, v, count, value_room_.row_stride);
  }

  // The rows of x as a product takes them along its depth: in bfloat16, as pairs in `room`.
  INLINE Matrix<T> paired(Matrix<T> room, Matrix<T> x, i64 rows, i64 columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (a_.bfloat16) return pair_rows(room, x, rows, columns), room;
    }
    return x;
  }

  // Has the products of one run of keys fetch the next run, or else what ends this piece and begins the next.
  void prefetch_after(Range run, Range seen, const Piece& piece, const Piece& next) {
    const bool last = run.end == seen.end;
    const Sequence owner = a_.of_keys(last ? next.sequence : piece.sequence);
    const Range coming = first_run(last ? Range{0, lesser(seen.end, owner.keys)} : Range{run.end, seen.end});
    prefetches_.clear();
    prefetches_.add(a_.part<T>(a_.k, owner).from(coming.begin), coming.size(), a_.depth);
    prefetches_.add(a_.part<T>(a_.v, owner).from(coming.begin), coming.size(), a_.value_depth);
    if (last) {
      prefetches_.add(out_.from(piece.queries.begin), piece.queries.size(), a_.value_depth);
      prefetches_.add(a_.part<T>(a_.q, next.sequence).from(next.queries.begin), next.queries.size(), a_.depth);
    }
    prefetches_.spread_over(piece.queries.size() * run.size() * (a_.depth + a_.value_depth));
  }

  // Turns scores into weights relative to the new maximum, and gives the factor that brings earlier sums to it.
  template <int Vectors = kPanelVectors>
  void weigh(State& state, i64 count, T* keep) const {
    if constexpr (Vectors > 1) {
      if (state.strip.width < Vectors * kLanes<T>) return weigh<Vectors - 1>(state, count, keep);
    }
    constexpr int lanes = kLanes<T>, width = Vectors * lanes;
    T *const scores = scores_, *const end = scores + count * width;
    V maxima[2][Vectors], bases[Vectors], totals[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) maxima[0][v] = maxima[1][v] = load(state.maximum + v * lanes);
    // From both ends, for twice the independent chains.
    for (const T *low = scores, *high = end - width; low <= high; low += width, high -= width) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        maxima[0][v] = max(load(low + v * lanes), maxima[0][v]),
        maxima[1][v] = max(load(high + v * lanes), maxima[1][v]);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const V maximum = max(maxima[0][v], maxima[1][v]);
      bases[v] = base_of(maximum), totals[v] = V{};
      store(keep + v * lanes, exp_weight(load(state.maximum + v * lanes) - bases[v]));
      store(state.maximum + v * lanes, maximum);
    }
    for (T* row = scores; row < end; row += width) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const V weight = exp_weight(load(row + v * lanes) - bases[v]);
        totals[v] += weight;
        store(row + v * lanes, weight);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(state.total + v * lanes, fma(load(state.total + v * lanes), load(keep + v * lanes), totals[v]));
    }
  }

  // Takes in the scores of `count` keys, which have these values.
  void absorb(State& state, Matrix<T> values, i64 count) {
    const Strip<T>& strip = state.strip;
    alignas(kCacheLine) T keep[kPanel<T>];
    weigh(state, count, keep);
    const Matrix<T> weights = paired(strip.matrix(scores_), strip.matrix(scores_), count, strip.width);
    multiply_block<T>({strip.queries.size(), a_.value_depth, count, weights.transposed(), values, state.sums,
                       a_.bfloat16, state.started ? keep : nullptr},
                      prefetches_);
    state.started = true;
  }

  void finish(const Head<T>& head, State& state) {
    const bool finite = write_out(state);
    const Range queries = state.strip.queries;
    for (i64 lane = 0; statistics_.data && lane < queries.size(); ++lane) {
      const i64 query = queries.begin + lane;
      *statistics_.at(query, 0) = state.maximum[lane], *statistics_.at(query, 1) = state.total[lane];
    }
    if (step_[kWeights]) write_weights(head, state);
    for (i64 query = queries.begin; !finite && query < queries.end && !context_.stopped(); ++query) {
      if (!is_finite(query)) redo_without_hidden_values(head, state, query);
    }
  }

  // Divides the sums by the totals, and says whether all results are finite. Each maximum becomes the base of its
  // query's weights, and each total their factor.
  bool write_out(State& state) const {
    const i64 count = state.strip.queries.size(), features = a_.value_depth;
    if (!state.started) __builtin_memset(state.sums.data, 0, count * state.sums.row_stride * sizeof(T));
    state.strip.each_vector([&](i64 at) INLINED {
      const V total = load(state.total + at);
      store(state.total + at, total == 0 ? V{} : 1 / total),
          store(state.maximum + at, base_of(load(state.maximum + at)));
    });
    const Matrix<T> out = out_.from(state.strip.queries.begin), sums = state.sums,
                    results = out.column_stride == 1 ? out : sums;
    using Bits = decltype(V{} < V{});
    Bits poison = {};
    for (i64 query = 0; query < count; ++query) {
      const V factor = splat(state.total[query]);
      sweep<T>(features, [&, from = sums.at(query), to = results.at(query)](auto at) INLINED {
        const V result =
            fma(load(from + at.at), factor, V{});  // adding 0 turns -0 into 0, as a hidden key's term would
        at.put(to, result), poison |= Bits(result - result);
      });
    }
    if (out.column_stride != 1) copy_matrix(out, results, count, features);
    return sum_across(V(poison))[0] == 0;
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
    each_block(context_, head.keys_for(state.strip.queries), head.origin, [&](Range keys) {
      if (!head.score(state.strip, keys, head.key_rows(keys, key_room_), scores_, spare_, prefetches_)) return;
      const Matrix<T> v = pack(value_room_, head.v.from(keys.begin), keys.size(), a_.value_depth);
      for (i64 key = 0; key < keys.size(); ++key) {
        if (scores_[key * state.strip.width] == -kInfinity<T>) __builtin_memset(v.at(key), 0, v.row_stride * sizeof(T));
      }
      absorb(state, paired(v, v, keys.size(), v.row_stride), keys.size());
    });
    write_out(state);
  }

  void write_weights(const Head<T>& head, const State& state) {
    const Strip<T>& strip = state.strip;
    each_block(context_, {0, a_.keys}, 0, [&](Range block) {
      const Range keys = block.within(head.keys_for(strip.queries));
      T* const first = scores_ + (keys.begin - block.begin) * strip.width;
      const bool any =
          keys.size() > 0 && head.score(strip, keys, head.key_rows(keys, key_room_), first, spare_, prefetches_);
      for (i64 key = block.begin; key < block.end; ++key) {
        T* row = scores_ + (key - block.begin) * strip.width;
        const bool seen = any && key >= keys.begin && key < keys.end;
        strip.each_vector([&](i64 at) INLINED {
          store(row + at, seen ? exp_weight(load(row + at) - load(state.maximum + at)) * load(state.total + at) : V{});
        });
      }
      strip.store(weights_.from(0, block.begin), scores_, block.size());
    });
  }

  const Step& step_;
  const Attention& a_;
  Context& context_;
  T *scores_, *spare_;
  State states_[kPieceQueries / kPanel<T>];
  Matrix<T> key_room_, value_room_, out_, weights_, statistics_;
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

  // A short segment has fewer parts than the longest, and its other pieces are empty.
  Piece operator[](i64 index) const {
    const i64 head = index / parts_, row = head / a_.heads, part = index % parts_;
    const Sequence sequence = a_.segments ? segment(row, head % a_.heads) : a_.whole(row, head % a_.heads);
    // Later queries come first: under a causal mask they are the long pieces.
    const i64 first = (ceil_div(sequence.queries, each) - 1 - part) * each;
    return {sequence, first < 0 ? Range{} : Range{first, lesser(sequence.queries, first + each)}};
  }

  // The next piece that has queries, if there is one.
  Piece after(i64 index, const Piece& piece) const {
    const i64 next = piece.queries.begin > 0 ? index + 1 : round_up(index + 1, parts_);
    return next < count ? (*this)[next] : Piece{};
  }

  i64 count, each;  // `each` is the most queries in one

 private:
  Sequence segment(i64 row, i64 head) const {
    const i64* bounds = a_.segments.as<i64>() + 2 * row;
    const i64 start = read(bounds), length = greater<i64>(read(bounds + 1), 0);
    if (start < 0 || length > a_.longest || start > a_.keys - length) return context_.malformed(), Sequence{};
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
  const i64 work = a.work(pieces.each, a.segments ? a.longest : a.keys);
  parallel_pieces(context, pieces.count, work, measured.bytes, [&](Range some, char* scratch) {
    BumpAllocator memory(scratch);
    Forward<T> forward(step, a, pieces.each, context, memory);
    for (i64 index = some.begin; index < some.end; ++index) {
      if (const Piece piece = pieces[index]; piece.queries.size()) forward.run(piece, pieces.after(index, piece));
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
