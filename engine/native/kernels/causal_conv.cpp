// A convolution of each channel over a token and those before it. A layer's state is its last inputs before a page
// ends, and its notes are the page's inputs.
#include "functions.h"
#include "recurrent.h"

namespace opserve::ISA {
namespace {

constexpr int kPage = Stretches::kPage;
constexpr int kTapsAtOnce = 4;
// A task's channels. Its taps and their inputs stay in L1.
constexpr i64 kSlab = 1024;
constexpr i64 kTaskPages = 4;

template <class T>
class CausalConv {
 public:
  CausalConv(const Step& step, const Stretches& stretches, Context& context)
      : context_(context),
        stretches_(stretches),
        out_(step[0]),
        x_(step[3]),
        taps_(step[4].as<T>()),
        count_(step[4].shape[0] - 1),
        channels_(x_.shape[1]),
        swish_(step.integer(2)) {}

  void run() const {
    const i64 row_bytes = channels_ * sizeof(T);
    if (!stretches_.check(context_, (count_ - 1) * row_bytes, kPage * row_bytes)) return;
    i64 longest = 0;
    for (i64 index = 0; index < (stretches_.is_paged() ? stretches_.count() : 1); ++index) {
      longest = greater(longest, stretches_[index].count);
    }
    const i64 slabs = ceil_div(channels_, kSlab), parts = ceil_div(longest, kTaskPages * kPage);
    context_.parallel(stretches_.count() * parts * slabs, 0, [&](i64 task, char*) {
      const Stretch stretch = stretches_[task / slabs / parts];
      const i64 first = task % slabs * kSlab, begin = task / slabs % parts * kTaskPages * kPage;
      const Slab slab = {stretch, first, lesser(kSlab, channels_ - first)};
      for (i64 at = begin; at < lesser(stretch.count, begin + kTaskPages * kPage); ++at) {
        convolve(slab, stretch.position + at), keep(slab, stretch.position + at);
      }
    });
  }

 private:
  struct Slab {
    Stretch stretch;
    i64 first, width;
  };

  INLINE T* row_of(char* rows, i64 row, const Slab& slab) const {
    return reinterpret_cast<T*>(rows) + row * channels_ + slab.first;
  }

  // For a position from 0 on that the stretch's taps reach.
  INLINE const T* input(const Slab& slab, i64 position) const {
    const Stretch& stretch = slab.stretch;
    if (position >= stretch.position) {
      return x_.as<T>() + (stretch.token + position - stretch.position) * x_.strides[0] + slab.first;
    }
    const i64 page = stretch.position / kPage, slot = position - page * kPage;
    return slot >= 0 ? row_of(stretches_.notes(stretch, page), slot, slab)
                     : row_of(stretches_.state(stretch, page - 1), count_ - 1 + slot, slab);
  }

  template <int Taps>
  INLINE void add_taps(T* to, const T* sums, const Slab& slab, i64 position, i64 tap) const {
    const T *inputs[Taps + 1], *taps[Taps + 1];
    UNROLL for (int j = 0; j < Taps; ++j) {
      inputs[j] = input(slab, position - count_ + 1 + tap + j), taps[j] = taps_ + (tap + j) * channels_ + slab.first;
    }
    const bool activates = swish_ && tap + Taps == count_;
    sweep<T>(slab.width, [&](auto at) INLINED {
      Vec<T> sum = at.get(sums);
      UNROLL for (int j = 0; j < Taps; ++j) sum = fma(at.get(taps[j]), at.get(inputs[j]), sum);
      at.put(to, activates ? max(splat(T(-1000)), sum) * sigmoid(sum) : sum);
    });
  }

  void convolve(const Slab& slab, i64 position) const {
    T* to = row_of(out_.data, slab.stretch.token + position - slab.stretch.position, slab);
    const T* sums = taps_ + count_ * channels_ + slab.first;
    i64 tap = greater<i64>(0, count_ - 1 - position);
    for (; count_ - tap > kTapsAtOnce; tap += kTapsAtOnce, sums = to) {
      if ((count_ - tap) % 1024 < kTapsAtOnce && context_.stopped()) return;
      add_taps<kTapsAtOnce>(to, sums, slab, position, tap);
    }
    switch (count_ - tap) {
      case 0: return add_taps<0>(to, sums, slab, position, tap);
      case 1: return add_taps<1>(to, sums, slab, position, tap);
      case 2: return add_taps<2>(to, sums, slab, position, tap);
      case 3: return add_taps<3>(to, sums, slab, position, tap);
      default: return add_taps<kTapsAtOnce>(to, sums, slab, position, tap);
    }
  }

  void keep(const Slab& slab, i64 position) const {
    auto copy = [&](char* rows, i64 row, i64 from) {
      __builtin_memcpy(row_of(rows, row, slab), static_cast<const void*>(input(slab, from)), slab.width * sizeof(T));
    };
    if (char* notes = stretches_.notes(slab.stretch, position / kPage)) copy(notes, position % kPage, position);
    char* state = position % kPage == kPage - 1 ? stretches_.state(slab.stretch, position / kPage) : nullptr;
    for (i64 back = 0; state && back < count_ - 1 && back <= position; ++back) {
      copy(state, count_ - 2 - back, position - back);
    }
  }

  Context& context_;
  const Stretches& stretches_;
  const Operand &out_, &x_;
  const T* taps_;
  const i64 count_, channels_;
  const bool swish_;
};

}  // namespace

// out [N, C], states?, notes? <- x [N, C], taps [K + 1, C], chunks?, block tables?; batch, length, whether to swish
void causal_conv(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[3], &taps = step[4];
  const i64 batch = step.integer(0), length = step.integer(1);
  const bool fits = out && x.rank == 2 && taps.rank == 2 && taps.shape[0] > 0 && has_adjacent_features(x) &&
                    batch > 0 && x.shape[0] / batch == length && x.shape[0] % batch == 0 &&
                    out.fits_densely(x.dtype, x.shape[0], x.shape[1]) &&
                    taps.fits_densely(x.dtype, taps.shape[0], x.shape[1]);
  if (!fits) return context.malformed();
  const Stretches stretches(batch, length, &step[1], &step[5]);
  with_float_type(x.dtype, context, [&]<class T>(T) { CausalConv<T>(step, stretches, context).run(); });
}

}  // namespace opserve::ISA
