// Attention's gradient. Weights are recomputed block by block from each query's statistics, so memory stays linear.
#include "attention.h"

namespace opserve::ISA {
namespace {

enum Slot { kDq, kDk, kDv, kDbias, kInputs, kOut = kInputs + 7, kStatistics, kGrad, kGradWeights, kThroughWeights };

// One task: one part of the queries of the heads that share a key head.
template <class T>
class Backward {
 public:
  using V = Vec<T>;

  Backward(const Step& step, const Attention& attention, Carver& memory) : step_(step), a_(attention) {
    const i64 width = lesser<i64>(kPanel<T>, round_up(a_.queries, kLanes<T>));
    T** const tiles[] = {&weights_, &d_scores_, &slopes_, &spare_};
    for (T** tile : tiles) *tile = memory.take<T>(kKeyBlock * width);
    scaled_ = memory.take<T>(a_.depth * width), d_queries_ = memory.take<T>(a_.depth * width);
    grad_ = memory.take<T>(a_.value_depth * width);
    query_rows_ = rows(memory, width, a_.depth), grad_rows_ = rows(memory, width, a_.value_depth);
    finite_keys_ = rows(memory, lesser(kKeyBlock, a_.keys), a_.depth);
  }

  void run(i64 part, i64 batch, i64 key_head, Context& context) {
    const i64 parts = step_[kDk].shape[0], sharing = a_.heads / a_.key_heads;
    d_k_ = term(kDk, part, batch, key_head), d_v_ = term(kDv, part, batch, key_head);
    __builtin_memset(d_k_.data, 0, a_.keys * a_.depth * sizeof(T));
    __builtin_memset(d_v_.data, 0, a_.keys * a_.value_depth * sizeof(T));
    for (i64 index = key_head * sharing; index < (key_head + 1) * sharing; ++index) {
      const Head<T> head(a_, batch, index);
      if (step_[kDbias]) d_bias_ = term(kDbias, step_[kDbias].shape[0] == 1 ? 0 : part, batch, index);
      keys_are_finite_ = !head.can_hide() || all_finite(head.k, head.keys_for({0, a_.queries}));
      // Parts take turns at the strips, which evens out a causal mask.
      for (i64 first = part * kPanel<T>; first < a_.queries && !context.stopped(); first += parts * kPanel<T>) {
        const Strip<T> strip = head.strip({first, lesser(a_.queries, first + kPanel<T>)}, scaled_);
        start(head, strip, batch, index);
        each_block(head.keys_for(strip.queries), [&](Range keys) { absorb(head, strip, keys); });
        strip.store(head_of<T>(step_[kDq], batch, index), d_queries_, a_.depth, a_.scale);
      }
    }
  }

 private:
  static Matrix<T> rows(Carver& memory, i64 count, i64 features) {
    const i64 stride = round_up(features, kLanes<T>);
    return {memory.take<T>(count * stride), stride};
  }

  Matrix<T> term(Slot slot, i64 part, i64 batch, i64 head) const {
    const Operand& x = step_[slot];
    return {x.as<T>() + ((part * x.shape[1] + batch) * x.shape[2] + head) * x.shape[3] * x.shape[4], x.shape[4]};
  }

  bool all_finite(Matrix<T> k, Range keys) const {
    V poison = {};
    each_block(keys, [&](Range block) {
      copy_matrix(finite_keys_, k.from(block.begin), block.size(), a_.depth, T(0));
      for (i64 key = 0; key < block.size(); ++key) {
        sweep<T>(a_.depth, [&](auto at) INLINED { poison += at.get(finite_keys_.at(key)); });
      }
    });
    return sum_across(poison)[0] == 0;
  }

