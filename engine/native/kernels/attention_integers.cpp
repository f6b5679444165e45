// Attention with an online softmax, whose two products are in integers.
#include "attention_pieces.h"
#include "attention_words.h"
#include "integer_tile.h"
#include "rounding.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;

// Replaces each x <= 0 by 2^x, to within 1e-4 of its value: exactly 1 at 0, and 0 at -Inf. It takes one stage at a time
// for all, since a processor cannot look far enough ahead to overlap their long chains.
template <int Count>
INLINE void exp2_roughly(F32 (&x)[Count]) {
  F32 fractions[Count], powers[Count];
  auto each = [](F32* to, const auto& body)
                  INLINED { repeat<Count>([&](int i) INLINED { to[i] = pinned(F32(body(i))); }); };
#ifdef __AVX512F__
  constexpr float kTerms[] = {0.077067042f, 0.227644995f, 0.695116786f, 1};
  each(fractions,
       [&](int i) INLINED { return _mm512_maskz_reduce_ps(-1, x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); });
#else
  constexpr float kTerms[] = {0.05500893f, 0.24221096f, 0.69328293f, 1};
  each(fractions, [&](int i) INLINED { return max(splat(-127.f), x[i]); });
  each(x, [&](int i) INLINED { return fractions[i] + (kRounder + 127); });
  each(fractions, [&](int i) INLINED { return fractions[i] - (x[i] - (kRounder + 127)); });
#endif
  each_sum<3, Count>([&](int term, int i) INLINED {
    powers[i] = pinned(fma(term ? powers[i] : splat(kTerms[0]), fractions[i], splat(kTerms[term + 1])));
  });
#ifdef __AVX512F__
  each(x, [&](int i) INLINED { return _mm512_maskz_scalef_ps(-1, powers[i], x[i]); });
#else
  each(x, [&](int i) INLINED { return powers[i] * F32(U32(x[i]) << 23); });
#endif
}

// A word holds the weights, or the values, of `Keys` keys.
template <bool Vnni, int Keys>
class IntegerForward {
 public:
  // For pieces of up to `queries`.
  IntegerForward(const Attention& attention, i64 queries, Context& context, BumpAllocator& memory)
      : a_(attention),
        context_(context),
        depth_(round_up(a_.depth, kPairDepth)),
        columns_(round_up(a_.value_depth, kFloats)),
        widest_(a_.has_window() ? kNarrowStrip<float> : kPanel<float>) {
    const i64 keys = round_up(lesser(kKeyBlock, a_.keys), kFloats), width = lesser(widest_, round_up(queries, kFloats));
    scores_ = memory.take<float>(keys * width), spare_ = memory.take<float>(keys * width);
    key_words_ = memory.take<Word>(greater(keys, width) * depth_ / 2);
    value_words_ = memory.take<Word>(keys / Keys * columns_);
    room_ = memory.take<float>(greater(keys, width) * greater(depth_, columns_));
    query_words_ = memory.take<Word>(round_up(queries, kFloats) * depth_ / 2);
    sums_ = memory.take<float>(queries * columns_);
  }

