// Attention's gradient. Weights are recomputed block by block from each query's statistics, so memory stays linear.
#include "attention.h"

namespace opserve::ISA {
namespace {

enum Slot { kDq, kDk, kDv, kDbias, kInputs, kOut = kInputs + 7, kStatistics, kGrad, kGradWeights, kThroughWeights };

// The queries of a strip. This is the depth of the products that add to d_k and d_v, so it decides how often those are
// read and written.
constexpr i64 kStripQueries = 64;

// One task: one part of the queries of the heads that share a key head.
template <class T>
class Backward {
 public:
  using V = Vec<T>;

  Backward(const Step& step, const Attention& attention, Context& context, BumpAllocator& memory)
      : step_(step), a_(attention), context_(context) {
    const i64 queries = lesser(kStripQueries, a_.queries), keys = lesser(kKeyBlock, a_.keys),
              width = round_up(queries, kLanes<T>);
    T** const blocks[] = {&scores_, &d_scores_, &slopes_, &spare_};
    for (T** block : blocks) *block = memory.take<T>(keys * width);
    scaled_ = memory.take<T>(a_.depth * width), grad_ = memory.take<T>(a_.value_depth * width);
    query_rows_ = take_rows<T>(memory, queries, a_.depth), d_queries_ = take_rows<T>(memory, queries, a_.depth);
    grad_rows_ = take_rows<T>(memory, queries, a_.value_depth);
    room_ = take_rows<T>(memory, greater(queries, keys), greater(a_.depth, a_.value_depth));
    for (T& one : ones_) one = 1;
  }

  void run(i64 part, i64 row, i64 key_head) {
    const i64 parts = step_[kDk].shape[0], sharing = a_.heads / a_.key_heads;
    d_k_ = term(kDk, part, row, key_head), d_v_ = term(kDv, part, row, key_head);
    each_block(context_, {0, a_.keys}, 0, [&](Range keys) {
      __builtin_memset(d_k_.at(keys.begin), 0, keys.size() * a_.depth * sizeof(T));
      __builtin_memset(d_v_.at(keys.begin), 0, keys.size() * a_.value_depth * sizeof(T));
    });
    for (i64 index = key_head * sharing; index < (key_head + 1) * sharing && !context_.stopped(); ++index) {
      sequence_ = a_.whole(row, index);
      const Head<T> head(a_, sequence_, context_);
      if (step_[kDbias]) d_bias_ = term(kDbias, step_[kDbias].shape[0] == 1 ? 0 : part, row, index);
      // Parts take turns at the strips, which evens out a causal mask.
      const i64 step = parts * kStripQueries;
      for (i64 first = part * kStripQueries; first < a_.queries && !context_.stopped(); first += step) {
        auto strip_at = [&](i64 query) { return Range{query, lesser(a_.queries, query + kStripQueries)}; };
        run_strip(head, head.strip(strip_at(first), scaled_), strip_at(first + step));
      }
    }
  }

 private:
  Matrix<T> operand(Slot slot) const { return a_.part<T>(step_[slot], sequence_); }

  Matrix<T> term(Slot slot, i64 part, i64 row, i64 head) const {
    const Operand& x = step_[slot];
    return {x.as<T>() + ((part * x.shape[1] + row) * x.shape[2] + head) * x.shape[3] * x.shape[4], x.shape[4]};
  }

  // `next` is the queries of the strip after this one.
  void run_strip(const Head<T>& head, const Strip<T>& strip, Range next) {
    const Range queries = strip.queries, seen = head.keys_for(queries);
    start(head, strip);
    prefetches_.clear();
    prefetches_.add(operand(kDq).from(queries.begin), queries.size(), a_.depth);
    if (next.size() > 0) {
      prefetches_.add(head.q.from(next.begin), next.size(), a_.depth);
      prefetches_.add(operand(kGrad).from(next.begin), next.size(), a_.value_depth);
      prefetches_.add(operand(kOut).from(next.begin), next.size(), a_.value_depth);
    }
    prefetches_.spread_over(queries.size() * lesser(seen.size(), kKeyBlock) * (3 * a_.depth + 2 * a_.value_depth));
    each_block(context_, seen, head.origin, [&](Range keys) { absorb(head, strip, keys); });
    copy_matrix(operand(kDq).from(queries.begin), d_queries_, queries.size(), a_.depth, T(a_.scale));
  }