  void start(const Head<T>& head, const Strip<T>& strip, i64 batch, i64 index) {
    auto input = [&](Slot slot) { return head_of<T>(step_[slot], batch, index); };
    const i64 first = strip.queries.begin, count = strip.queries.size();
    grad_weights_ = input(kGradWeights);
    strip.load(statistics_, input(kStatistics), 2);
    // A query's `delta` is the sum of its weights times their gradients, which is also out . grad.
    strip.load(grad_, input(kOut), a_.value_depth);
    copy_matrix(grad_rows_, input(kGrad).from(first), count, a_.value_depth);
    strip.each_vector([&](i64 at) INLINED { store(delta_ + at, V{}); });
    if (step_[kThroughWeights]) strip.load(delta_, input(kThroughWeights), 1);
    for (i64 feature = 0; feature < a_.value_depth; feature += kKeyBlock) {
      const i64 features = lesser(kKeyBlock, a_.value_depth - feature);
      strip.load(spare_, input(kGrad).from(0, feature), features);
      strip.each_vector([&](i64 at) INLINED {
        V delta = load(delta_ + at);
        for (i64 row = 0; row < features; ++row) {
          T* held = grad_ + (feature + row) * strip.width + at;
          const V grad = load(spare_ + row * strip.width + at);
          delta = fma(load(held), grad, delta);
          store(held, grad);
        }
        store(delta_ + at, delta);
      });
    }
    copy_matrix(query_rows_, head.q.from(first), count, a_.depth, T(a_.scale));
    for (i64 query = 0; query < count; ++query) {
      if (statistics_[strip.width + query] != 0) continue;
      // It sees no key, so not even a NaN of its own may reach one.
      __builtin_memset(query_rows_.at(query), 0, a_.depth * sizeof(T));
      __builtin_memset(grad_rows_.at(query), 0, a_.value_depth * sizeof(T));
    }
    __builtin_memset(d_queries_, 0, a_.depth * strip.width * sizeof(T));
  }

  void absorb(const Head<T>& head, const Strip<T>& strip, Range keys) const {
    if (!head.score(strip, keys, weights_, spare_, {}, slopes_)) return;
    const i64 count = keys.size(), width = strip.width, queries = strip.queries.size();
    const PanelKernel<T> on_lanes = panel_kernel<T>(width);
    if (grad_weights_.data) strip.load(d_scores_, grad_weights_.from(0, keys.begin), count);
    on_lanes({count, width, a_.value_depth, head.v.from(keys.begin), strip.matrix(grad_), strip.matrix(d_scores_),
              bool(grad_weights_.data)});
    strip.each_vector([&, weights = weights_, d_scores = d_scores_](i64 lane) INLINED {
      const V base = load(statistics_ + lane), factor = load(statistics_ + width + lane), delta = load(delta_ + lane);
      for (i64 at = lane; at < count * width; at += width) {
        const V score = load(weights + at), weight = exp_weight(score - base) * factor;
        store(weights + at, weight);
        store(d_scores + at, score == -kInfinity<T> ? V{} : weight * (load(d_scores + at) - delta));
      }
    });
    if (step_[kDbias]) add_to_bias(strip, keys);
    for (i64 at = 0; a_.softcap && at < count * width; at += kLanes<T>) {
      const V d_score = load(d_scores_ + at);
      store(d_scores_ + at, d_score == 0 ? V{} : d_score * load(slopes_ + at));
    }
    multiply<T>({count, a_.value_depth, queries, strip.matrix(weights_), grad_rows_, d_v_.from(keys.begin), true});
    multiply<T>({count, a_.depth, queries, strip.matrix(d_scores_), query_rows_, d_k_.from(keys.begin), true});
    const Matrix<T> k = keys_are_finite_ ? head.k.from(keys.begin) : without_non_finite(head.k.from(keys.begin), count);
    on_lanes({a_.depth, width, count, k.transposed(), strip.matrix(d_scores_), strip.matrix(d_queries_), true});
  }

  void add_to_bias(const Strip<T>& strip, Range keys) const {
    if (step_[kDbias].shape[3] == a_.queries) return strip.store(d_bias_.from(0, keys.begin), d_scores_, keys.size());
    for (i64 key = 0; key < keys.size(); ++key) {
      V sum = {};
      sweep<T>(strip.queries.size(), [&](auto at) INLINED { sum += at.get(d_scores_ + key * strip.width); });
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
  alignas(kCacheLine) T statistics_[2 * kPanel<T>], delta_[kPanel<T>];
  T *weights_, *d_scores_, *slopes_, *spare_;  // keys x lanes
  T *scaled_, *d_queries_, *grad_;             // features x lanes
  Matrix<T> query_rows_, grad_rows_, finite_keys_, d_k_, d_v_, d_bias_, grad_weights_;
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
    Carver measured;
    Backward<T>(step, a, measured);
    const i64 parts = step[kDk].shape[0];
    context.parallel(a.batches * a.key_heads * parts, measured.bytes, [&](i64 task, char* scratch) {
      [[maybe_unused]] const FlushTinyResults flush;
      Carver memory(scratch);
      Backward<T>(step, a, memory).run(task % parts, task / parts / a.key_heads, task / parts % a.key_heads, context);
    });
  });
}

}  // namespace opserve::ISA