  // `out` starts at the piece's first query. `next` is what this thread will most likely be given after this.
  void run(const Piece& piece, const Piece& next, const Matrix<float>& out) {
    const Range queries = piece.queries;
    const Head<float> head(a_, piece.sequence, context_);
    out_ = out, first_query_ = queries.begin;
    // Strips are alike, as a narrow last one would have too few sums to keep the multipliers busy.
    const i64 strips = greater<i64>(1, ceil_div(queries.size(), widest_));
    const i64 each = round_up(ceil_div(queries.size(), strips), kFloats);
    end_ = states_;
    for (i64 first = queries.begin; first < queries.end; first += each) {
      start(head, *end_++, queries.within({first, first + each}), first - queries.begin);
    }
    const Range seen = head.keys_for(queries);
    Range run = {seen.begin, seen.begin};
    each_block(context_, seen, head.origin, [&](Range block) {
      if (block.begin >= run.end) {
        run = first_run({block.begin, seen.end});
        prefetch_after(prefetches_, a_, run, seen, piece, next, out_, scores_in(run, states_, end_));
      }
      const i64 count = block.size();
      round_keys({key_words_, depth_ / 2}, key_scales_, padded(head.k.from(block.begin), count, a_.depth, depth_),
                 count, depth_);
      round_values<Keys>({value_words_, columns_}, value_scales_, key_scales_,
                         padded(head.v.from(block.begin), count, a_.value_depth, columns_), count, columns_);
      for (State* state = states_; state < end_; ++state) {
        const Range keys = block.within(state->keys);
        // The window hides the keys that come with the first one's word.
        const i64 skipped = (keys.begin - block.begin) / Keys * Keys;
        if (keys.size() > 0 && score(head, *state, {block.begin + skipped, keys.end}, skipped)) {
          absorb(*state, skipped, keys.end - block.begin - skipped, keys.end == state->keys.end);
        }
      }
    });
    for (State* state = states_; state < end_; ++state) {
      if (!state->written) absorb(*state, 0, 0, true);
    }
  }

 private:
  using W = ValueWords<Keys>;

  // The online softmax of a strip. `total` sums its weights and `sums` its weighted values, both relative to `earlier`,
  // which is the row maximum before the scores at hand.
  struct State {
    alignas(kCacheLine) float maximum[kPanel<float>], earlier[kPanel<float>], total[kPanel<float>],
        scales[kPanel<float>];
    Strip<float> strip;
    Range keys;
    Word* words;
    float* sums;
    bool started, written;
  };

  // For each query of a strip, what turns a block's integer sums into `sums`.
  struct Factors {
    alignas(kCacheLine) float scales[kPanel<float>], keep[kPanel<float>];
  };

  // Rows whose `columns` are adjacent, with zeros after them up to `wanted`.
  INLINE Matrix<float> padded(const Matrix<float>& x, i64 rows, i64 columns, i64 wanted) const {
    if (x.column_stride == 1 && columns == wanted) return x;
    for (i64 row = 1; row <= rows && wanted; ++row) store(room_ + row * wanted - kFloats, F32{});
    const Matrix<float> room = {room_, wanted};
    return pack(room, x, rows, columns), room;
  }

  // `place` is that of the strip's first query in its piece.
  INLINE void start(const Head<float>& head, State& state, Range queries, i64 place) const {
    state.strip = {queries, round_up(queries.size(), kFloats), nullptr}, state.keys = head.keys_for(queries);
    state.words = query_words_ + place * depth_ / 2, state.sums = sums_ + place * columns_;
    state.started = state.written = false;
    round_queries(state.words, state.scales, key_words_,
                  padded(head.q.from(queries.begin), queries.size(), a_.depth, depth_), queries.size(), depth_);
    state.strip.each_vector([&](i64 at) INLINED {
      store(state.scales + at, load(state.scales + at) * float(a_.scale));
      store(state.maximum + at, splat(-kInfinity<float>));
    });
  }

  // `skipped` counts the keys of the block that come before these.
  INLINE bool score(const Head<float>& head, State& state, Range keys, i64 skipped) {
    return head.score_with(state.strip, keys, {scores_, spare_, state.maximum}, [&](float* maxima) INLINED {
      multiply_scores<Vnni>({.keys = keys.size(),
                             .width = state.strip.width,
                             .words = depth_ / 2,
                             .key_words = key_words_ + skipped * depth_ / 2,
                             .query_words = state.words,
                             .key_scales = key_scales_ + skipped,
                             .query_scales = state.scales,
                             .scores = scores_,
                             .maxima = maxima},
                            prefetches_);
    });
  }

