// Attention with an online softmax: only one block of scores exists at a time.
#include "attention.h"

namespace opserve::ISA {
namespace {

// A task takes this many queries through each block of keys and values while that is in cache.
constexpr i64 kTaskQueries = 128;
// Up to this many queries leave most lanes idle, and are taken one by one if they see enough keys. Self-attention never
// qualifies, so a short sequence has the same bits alone as padded in a batch.
constexpr i64 kFewQueries = 4, kManyKeys = 16;

enum Parameter { kRounded = 5, kLongest };

struct Piece {
  i64 batch, head;
  Range queries;
};

template <class T>
class Forward {
 public:
  using V = Vec<T>;

  Forward(const Step& step, const Attention& attention, Context& context, BumpAllocator& memory)
      : step_(step), attention_(attention), context_(context) {
    scores_ = memory.take<T>(kKeyBlock * kPanel<T>), spare_ = memory.take<T>(kKeyBlock * kPanel<T>);
    if (step.integer(kRounded)) {
      rounding_ = memory.take<T>(
          greater(rounding_scratch(kKeyBlock, attention.depth), rounding_scratch(attention.value_depth, kKeyBlock)));
    }
    for (i64 index = 0; index < lesser(kStrips, ceil_div(attention.queries, kPanel<T>)); ++index) {
      const i64 width = lesser<i64>(kPanel<T>, round_up(attention.queries, kLanes<T>));
      states_[index].strip.scaled = memory.take<T>(attention.depth * width);
      states_[index].sums = memory.take<T>(attention.value_depth * width);
    }
  }

  // `next` is what this thread will most likely be given after this.
  void run(const Piece& piece, const Piece& next) {
    const auto [batch, head_index, queries] = piece;
    const Head<T> head(attention_, batch, head_index, context_);
    out_ = head_of<T>(step_[0], batch, head_index);
    weights_ = head_of<T>(step_[1], batch, head_index), statistics_ = head_of<T>(step_[2], batch, head_index);
    const bool adjacent = head.k.column_stride == 1 && head.v.column_stride == 1;
    if (attention_.queries <= kFewQueries && head.keys_for(queries).size() >= kManyKeys && adjacent && !step_[1]) {
      for (i64 query = queries.begin; query < queries.end; ++query) {
        const Softmax<T> softmax = head.attend_alone(query, out_, states_[0].strip.scaled, states_[0].sums, context_);
        if (statistics_.data) record(query, softmax);
      }
      return;
    }
    int strips = 0;
    for (i64 start = queries.begin; start < queries.end; start += kPanel<T>, ++strips) {
      State& state = states_[strips];
      state.strip = head.strip(queries.within({start, start + kPanel<T>}), state.strip.scaled);
      state.strip.rounding = rounding_;
      state.reset();
    }
    const Range seen = head.keys_for(queries);
    const i64 next_key_head = next.head / (attention_.heads / attention_.key_heads);
    prefetches_.items[2] = rows_of(out_.from(queries.begin), queries.size(), attention_.value_depth);
    prefetches_.items[3] = rows_of(head_of<T>(attention_.q, next.batch, next.head).from(next.queries.begin),
                                   next.queries.size(), attention_.depth);
    each_block(context_, seen, [&](Range keys) {
      const bool last = keys.end == seen.end;
      const Range coming = last ? Range{0, lesser(kKeyBlock, seen.end)} : seen.within({keys.end, keys.end + kKeyBlock});
      const Matrix<T> k = last ? head_of<T>(attention_.k, next.batch, next_key_head) : head.k;
      const Matrix<T> v = last ? head_of<T>(attention_.v, next.batch, next_key_head) : head.v;
      prefetches_.items[0] = rows_of(k.from(coming.begin), coming.size(), attention_.depth);
      prefetches_.items[1] = rows_of(v.from(coming.begin), coming.size(), attention_.value_depth);
      for (int index = 0; index < strips; ++index) absorb<false>(head, states_[index], keys);
    });
    for (int index = 0; index < strips; ++index) finish(head, states_[index]);
  }

