// The gated delta rule, a page of 16 tokens at a time. Pages lie at fixed positions, so no bit depends on how a
// sequence is cut into steps.
//
// After token t of a page, a head's state is  left(t) · S + Σ left(j, t) · k[j] ⊗ change[j]  over j ≤ t, where S is the
// state before the page, and `left` is what the decays since then, or since token j, have left. So reading it takes a
// product with S and a few terms, and S itself is rewritten only where the page ends: decoding reads it once, and
// writes it once in 16 tokens. The notes on a token are its key, its change and its decay.
#include <initializer_list>

#include "functions.h"
#include "recurrent.h"

namespace opserve::ISA {
namespace {

constexpr int kPage = Stretches::kPage;
// A state lies in strips of this many vectors of columns, and then of one. A strip goes through a page while in L1.
constexpr int kStripVectors = kRegisters / 8;
// How far ahead in memory a state is fetched.
constexpr int kAheadBytes = 4096;

template <class T>
class DeltaRule {
  using V = Vec<T>;
  static constexpr int kWide = kLanes<T>;

 public:
  DeltaRule(const Step& step, const Stretches& stretches, Context& context)
      : context_(context),
        stretches_(stretches),
        out_(step[0]),
        recalled_(step[1]),
        last_state_(step[2]),
        q_(step[5]),
        k_(step[6]),
        v_(step[7]),
        rates_(&step[8]),
        first_state_(step[11]),
        heads_(v_.shape[1]),
        depth_(k_.shape[2]),
        value_depth_(v_.shape[2]),
        width_(round_up(value_depth_, kCacheLine / sizeof(T))),
        notes_size_(kPage * (depth_ + width_ + 1)) {}

  void run() const {
    if (!stretches_.check(context_, heads_ * depth_ * width_ * sizeof(T), heads_ * notes_size_ * sizeof(T))) return;
    BumpAllocator measured;
    Scratch{*this, measured};
    // Heads outermost, so that threads get equal shares of a long prompt beside short ones.
    const i64 count = stretches_.count();
    context_.parallel(heads_ * count, measured.bytes, [&](i64 task, char* bytes) {
      const FlushTinyResults flush;
      BumpAllocator memory(bytes);
      run_head(task % count, task / count, Scratch(*this, memory));
    });
  }

 private:
  struct Scratch {
    INLINE Scratch(const DeltaRule& rule, BumpAllocator& memory)
        : state(memory.take<T>(rule.depth_ * rule.width_)),
          notes(memory.take<T>(rule.notes_size_)),
          probes(memory.take<T>(2 * kPage * rule.depth_)),
          weights(memory.take<T>(2 * kPage * kPage)),
          rows(memory.take<T>(2 * kPage * kStripVectors * kWide)) {}

    T *state, *notes;
    T* probes;   // each token's key and query
    T* weights;  // for each probe, that of each token's change
    T* rows;     // of a strip: each probe's product with the state, and later the decayed changes
  };

  // One head's work in one page.
  struct Page {
    i64 head, token;  // the token is the one that slot 0 would be
    int begin, end;   // the slots that are new
    const T* state;
    T* next_state;
    T *keys, *changes, *decays;
    T state_left[kPage], left[kPage];
  };

  INLINE static const T* features(const Operand& x, i64 token, i64 head) {
    return x.as<T>() + token * x.strides[0] + head * x.strides[1];
  }

  INLINE static void copy(T* to, const T* from, i64 count) {
    sweep<T>(count, [&](auto at) INLINED { at.put(to, at.get(from)); });
  }

  // Calls body(first column, vectors) for each strip.
  template <class Body>
  INLINE void each_strip(const Body& body) const {
    i64 column = 0;
    for (; column + kStripVectors * kWide <= width_; column += kStripVectors * kWide) {
      body(column, std::integral_constant<int, kStripVectors>());
    }
    for (; column < width_; column += kWide) body(column, std::integral_constant<int, 1>());
  }

  // Calls body(a vector of the strips, its place in a row-major state, how many of its lanes are real).
  template <class Body>
  INLINE void each_vector(const Body& body) const {
    each_strip([&](i64 column, auto vectors) INLINED {
      for (i64 row = 0; row < depth_; ++row) {
        for (i64 at = 0; at < vectors * kWide; at += kWide) {
          body(column * depth_ + row * vectors * kWide + at, row * value_depth_ + column + at, lanes_at(column + at));
        }
      }
    });
  }

  INLINE int lanes_at(i64 column) const { return greater<i64>(0, lesser<i64>(kWide, value_depth_ - column)); }