  // Turns scores into words of weights, each times its value's scale.
  //
  // It is their running sum that is rounded, so what one weight loses the next gains. Otherwise many small weights
  // beside a large one could all become zeros.
  template <int Vectors = kPanelVectors>
  INLINE void weigh(State& state, const float* value_scales, i64 count, Factors& factors) const {
    if constexpr (Vectors > 1) {
      if (state.strip.width < Vectors * kFloats) return weigh<Vectors - 1>(state, value_scales, count, factors);
    }
    constexpr int kWidth = Vectors * kFloats;
    float* const scores = scores_;
    F32 bases[Vectors], totals[Vectors] = {}, running[Vectors] = {}, largest[Vectors] = {};
    repeat<Vectors>([&](int v) INLINED { bases[v] = base_of(load(state.maximum + v * kFloats)); });
    auto take = [&]<int Rows>(i64 key) INLINED {
      float* const place = scores + key * kWidth;
      F32 weights[Rows * Vectors];
      repeat<Rows * Vectors>([&](int i) INLINED {
        weights[i] = pinned((load(place + i * kFloats) - bases[i % Vectors]) * float(kLog2E));
      });
      exp2_roughly(weights);
      each_sum<Rows, Vectors>([&](int r, int v) INLINED {
        const F32 weight = weights[r * Vectors + v], scaled = weight * value_scales[key + r];
        totals[v] += weight, largest[v] = max(scaled, largest[v]);
        store(place + r * kWidth + v * kFloats, running[v] += scaled);
      });
    };
    constexpr int kRows = greater(1, kRegisters * 3 / 16 / Vectors);
    i64 taken = 0;
    for (; taken + kRows <= count; taken += kRows) take.template operator()<kRows>(taken);
    for (; taken < count; ++taken) take.template operator()<1>(taken);
    for (i64 key = count; key % Keys; ++key) {
      repeat<Vectors>([&](int v) INLINED { store(scores + key * kWidth + v * kFloats, running[v]); });
    }

    F32 inverses[Vectors];
    U32 before[Vectors];
    repeat<Vectors>([&](int v) INLINED {
      const int at = v * kFloats;
      const F32 least = max(running[v] * (1 / W::kMostTotal), splat(2e-38f));
      const F32 scale = max(largest[v] * (1 / W::kMostWeight), least);
      store(factors.scales + at, scale), inverses[v] = 1 / scale, before[v] = U32(splat(kRounder));
      if (state.started) {
        store(factors.keep + at, exp_weight(load(state.earlier + at) - bases[v]));
        totals[v] += load(state.total + at) * load(factors.keep + at);
      }
      store(state.total + at, totals[v]), store(state.earlier + at, load(state.maximum + at));
    });
    Word* to = reinterpret_cast<Word*>(scores);
    for (const float *from = scores, *end = from + count * kWidth; from < end; from += Keys * kWidth, to += kWidth) {
      repeat<Vectors>([&](int v) INLINED {
        U32 word = {};
        repeat<Keys>([&](int key) INLINED {
          const U32 after = U32(fma(load(from + key * kWidth + v * kFloats), inverses[v], splat(kRounder)));
          word |= (after - before[v]) << key * W::kBits, before[v] = after;
        });
        store(to + v * kFloats, word);
      });
    }
  }

  // Takes in the scores of `count` keys. With the last keys it writes the results.
  void absorb(State& state, i64 skipped, i64 count, bool is_last) {
    const Strip<float>& strip = state.strip;
    Factors factors;
    weigh(state, value_scales_ + skipped, count, factors);
    if (is_last) {
      strip.each_vector([&](i64 at) INLINED {
        const F32 total = load(state.total + at);
        store(state.total + at, total == 0 ? F32{} : 1 / total);
      });
    }
    const bool takes_vectors = out_.column_stride == 1 && a_.value_depth == columns_;
    const Matrix<float> out = out_.from(strip.queries.begin - first_query_), sums = {state.sums, columns_};
    multiply_values<Vnni, Keys>({.queries = strip.queries.size(),
                                 .width = strip.width,
                                 .columns = columns_,
                                 .words = ceil_div(count, Keys),
                                 .weights = reinterpret_cast<const Word*>(scores_),
                                 .values = value_words_ + skipped / Keys * columns_,
                                 .scales = factors.scales,
                                 .sums = state.sums,
                                 .keep = state.started ? factors.keep : nullptr,
                                 .factors = is_last ? state.total : nullptr,
                                 .out = takes_vectors ? out : sums},
                                prefetches_);
    if (is_last && !takes_vectors) copy_matrix(out, sums, strip.queries.size(), a_.value_depth);
    state.started = true, state.written = is_last;
  }