 private:
  static constexpr i64 kStrips = kTaskQueries / kPanel<T>;

  struct State {
    alignas(kCacheLine) T peak[kPanel<T>], total[kPanel<T>];
    Strip<T> strip;
    T* sums;  // of weights times values, relative to the peak
    bool started;

    void reset() {
      started = false;
      strip.each_vector([&](i64 at) INLINED { store(peak + at, splat(-kInfinity<T>)), store(total + at, V{}); });
    }
  };

  // Turns scores into weights relative to the new peak, and gives the factor that brings earlier sums to it.
  template <int Vectors, bool Careful>
  void weigh(State& state, i64 count, T* keep) const {
    if constexpr (Vectors > 1) {
      if (state.strip.width < Vectors * kLanes<T>) return weigh<Vectors - 1, Careful>(state, count, keep);
    }
    constexpr int lanes = kLanes<T>, width = Vectors * lanes;
    T *const scores = scores_, *const end = scores + count * width;
    V peaks[2][Vectors], bases[Vectors], totals[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) peaks[0][v] = peaks[1][v] = load(state.peak + v * lanes);
    // From both ends, for twice the independent chains.
    for (const T *low = scores, *high = end - width; low <= high; low += width, high -= width) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        peaks[0][v] = max(load(low + v * lanes), peaks[0][v]), peaks[1][v] = max(load(high + v * lanes), peaks[1][v]);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const V peak = max(peaks[0][v], peaks[1][v]);
      bases[v] = base_of(peak), totals[v] = V{};
      store(keep + v * lanes, exp_weight(load(state.peak + v * lanes) - bases[v]));
      store(state.peak + v * lanes, peak);
    }
    for (T* row = scores; row < end; row += width) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const V score = load(row + v * lanes), weight = exp_weight(score - bases[v]);
        totals[v] += weight;
        store(row + v * lanes, Careful ? (score == -kInfinity<T> ? splat(T(-1)) : weight) : weight);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(state.total + v * lanes, fma(load(state.total + v * lanes), load(keep + v * lanes), totals[v]));
    }
  }

  // `Careful` leaves hidden values out rather than weighing them by 0, and otherwise gives the same bits.
  template <bool Careful>
  void absorb(const Head<T>& head, State& state, Range block) {
    const Strip<T>& strip = state.strip;
    const Range keys = block.within(head.keys_for(strip.queries));
    if (keys.size() <= 0 || !head.score(strip, keys, scores_, spare_, prefetches_.next())) return;
    alignas(kCacheLine) T keep[kPanel<T>];
    weigh<kPanelVectors, Careful>(state, keys.size(), keep);
    const Matrix<T> values = head.v.from(keys.begin).transposed();
    if constexpr (!Careful) {
      Product<T> product = {attention_.value_depth,  strip.width, keys.size(), values, strip.matrix(scores_),
                            strip.matrix(state.sums)};
      product.keep = state.started ? keep : nullptr, product.prefetch = prefetches_.next();
      strip.multiply(product);
    } else {
      for (i64 feature = 0; feature < attention_.value_depth; ++feature) {
        strip.each_vector([&](i64 at) {
          const V sum = sum_visible({scores_ + at, strip.width}, values.from(feature), keys.size());
          T* sums = state.sums + feature * strip.width + at;
          store(sums, state.started ? fma(load(sums), load(keep + at), sum) : sum);
        });
      }
    }
    state.started = true;
  }

  // One feature's weighted sum for a vector of queries. A hidden key's weight is negative.
  V sum_visible(Matrix<T> weights, Matrix<T> values, i64 count) const {
    auto weight = [&](i64 key) { return key < count ? max(V{}, load(weights.at(key))) : V{}; };
    auto value = [&](i64 key) {
      return key < count ? (load(weights.at(key)) < 0 ? V{} : splat(read(values.at(0, key)))) : V{};
    };
    V sum = {};
    if constexpr (std::is_same_v<T, float>) {
      for (i64 key = 0; rounding_ && key < count; key += 2) {
        sum = fma_pairs(pair_lanes(value(key), value(key + 1)), pair_lanes(weight(key), weight(key + 1)), sum);
      }
    }
    for (i64 key = 0; !rounding_ && key < count; ++key) sum = fma(value(key), weight(key), sum);
    return sum;
  }

