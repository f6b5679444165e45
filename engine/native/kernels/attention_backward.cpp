// Attention's gradient. Weights are recomputed block by block from each query's statistics, so memory stays linear.
#include "attention.h"

namespace opserve::ISA {
namespace {

enum Slot { kDq, kDk, kDv, kDbias, kInputs, kOut = kInputs + 7, kStatistics, kGrad, kGradWeights, kThroughWeights };

// Queries go through each block of keys this many at a time. It is the depth of the products that add to d_k and d_v,
// so it decides how often those are read and written.
constexpr i64 kGroupQueries = 128;

// One task: one part of the queries of the heads that share a key head.
template <class T>
class Backward {
 public:
  using V = Vec<T>;

  Backward(const Step& step, const Attention& attention, Context& context, BumpAllocator& memory)
      : step_(step), a_(attention), context_(context) {
    const i64 group = lesser(kGroupQueries, round_up(a_.queries, kLanes<T>)), width = lesser<i64>(kPanel<T>, group);
    T** const tiles[] = {&scores_, &d_weights_, &slopes_, &spare_};
    for (T** tile : tiles) *tile = memory.take<T>(kKeyBlock * width);
    for (i64 index = 0; index < ceil_div(group, kPanel<T>); ++index) {
      State& state = states_[index];
      state.strip.scaled = memory.take<T>(a_.depth * width), state.d_queries = memory.take<T>(a_.depth * width);
      state.grad = memory.take<T>(a_.value_depth * width);
    }
    weights_ = rows(memory, kKeyBlock, group), d_scores_ = rows(memory, kKeyBlock, group);
    query_rows_ = rows(memory, group, a_.depth), grad_rows_ = rows(memory, group, a_.value_depth);
    finite_keys_ = rows(memory, lesser(kKeyBlock, a_.keys), a_.depth);
  }

  void run(i64 part, i64 batch, i64 key_head) {
    const i64 parts = step_[kDk].shape[0], sharing = a_.heads / a_.key_heads;
    d_k_ = term(kDk, part, batch, key_head), d_v_ = term(kDv, part, batch, key_head);
    each_block(context_, {0, a_.keys}, [&](Range keys) {
      __builtin_memset(d_k_.at(keys.begin), 0, keys.size() * a_.depth * sizeof(T));
      __builtin_memset(d_v_.at(keys.begin), 0, keys.size() * a_.value_depth * sizeof(T));
    });
    for (i64 index = key_head * sharing; index < (key_head + 1) * sharing && !context_.stopped(); ++index) {
      const Head<T> head(a_, batch, index, context_);
      if (step_[kDbias]) d_bias_ = term(kDbias, step_[kDbias].shape[0] == 1 ? 0 : part, batch, index);
      keys_are_finite_ = !head.can_hide() || all_finite(head.k, head.keys_for({0, a_.queries}));
      // Parts take turns at the groups, which evens out a causal mask.
      for (i64 first = part * kGroupQueries; first < a_.queries && !context_.stopped();
           first += parts * kGroupQueries) {
        run_group(head, {first, lesser(a_.queries, first + kGroupQueries)}, batch, index);
      }
    }
  }

 private:
  struct State {
    // A query's `delta` is the sum of its weights times their gradients, which is also out . grad.
    alignas(kCacheLine) T statistics[2 * kPanel<T>], delta[kPanel<T>];
    Strip<T> strip;
    T *grad, *d_queries;  // features x lanes
    i64 place;            // of its first query in the group
  };

  // Rows an odd number of cache lines apart, so that a column of them spreads over all of L1.
  static Matrix<T> rows(BumpAllocator& memory, i64 count, i64 columns) {
    constexpr i64 line = kCacheLine / sizeof(T);
    const i64 stride = (ceil_div(columns, line) | 1) * line;
    return {memory.take<T>(count * stride), stride};
  }

  void run_group(const Head<T>& head, Range queries, i64 batch, i64 index) {
    State* const end = states_ + ceil_div(queries.size(), kPanel<T>);
    for (State* state = states_; state < end; ++state) {
      state->place = (state - states_) * kPanel<T>;
      const i64 first = queries.begin + state->place;
      state->strip = head.strip(queries.within({first, first + kPanel<T>}), state->strip.scaled);
      start(head, *state, batch, index);
    }
    each_block(context_, head.keys_for(queries), [&](Range keys) {
      const i64 count = keys.size();
      const Matrix<T> k =
          keys_are_finite_ ? head.k.from(keys.begin) : without_non_finite(head.k.from(keys.begin), count);
      prefetches_.items[0] = memory_of(d_v_.from(keys.begin), count, a_.value_depth);
      prefetches_.items[1] = memory_of(d_k_.from(keys.begin), count, a_.depth);
      prefetches_.items[2] = memory_of(head.k.from(keys.end), kKeyBlock, a_.depth);
      prefetches_.items[3] = memory_of(head.v.from(keys.end), kKeyBlock, a_.value_depth);
      for (State* state = states_; state < end; ++state) absorb(head, *state, keys, k);
      multiply<T>({count, a_.value_depth, queries.size(), weights_, grad_rows_, d_v_.from(keys.begin), true});
      multiply<T>({count, a_.depth, queries.size(), d_scores_, query_rows_, d_k_.from(keys.begin), true});
    });
    for (State* state = states_; state < end; ++state) {
      state->strip.store(head_of<T>(step_[kDq], batch, index), state->d_queries, a_.depth, a_.scale);
    }
  }