  const Attention& a_;
  Context& context_;
  const i64 depth_, columns_, widest_;  // the first two as they are padded
  float *scores_, *spare_, *room_, *sums_;
  Word *query_words_, *key_words_, *value_words_;
  alignas(kCacheLine) float key_scales_[kKeyBlock], value_scales_[kKeyBlock];
  State states_[kIntegerPieceQueries / kNarrowStrip<float>], *end_;
  Matrix<float> out_;
  i64 first_query_;
  PrefetchQueue prefetches_;
};

// How many heads one task must take to round its own results, or 0 if that would leave too few tasks.
i64 heads_to_round(const RoundedRows& rounded, const Attention& a, const Context& context) {
  i64 heads = 1;
  while (heads < a.heads && heads * a.value_depth % rounded.together()) ++heads;
  const i64 tasks = a.rows * ceil_div(a.heads, heads) * ceil_div(lesser(a.longest, a.queries), kIntegerPieceQueries);
  return heads == 1 || tasks >= 3 * context.threads() ? heads : 0;
}

template <bool Vnni, int Keys>
void attend(const Operand& out, const RoundedRows* rounded, const Attention& a, Context& context) {
  const i64 rounded_heads = rounded ? heads_to_round(*rounded, a, context) : 0,
            together = greater<i64>(rounded_heads, 1);
  const Pieces<float> pieces(a, context, together);
  const i64 passing_floats = pieces.each * rounded_heads * a.value_depth;
  BumpAllocator measured;
  IntegerForward<Vnni, Keys>(a, pieces.each, context, measured), measured.take<float>(passing_floats);
  parallel_pieces(context, pieces.count, pieces.work(), measured.bytes, [&](Range some, char* scratch) {
    BumpAllocator memory(scratch);
    IntegerForward<Vnni, Keys> forward(a, pieces.each, context, memory);
    float* const passing = memory.take<float>(passing_floats);
    for (Piece piece = pieces.from(some.begin), next; piece.index < some.end; piece = next) {
      next = pieces.after(piece);
      const auto& [index, sequence, queries] = piece;
      if (!rounded_heads) {
        forward.run(piece, next, a.part<float>(out, sequence).from(queries.begin));
        continue;
      }
      const i64 heads = lesser(together, a.heads - sequence.head), columns = heads * a.value_depth;
      Piece head = piece, following = piece;
      for (i64 done = 0; done < heads && !(done && context.stopped()); ++done, head = following) {
        ++following.sequence.head;
        forward.run(head, done + 1 < heads ? following : next, {passing + done * a.value_depth, columns});
      }
      const i64 first = a.segments ? sequence.start : sequence.row * a.queries;
      rounded->write(first + queries.begin, sequence.head * a.value_depth, {passing, columns}, queries.size(), columns);
    }
  });
  if (rounded && !rounded_heads) rounded->write_all(context, {out.as<float>(), a.heads * a.value_depth});
}

}  // namespace

void attend_in_integers(const Operand& out, const RoundedRows* rounded, const Attention& a, Context& context) {
#ifdef __AVX2__
  if (context.has_vnni())
    return (a.rounding == Rounding::int8 ? attend<true, 4> : attend<true, 2>)(out, rounded, a, context);
#endif
  attend<false, 2>(out, rounded, a, context);
}

}  // namespace opserve::ISA