  void run_head(i64 index, i64 head, const Scratch& scratch) const {
    const Stretch stretch = stretches_[index];
    const i64 end = stretch.position + stretch.count, given = (index * heads_ + head) * depth_ * value_depth_;
    auto own = [&](char* kept, i64 size, T* otherwise) {
      return kept ? reinterpret_cast<T*>(kept) + head * size : otherwise;
    };
    const T* state = own(stretches_.state(stretch, stretch.position / kPage - 1), depth_ * width_, scratch.state);
    if (state == scratch.state) {
      each_vector([&](i64 at, i64 plain, int lanes) INLINED {
        store(scratch.state + at, first_state_ ? load(first_state_.as<T>() + given + plain, lanes) : V{});
      });
    }
    for (i64 position = stretch.position; position < end;) {
      const i64 number = position / kPage, first = number * kPage;
      if (position > stretch.position && context_.stopped()) return;
      Page page;
      page.head = head, page.token = stretch.token + first - stretch.position;
      page.begin = position - first, page.end = lesser<i64>(kPage, end - first);
      position = first + page.end;
      char* kept = page.end == kPage ? stretches_.state(stretch, number) : nullptr;
      page.state = state;
      state = page.next_state = own(kept, depth_ * width_, position < end || last_state_ ? scratch.state : nullptr);
      page.changes = own(stretches_.notes(stretch, number), notes_size_, scratch.notes);
      page.keys = page.changes + kPage * width_, page.decays = page.keys + kPage * depth_;
      take_notes(page, scratch), weigh(page, scratch);
      each_strip([&](i64 column, auto vectors) INLINED { run_strip<vectors>(page, column, scratch); });
    }
    if (!last_state_) return;
    each_vector([&](i64 at, i64 plain, int lanes)
                    INLINED { store(last_state_.as<T>() + given + plain, load(state + at), lanes); });
  }

  void take_notes(const Page& page, const Scratch& scratch) const {
    const i64 key_head = page.head / (heads_ / k_.shape[1]);
    T logarithms[kPage];
    for (int slot = page.begin; slot < page.end; ++slot) {
      const T* key = features(k_, page.token + slot, key_head);
      copy(page.keys + slot * depth_, key, depth_), copy(scratch.probes + 2 * slot * depth_, key, depth_);
      copy(scratch.probes + (2 * slot + 1) * depth_, features(q_, page.token + slot, key_head), depth_);
      logarithms[slot] = read(features(rates_[0], page.token + slot, page.head));
    }
    sweep<T>(page.end - page.begin,
             [&](auto at) INLINED { at.put(page.decays + page.begin, exp(at.get(logarithms + page.begin))); });
  }

  // What is left is a running product, and never a quotient, so that a decay of zero is no special case.
  void weigh(Page& page, const Scratch& scratch) const {
    constexpr int kVectors = kPage / kWide;
    V left[kVectors] = {};
    T state_left = 1;
    for (int slot = 0; slot < page.end; ++slot) {
      page.state_left[slot] = state_left *= page.decays[slot];
      UNROLL for (int group = 0; group < kVectors; ++group) {
        left[group] = lane_numbers<T>() == slot - group * kWide ? splat(T(1)) : left[group] * page.decays[slot];
        if (slot < page.begin || group * kWide > slot) continue;
        for (int probe = 2 * slot; probe < 2 * slot + 2; ++probe) {
          const T *row = scratch.probes + probe * depth_, *keys = page.keys + group * kWide * depth_;
          store(scratch.weights + probe * kPage + group * kWide, left[group] * dots(row, keys, slot - group * kWide));
        }
      }
    }
    UNROLL for (int group = 0; group < kVectors; ++group) store(page.left + group * kWide, left[group]);
  }

  // Lane j has a row's product with key j, at least up to `last`. The keys after that one may not have been written.
  INLINE V dots(const T* row, const T* keys, int last) const {
    constexpr int kAtOnce = lesser(kWide, 4);
    V sums[kWide] = {};
    UNROLL for (int first = 0; first < kWide; first += kAtOnce) {
      if (first > last) continue;
      sweep<T>(depth_, [&](auto at) INLINED {
        UNROLL for (int j = first; j < first + kAtOnce; ++j) {
          sums[j] = fma(at.get(row), at.get(keys + lesser(j, last) * depth_), sums[j]);
        }
      });
    }
    return sum_each(sums);
  }

  // sums[r] += Σ a[r · across + i · along] · b[i], where b's rows are a strip wide.
  template <int Rows, int Vectors, bool Fetches = false>
  INLINE static void accumulate(V (&sums)[Rows][Vectors], const T* a, i64 across, i64 along, const T* b, i64 count) {
    for (; count > 0; --count, a += along, b += Vectors * kWide) {
      V row[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if (Fetches && v * kVectorBytes % kCacheLine == 0) __builtin_prefetch(b + v * kWide + kAheadBytes / sizeof(T));
        row[v] = load(b + v * kWide);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const V factor = splat(a[r * across]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(factor, row[v], sums[r][v]);
      }
    }
  }

  template <int Rows, int Vectors, bool Fetches>
  INLINE void probe(const Page& page, const T* strip, int slot, const Scratch& scratch) const {
    V sums[Rows][Vectors] = {};
    accumulate<Rows, Vectors, Fetches>(sums, scratch.probes + 2 * slot * depth_, depth_, 1, strip, depth_);
    UNROLL for (int r = 0; r < Rows; ++r) {
      T* to = scratch.rows + (2 * slot + r) * Vectors * kWide;
      UNROLL for (int v = 0; v < Vectors; ++v) store(to + v * kWide, sums[r][v] * page.state_left[slot + r / 2]);
    }
  }

  template <int Vectors>
  INLINE void answer(const Page& page, T* changes, i64 column, int slot, const Scratch& scratch) const {
    const i64 token = page.token + slot, place = (token * heads_ + page.head) * value_depth_;
    const T *weights = scratch.weights + 2 * slot * kPage, *value = features(v_, token, page.head);
    const T write = read(features(rates_[1], token, page.head)), erase = read(features(rates_[2], token, page.head));
    V sums[2][Vectors];
    UNROLL for (int at = 0; at < 2 * Vectors; ++at) {
      sums[at / Vectors][at % Vectors] = load(scratch.rows + (2 * slot * Vectors + at) * kWide);
    }
    accumulate(sums, weights, kPage, 1, changes, slot);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const i64 at = column + v * kWide;
      const int lanes = lanes_at(at);
      const V change = write * load(value + at, lanes) - erase * sums[0][v];
      store(changes + (slot * Vectors + v) * kWide, change);
      if (out_) store(out_.as<T>() + place + at, fma(splat(weights[kPage + slot]), change, sums[1][v]), lanes);
      if (recalled_) store(recalled_.as<T>() + place + at, sums[0][v], lanes);
    }
  }