  Matrix<T> term(Slot slot, i64 part, i64 batch, i64 head) const {
    const Operand& x = step_[slot];
    return {x.as<T>() + ((part * x.shape[1] + batch) * x.shape[2] + head) * x.shape[3] * x.shape[4], x.shape[4]};
  }

  bool all_finite(Matrix<T> k, Range keys) const {
    V poison = {};
    each_block(context_, keys, [&](Range block) {
      copy_matrix(finite_keys_, k.from(block.begin), block.size(), a_.depth, T(0));
      for (i64 key = 0; key < block.size(); ++key) {
        sweep<T>(a_.depth, [&](auto at) INLINED { poison += at.get(finite_keys_.at(key)); });
      }
    });
    return sum_across(poison)[0] == 0;
  }

  void start(const Head<T>& head, State& state, i64 batch, i64 index) {
    auto input = [&](Slot slot) { return head_of<T>(step_[slot], batch, index); };
    const Strip<T>& strip = state.strip;
    const i64 first = strip.queries.begin, count = strip.queries.size();
    grad_weights_ = input(kGradWeights);
    strip.load(state.statistics, input(kStatistics), 2);
    strip.load(state.grad, input(kGrad), a_.value_depth);
    strip.each_vector([&](i64 at) INLINED { store(state.delta + at, V{}); });
    if (step_[kThroughWeights]) strip.load(state.delta, input(kThroughWeights), 1);
    for (i64 feature = 0; feature < a_.value_depth; feature += kKeyBlock) {
      const i64 features = lesser(kKeyBlock, a_.value_depth - feature);
      strip.load(spare_, input(kOut).from(0, feature), features);
      strip.each_vector([&](i64 lane) INLINED {
        V delta = load(state.delta + lane);
        for (i64 at = lane; at < features * strip.width; at += strip.width) {
          delta = fma(load(spare_ + at), load(state.grad + feature * strip.width + at), delta);
        }
        store(state.delta + lane, delta);
      });
    }
    copy_matrix(grad_rows_.from(state.place), input(kGrad).from(first), count, a_.value_depth);
    copy_matrix(query_rows_.from(state.place), head.q.from(first), count, a_.depth, T(a_.scale));
    for (i64 query = 0; query < count; ++query) {
      if (state.statistics[strip.width + query] != 0) continue;
      // It sees no key, so not even a NaN of its own may reach one.
      __builtin_memset(query_rows_.at(state.place + query), 0, a_.depth * sizeof(T));
      __builtin_memset(grad_rows_.at(state.place + query), 0, a_.value_depth * sizeof(T));
    }
    __builtin_memset(state.d_queries, 0, a_.depth * strip.width * sizeof(T));
  }

  // Fills the strip's columns of the block's weights and score gradients, and adds to its d_q. `k` is the block's keys.
  void absorb(const Head<T>& head, const State& state, Range block, Matrix<T> k) {
    const Strip<T>& strip = state.strip;
    const Range keys = block.within(head.keys_for(strip.queries));
    const bool sees = keys.size() > 0 && head.score(strip, keys, scores_, spare_, prefetches_.next(), slopes_);
    for (i64 key = block.begin; key < block.end && !(sees && keys.size() == block.size()); ++key) {
      const i64 at = (key - block.begin) * weights_.row_stride + state.place;
      strip.each_vector([&](i64 lane)
                            INLINED { store(weights_.data + at + lane, V{}), store(d_scores_.data + at + lane, V{}); });
    }
    if (!sees) return;
    const i64 count = keys.size(), width = strip.width, skipped = keys.begin - block.begin;
    auto on_lanes = [&](Product<T> product) { product.prefetch = prefetches_.next(), panel_kernel<T>(width)(product); };
    if (grad_weights_.data) strip.load(d_weights_, grad_weights_.from(0, keys.begin), count);
    on_lanes({count, width, a_.value_depth, head.v.from(keys.begin), strip.matrix(state.grad), strip.matrix(d_weights_),
              bool(grad_weights_.data)});
    const Matrix<T> weights = weights_.from(skipped, state.place), d_scores = d_scores_.from(skipped, state.place);
    strip.each_vector([&, scores = scores_, d_weights = d_weights_](i64 lane) INLINED {
      const V base = load(state.statistics + lane), factor = load(state.statistics + width + lane);
      const V delta = load(state.delta + lane);
      for (i64 at = lane, to = lane, end = count * width, stride = weights.row_stride; at < end;
           at += width, to += stride) {
        const V score = load(scores + at), weight = exp_weight(score - base) * factor;
        store(weights.data + to, weight);
        store(d_scores.data + to, score == -kInfinity<T> ? V{} : weight * (load(d_weights + at) - delta));
      }
    });
    if (step_[kDbias]) add_to_bias(strip.queries, keys, d_scores);
    for (i64 key = 0; a_.softcap && key < count; ++key) {
      strip.each_vector([&](i64 lane) INLINED {
        const V d_score = load(d_scores.at(key, lane));
        store(d_scores.at(key, lane), d_score == 0 ? V{} : d_score * load(slopes_ + key * width + lane));
      });
    }
    on_lanes({a_.depth, width, count, k.from(skipped).transposed(), d_scores, strip.matrix(state.d_queries), true});
  }