  void start(const Head<T>& head, const Strip<T>& strip) {
    const i64 first = strip.queries.begin, count = strip.queries.size();
    strip.load(statistics_, operand(kStatistics), 2);
    strip.load(grad_, operand(kGrad), a_.value_depth);
    strip.each_vector([&](i64 at) INLINED { store(delta_ + at, V{}); });
    if (step_[kThroughWeights]) strip.load(delta_, operand(kThroughWeights), 1);
    pack(grad_rows_, operand(kGrad).from(first), count, a_.value_depth);
    pack(query_rows_, head.q.from(first), count, a_.depth, T(a_.scale));
    const Matrix<T> out = adjacent(operand(kOut).from(first), count, a_.value_depth);
    for (i64 query = 0; query < count; ++query) {
      V dot = {};
      sweep<T>(a_.value_depth,
               [&](auto at) INLINED { dot = fma(at.get(out.at(query)), at.get(grad_rows_.at(query)), dot); });
      delta_[query] += sum_across(dot)[0];
      if (statistics_[strip.width + query] != 0) continue;
      // It sees no key, so not even a NaN of its own may reach one.
      __builtin_memset(query_rows_.at(query), 0, a_.depth * sizeof(T));
      __builtin_memset(grad_rows_.at(query), 0, a_.value_depth * sizeof(T));
    }
    __builtin_memset(d_queries_.data, 0, count * d_queries_.row_stride * sizeof(T));
  }

  // Adds what a block of keys and the strip give to each other's gradients.
  void absorb(const Head<T>& head, const Strip<T>& strip, Range keys) {
    if (!head.score(strip, keys, head.key_rows(keys, room_), {scores_, spare_, nullptr, slopes_}, prefetches_)) return;
    const i64 count = keys.size(), queries = strip.queries.size(), width = strip.width;
    const Matrix<T> weights = strip.matrix(scores_), d_scores = strip.matrix(d_scores_);
    // The weights' gradients, which then become those of the scores.
    const Matrix<T> given = operand(kGradWeights), v = adjacent(head.v.from(keys.begin), count, a_.value_depth);
    if (given.data) strip.load(d_scores_, given.from(0, keys.begin), count);
    multiply_block<Along::depth, T>(
        {count, queries, a_.value_depth, v, strip.matrix(grad_), d_scores, false, given.data ? ones_ : nullptr},
        prefetches_);
    strip.each_vector([&](i64 lane) INLINED {
      const V base = load(statistics_ + lane), factor = load(statistics_ + width + lane), delta = load(delta_ + lane);
      for (i64 at = lane; at < count * width; at += width) {
        const V score = load(weights.data + at), weight = exp_weight(score - base) * factor;
        store(weights.data + at, weight);
        store(d_scores.data + at, score == -kInfinity<T> ? V{} : weight * (load(d_scores.data + at) - delta));
      }
    });
    if (step_[kDbias]) add_to_bias(strip, keys);
    for (i64 at = 0; a_.softcap && at < count * width; at += kLanes<T>) {
      const V d_score = load(d_scores_ + at);
      store(d_scores_ + at, d_score == 0 ? V{} : d_score * load(slopes_ + at));
    }
    add_product({count, a_.value_depth, queries, weights, grad_rows_, d_v_.from(keys.begin)});
    add_product({count, a_.depth, queries, d_scores, query_rows_, d_k_.from(keys.begin)});
    multiply_block<Along::rows, T>({queries, a_.depth, count, d_scores.transposed(),
                                    finite_keys(head.k.from(keys.begin), count), d_queries_, false, ones_},
                                   prefetches_);
  }