  template <int Rows, int Vectors>
  INLINE void rewrite(const Page& page, i64 column, i64 row, const Scratch& scratch) const {
    const i64 first = column * depth_ + row * Vectors * kWide;
    const T left = page.state_left[page.end - 1];
    V sums[Rows][Vectors];
    UNROLL for (int at = 0; at < Rows * Vectors; ++at) {
      sums[at / Vectors][at % Vectors] = left * load(page.state + first + at * kWide);
    }
    accumulate(sums, page.keys + row, 1, depth_, scratch.rows, page.end);
    UNROLL for (int at = 0; at < Rows * Vectors; ++at) {
      store(page.next_state + first + at * kWide, sums[at / Vectors][at % Vectors]);
    }
  }

  template <int Vectors>
  void run_strip(const Page& page, i64 column, const Scratch& scratch) const {
    const T* strip = page.state + column * depth_;
    T* changes = page.changes + column * kPage;
    int slot = page.begin;
    if ((page.end - slot) % 2) {
      probe<2, Vectors, true>(page, strip, slot++, scratch);
    } else {
      probe<4, Vectors, true>(page, strip, slot, scratch), slot += 2;
    }
    for (; slot < page.end; slot += 2) probe<4, Vectors, false>(page, strip, slot, scratch);
    for (slot = page.begin; slot < page.end; ++slot) answer<Vectors>(page, changes, column, slot, scratch);
    if (!page.next_state) return;
    for (int at = 0; at < page.end * Vectors; ++at) {
      store(scratch.rows + at * kWide, page.left[at / Vectors] * load(changes + at * kWide));
    }
    i64 row = 0;
    for (; row + 4 <= depth_; row += 4) rewrite<4, Vectors>(page, column, row, scratch);
    for (; row < depth_; ++row) rewrite<1, Vectors>(page, column, row, scratch);
  }

  Context& context_;
  const Stretches& stretches_;
  const Operand &out_, &recalled_, &last_state_, &q_, &k_, &v_, *rates_, &first_state_;
  const i64 heads_, depth_, value_depth_, width_, notes_size_;
};

bool operands_fit(const Step& step) {
  const Operand &q = step[5], &k = step[6], &v = step[7];
  for (const Operand* x : {&q, &k, &v}) {
    if (x->rank != 3 || !has_adjacent_features(*x)) return false;
  }
  const DType dtype = v.dtype;
  const i64 batch = step.integer(0), tokens = v.shape[0], heads = v.shape[1], key_heads = k.shape[1];
  bool fits = batch > 0 && tokens / batch == step.integer(1) && tokens % batch == 0 && key_heads > 0 &&
              heads % key_heads == 0 && q.fits(dtype, tokens, key_heads, k.shape[2]) &&
              k.fits(dtype, tokens, key_heads, k.shape[2]) && !(step[12] && (step[2] || step[11]));
  for (int at : {0, 1}) fits = fits && step[at].fits_densely(dtype, tokens, heads, v.shape[2]);
  for (int at : {2, 11}) fits = fits && step[at].fits_densely(dtype, batch, heads, k.shape[2], v.shape[2]);
  for (int at : {8, 9, 10}) fits = fits && step[at] && step[at].fits(dtype, tokens, heads);
  return fits;
}

}  // namespace

// out?, recalled? [N, H, Dv], last state? [B, H, D, Dv], states?, notes? <- q, k [N, Hk, D], v [N, H, Dv],
// decay, write, erase [N, H], first state?, chunks?, block tables?; batch, length
void delta_rule(const Step& step, Context& context) {
  if (!operands_fit(step)) return context.malformed();
  const Stretches stretches(step.integer(0), step.integer(1), &step[3], &step[12]);
  with_float_type(step[7].dtype, context, [&]<class T>(T) { DeltaRule<T>(step, stretches, context).run(); });
}

}  // namespace opserve::ISA