  // Divides by the totals, which become their reciprocals. Whether all results are finite.
  bool normalize(State& state) const {
    const i64 width = state.strip.width, features = attention_.value_depth;
    if (!state.started) __builtin_memset(state.sums, 0, features * width * sizeof(T));
    V poison = {};
    state.strip.each_vector([&](i64 at) INLINED {
      const V total = load(state.total + at), factor = total == 0 ? V{} : 1 / total;
      store(state.total + at, factor);
      for (T *sum = state.sums + at, *end = sum + features * width; sum < end; sum += width) {
        const V result = load(sum) * factor;
        store(sum, result);
        poison = V(decltype(result < result)(poison) | decltype(result < result)(result - result));
      }
    });
    return sum_across(poison)[0] == 0;
  }

  void finish(const Head<T>& head, State& state) {
    const Strip<T>& strip = state.strip;
    if (!normalize(state) && head.can_hide()) {
      state.reset();
      each_block(context_, head.keys_for(strip.queries), [&](Range keys) { absorb<true>(head, state, keys); });
      normalize(state);
    }
    strip.store(out_, state.sums, attention_.value_depth);
    strip.each_vector([&](i64 at) INLINED { store(state.peak + at, base_of(load(state.peak + at))); });
    for (i64 lane = 0; statistics_.data && lane < strip.queries.size(); ++lane) {
      record(strip.queries.begin + lane, {state.peak[lane], state.total[lane]});
    }
    if (step_[1]) write_weights(head, state);
  }

  void record(i64 query, Softmax<T> softmax) const {
    *statistics_.at(query, 0) = softmax.base, *statistics_.at(query, 1) = softmax.factor;
  }

  void write_weights(const Head<T>& head, const State& state) const {
    const Strip<T>& strip = state.strip;
    each_block(context_, {0, attention_.keys}, [&](Range block) {
      const Range keys = block.within(head.keys_for(strip.queries));
      T* const first = scores_ + (keys.begin - block.begin) * strip.width;
      const bool any = keys.size() > 0 && head.score(strip, keys, first, spare_);
      for (i64 key = block.begin; key < block.end; ++key) {
        T* row = scores_ + (key - block.begin) * strip.width;
        const bool seen = any && key >= keys.begin && key < keys.end;
        strip.each_vector([&](i64 at) INLINED {
          store(row + at, seen ? exp_weight(load(row + at) - load(state.peak + at)) * load(state.total + at) : V{});
        });
      }
      strip.store(weights_.from(0, block.begin), scores_, block.size());
    });
  }

  const Step& step_;
  const Attention& attention_;
  Context& context_;
  T *scores_, *spare_, *rounding_ = nullptr;
  State states_[kStrips];
  Matrix<T> out_, weights_, statistics_;
  PrefetchQueue prefetches_;  // keys, values, the output, queries
};

constexpr int kFirstInput = 3, kSegments = kFirstInput + 7;

template <class T>
i64 scratch_bytes(const Step& step, const Attention& a, Context& context) {
  BumpAllocator measured;
  Forward<T>(step, a, context, measured);
  return measured.bytes;
}

// How many queries a task takes: fewer when that is needed to keep every thread busy.
template <class T>
i64 queries_a_task(i64 heads, i64 queries, const Context& context) {
  return heads * ceil_div(queries, kTaskQueries) < 4 * context.threads() ? kPanel<T> : kTaskQueries;
}