  // Adds to c, whose rows need not be whole vectors.
  void add_product(BlockProduct<T> product) {
    if (product.columns % kLanes<T> == 0)
      return product.keep = ones_, multiply_block<Along::depth>(product, prefetches_);
    const Matrix<T> c = product.c;
    product.c = room_, multiply_block<Along::depth>(product, prefetches_);
    for (i64 row = 0; row < product.rows; ++row) {
      sweep<T>(product.columns, [&](auto at) INLINED { at.put(c.at(row), at.get(c.at(row)) + at.get(room_.at(row))); });
    }
  }

  void add_to_bias(const Strip<T>& strip, Range keys) const {
    if (step_[kDbias].shape[3] == a_.queries) return strip.store(d_bias_.from(0, keys.begin), d_scores_, keys.size());
    for (i64 key = 0; key < keys.size(); ++key) {
      V sum = {};
      sweep<T>(strip.queries.size(), [&](auto at) INLINED { sum += at.get(d_scores_ + key * strip.width); });
      *d_bias_.at(0, keys.begin + key) += sum_across(sum)[0];
    }
  }

  // x, or a copy of it if its columns are not adjacent.
  Matrix<T> adjacent(Matrix<T> x, i64 rows, i64 columns) const {
    return x.column_stride == 1 ? x : pack(room_, x, rows, columns);
  }

  // A query that sees a NaN or Inf in a key already has NaN scores. One that does not must not get 0 times NaN.
  Matrix<T> finite_keys(Matrix<T> k, i64 count) const {
    k = adjacent(k, count, a_.depth);
    for (i64 key = 0; key < count; ++key) {
      sweep<T>(a_.depth, [from = k.at(key), to = room_.at(key)](auto at) INLINED {
        const V x = at.get(from);
        store(to + at.at, x - x == 0 ? x : V{});
      });
    }
    return room_;
  }

  const Step& step_;
  const Attention& a_;
  Context& context_;
  Sequence sequence_;
  // A query's `delta` is the sum of its weights times their gradients, which is also out . grad.
  alignas(kCacheLine) T statistics_[2 * kStripQueries], delta_[kStripQueries];
  T ones_[greater(kStripQueries, kKeyBlock)];
  T *scaled_, *grad_;                         // features x lanes
  T *scores_, *d_scores_, *slopes_, *spare_;  // keys x lanes
  Matrix<T> query_rows_, grad_rows_, d_queries_, room_, d_k_, d_v_, d_bias_;
  PrefetchQueue prefetches_;
};

bool operands_fit(const Step& step, const Attention& a) {
  const DType dtype = a.q.dtype;
  if (!a.well_formed || a.rounding != Rounding::none || step[kDk].rank != 5 || !step[kDq] || !step[kDv] ||
      !step[kOut] || !step[kStatistics] || !step[kGrad])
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
// grad_weights?, each query's sum of weights * grad_weights?; the parameters of `Attention`. The parts are to be
// summed. d_bias comes zeroed, as [1, B, H, Tq, Tk] or, summed over queries, [parts, B, H, 1, Tk].
void attention_backward(const Step& step, Context& context) {
  const Attention a(step, kInputs);
  if (!operands_fit(step, a)) return context.malformed();
  with_float_type(a.q.dtype, context, [&]<class T>(T) {
    BumpAllocator measured;
    Backward<T>(step, a, context, measured);
    const i64 parts = step[kDk].shape[0];
    const i64 pieces = a.batches * a.key_heads * parts;
    parallel_pieces(context, pieces, 3 * a.work(a.queries, a.keys), measured.bytes, [&](Range some, char* scratch) {
      BumpAllocator memory(scratch);
      Backward<T> backward(step, a, context, memory);
      for (i64 index = some.begin; index < some.end; ++index) {
        backward.run(index % parts, index / parts / a.key_heads, index / parts % a.key_heads);
      }
    });
  });
}

}  // namespace opserve::ISA