  void add_to_bias(Range queries, Range keys, Matrix<T> d_scores) const {
    if (step_[kDbias].shape[3] == a_.queries) {
      return copy_matrix(d_bias_.from(queries.begin, keys.begin), d_scores.transposed(), queries.size(), keys.size());
    }
    for (i64 key = 0; key < keys.size(); ++key) {
      V sum = {};
      sweep<T>(queries.size(), [&](auto at) INLINED { sum += at.get(d_scores.at(key)); });
      *d_bias_.at(0, keys.begin + key) += sum_across(sum)[0];
    }
  }

  // A query that sees such a key already has NaN scores. One that does not must not get 0 times NaN.
  Matrix<T> without_non_finite(Matrix<T> k, i64 count) const {
    for (i64 key = 0; key < count; ++key) {
      for (i64 feature = 0; feature < a_.depth; ++feature) {
        const T x = read(k.at(key, feature));
        *finite_keys_.at(key, feature) = x - x == 0 ? x : 0;
      }
    }
    return finite_keys_;
  }

  const Step& step_;
  const Attention& a_;
  Context& context_;
  State states_[kGroupQueries / kPanel<T>];
  T *scores_, *d_weights_, *slopes_, *spare_;  // keys x one strip's lanes
  Matrix<T> weights_, d_scores_;               // keys x the group's queries
  Matrix<T> query_rows_, grad_rows_, finite_keys_, d_k_, d_v_, d_bias_, grad_weights_;
  PrefetchQueue prefetches_;
  bool keys_are_finite_;
};

bool operands_fit(const Step& step, const Attention& a) {
  const DType dtype = a.q.dtype;
  if (!a.well_formed || step[kDk].rank != 5 || !step[kDq] || !step[kDv] || !step[kOut] || !step[kStatistics] ||
      !step[kGrad])
    return false;
  const i64 parts = step[kDk].shape[0];
  auto by_query = [&](Slot slot, i64 size) { return step[slot].fits(dtype, a.batches, a.heads, a.queries, size); };
  return by_query(kDq, a.depth) && by_query(kOut, a.value_depth) && by_query(kStatistics, 2) &&
         by_query(kGrad, a.value_depth) && by_query(kGradWeights, a.keys) && by_query(kThroughWeights, 1) &&
         step[kDk].fits_densely(dtype, parts, a.batches, a.key_heads, a.keys, a.depth) &&
         step[kDv].fits_densely(dtype, parts, a.batches, a.key_heads, a.keys, a.value_depth) &&
         (step[kDbias].fits_densely(dtype, parts, a.batches, a.heads, 1, a.keys) ||
          step[kDbias].fits_densely(dtype, 1, a.batches, a.heads, a.queries, a.keys));
}

}  // namespace

// d_q, d_k [parts, ...], d_v [parts, ...], d_bias? <- the operands of `Attention`, out, statistics, grad,
// grad_weights?, each query's sum of weights * grad_weights?; the parameters of `Attention` The parts are to be summed.
// d_bias comes zeroed, as [1, B, H, Tq, Tk] or, summed over queries, [parts, B, H, 1, Tk].
void attention_backward(const Step& step, Context& context) {
  const Attention a(step, kInputs);
  if (!operands_fit(step, a)) return context.malformed();
  with_float_type(a.q.dtype, context, [&]<class T>(T) {
    BumpAllocator measured;
    Backward<T>(step, a, context, measured);
    const i64 parts = step[kDk].shape[0];
    const i64 pieces = a.batches * a.key_heads * parts;
    parallel_pieces(context, pieces, 3 * a.work(a.queries), measured.bytes, [&](Range some, char* scratch) {
      BumpAllocator memory(scratch);
      Backward<T> backward(step, a, context, memory);
      for (i64 index = some.begin; index < some.end; ++index) {
        backward.run(index % parts, index / parts / a.key_heads, index / parts % a.key_heads);
      }
    });
  });
}

}  // namespace opserve::ISA