template <class T>
void attend(const Step& step, const Attention& a, Context& context) {
  const i64 heads = a.batches * a.heads, each = queries_a_task<T>(heads, a.queries, context);
  const i64 parts = ceil_div(a.queries, each), pieces = heads * parts;
  auto piece = [&](i64 index) -> Piece {
    // Later queries come first: under a causal mask they are the long tasks.
    const i64 head = index / parts, first = (parts - 1 - index % parts) * each;
    return {head / a.heads, head % a.heads, {first, lesser(a.queries, first + each)}};
  };
  const i64 work = a.work(lesser(a.queries, each));
  parallel_pieces(context, pieces, work, scratch_bytes<T>(step, a, context), [&](Range some, char* scratch) {
    BumpAllocator memory(scratch);
    Forward<T> forward(step, a, context, memory);
    for (i64 index = some.begin; index < some.end; ++index) {
      forward.run(piece(index), piece(lesser(index + 1, pieces - 1)));
    }
  });
}

// Self-attention within each stretch of one packed sequence.
template <class T>
void attend_segments(const Step& step, const Attention& whole, Context& context) {
  const Operand& segments = step[kSegments];
  const i64 longest = step.integer(kLongest);
  if (segments.rank != 2 || !segments.fits_densely(DType::i64, segments.shape[0], 2) || whole.batches != 1 ||
      whole.queries != whole.keys || longest < 1 || step[1] || step[2]) {
    return context.malformed();
  }
  const i64 heads = segments.shape[0] * whole.heads, each = queries_a_task<T>(heads, longest, context);
  const i64 parts = ceil_div(longest, each);
  auto run = [&](i64 task, char* scratch) {
    const i64* segment = segments.as<i64>() + task / parts / whole.heads * 2;
    const i64 start = read(segment), length = read(segment + 1), first = task % parts * each;
    if (start < 0 || length > longest || start > whole.keys - greater<i64>(length, 0)) return context.malformed();
    if (first >= length) return;
    Step cut = step;
    i64 shapes[kSegments][4];
    for (int index = 0; index < kSegments; ++index) {
      Operand& x = cut.operands[index];
      if (x.rank != 4) continue;
      const bool pairwise = index >= kFirstInput + 3;  // a mask or the bias
      for (int axis = 0; axis < 4; ++axis) {
        const bool is_time = axis == 2 || (axis == 3 && pairwise);
        shapes[index][axis] = is_time ? length : x.shape[axis];
        if (is_time) x.data += start * x.strides[axis] * size_of(x.dtype);
      }
      x.shape = shapes[index];
    }
    const Attention a(cut, kFirstInput);
    const Piece piece = {0, task / parts % a.heads, {first, lesser(length, first + each)}};
    BumpAllocator memory(scratch);
    Forward<T>(cut, a, context, memory).run(piece, piece);
  };
  parallel_pieces(context, heads * parts, whole.work(each), scratch_bytes<T>(step, whole, context),
                  [&](Range some, char* scratch) {
                    for (i64 index = some.begin; index < some.end; ++index) run(index, scratch);
                  });
}

}  // namespace

// out [B, H, Tq, Dv], weights? [B, H, Tq, Tk], statistics? [B, H, Tq, 2] <- the operands of `Attention`, segments?
// [rows, 2] as start and length; the parameters of `Attention`, rounded, the longest that a segment may be
void attention(const Step& step, Context& context) {
  const Attention a(step, kFirstInput);
  const DType dtype = a.q.dtype;
  if (!a.well_formed || !step[0] || !step[0].fits(dtype, a.batches, a.heads, a.queries, a.value_depth) ||
      !step[1].fits(dtype, a.batches, a.heads, a.queries, a.keys) ||
      !step[2].fits(dtype, a.batches, a.heads, a.queries, 2) ||
      (step.integer(kRounded) && !context.has_bfloat16(dtype))) {
    return context.malformed();
  }
  with_float_type(dtype, context,
                  [&]<class T>(T) { (step[kSegments] ? attend_segments<T> : attend<T>)(step, a, context); });
}

}  // namespace opserve::ISA
