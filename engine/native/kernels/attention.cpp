// Attention with an online softmax: only one block of scores exists at a time.
#include "attention_pieces.h"

namespace opserve::ISA {
namespace {

template <class T>
class Forward {
 public:
  using V = Vec<T>;

  // For pieces of up to `queries`.
  Forward(const Step& step, const Attention& attention, i64 queries, Context& context, BumpAllocator& memory)
      : step_(step), a_(attention), context_(context), strip_queries_(a_.has_window() ? kNarrowStrip<T> : kPanel<T>) {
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
      if (block.begin >= run.end) {
        run = first_run({block.begin, seen.end});
        prefetch_after(prefetches_, a_, run, seen, piece, next, out_.from(queries.begin),
                       scores_in(run, states_, end_));
      }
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
  State states_[kPieceQueries / kNarrowStrip<T>], *end_;
  Matrix<T> key_room_, value_room_, out_;
  PrefetchQueue prefetches_;
};

template <class T>
void attend(const Step& step, const Attention& a, Context& context) {
  const Pieces<T> pieces(a, context);
  BumpAllocator measured;
  Forward<T>(step, a, pieces.each, context, measured);
  parallel_pieces(context, pieces.count, pieces.work(), measured.bytes, [&](Range some, char* scratch) {
    BumpAllocator memory(scratch);
    Forward<T> forward(step, a, pieces.each, context, memory);
    for (Piece piece = pieces.from(some.begin), next; piece.index < some.end; piece = next) {
      forward.run(piece, next = pieces.after(piece));
    }
  });
}

bool operands_fit(const Step& step, const Attention& a, const Context& context) {
  if (!a.well_formed || !step[kOut] || (a.segments && step[kWeights])) return false;
  if (a.rounding >= Rounding::int16 && (a.q.dtype != DType::f32 || step[kWeights] || step[kStatistics])) return false;
  auto by_query = [&](Slot slot, i64 size) { return step[slot].fits(a.q.dtype, a.batches, a.heads, a.queries, size); };
  return by_query(kOut, a.value_depth) && by_query(kWeights, a.keys) && by_query(kStatistics, 2) &&
         (!a.bfloat16 || context.has_bfloat16(a.q.dtype));
}

// A row holds all heads of one query.
bool rows_fit(const RoundedRows& rounded, const Operand& out, const Attention& a) {
  const i64 shape[] = {a.batches, a.queries, a.heads, a.value_depth};
  const i64 strides[] = {out.strides[0], out.strides[2], out.strides[1], out.strides[3]};
  return a.rounding >= Rounding::int16 && Operand{out.data, out.dtype, 4, shape, strides}.is_dense() &&
         rounded.fit(a.batches * a.queries);
}

}  // namespace

// out [B, H, Tq, Dv], weights? [B, H, Tq, Tk], statistics? [B, H, Tq, 2] <- the operands of `Attention`, segments?;
// the parameters of `Attention`
// In integers it gives only `out`, or else that as rounded rows of H * Dv: see rounded_rows.h.
void attention(const Step& given, Context& context) {
  auto all_heads = [](const Step& step) {
    return step[kOut].rank == 4 ? step[kOut].shape[1] * step[kOut].shape[3] : 0;
  };
  with_rounded_rows(given, kFirstInput, all_heads, [&](const Step& step, const RoundedRows* rounded) {
    const Attention a(step, kFirstInput, step[kSegments]);
    if (!operands_fit(step, a, context) || (rounded && !rows_fit(*rounded, step[kOut], a))) return context.malformed();
    if (a.queries == 0) return;
    if (a.rounding >= Rounding::int16) return attend_in_integers(step[kOut], rounded, a, context);
    with_float_type(a.q.dtype, context, [&]<class T>(T) { attend<T>(step, a, context); });
  });
}

}  // namespace opserve::ISA
