// Pooling and depthwise convolution. They do so little with each element that they read it where it lies: the lanes
// hold the channels if those come last, and otherwise the columns of a plane.
#include "integer_tile.h"
#include "windows.h"

namespace opserve::ISA {
namespace {

using u64 = std::uint64_t;
constexpr int kFloats = kLanes<float>;
constexpr i64 kLongestTurnedWindow = 128, kTurnedPixels = 2 * kLongestTurnedWindow, kTurnedChannels = 16;
#ifdef OPSERVE_SANITIZE
constexpr int kWindows = 2, kMostGroupTaps = 2;  // more would take minutes to compile
#else
constexpr int kWindows = 8, kMostGroupTaps = 7;  // so many windows at once cover the latency of a multiply-add
#endif

struct Sum {
  static constexpr float kStart = 0;
  static constexpr bool kHasWeights = false;
  INLINE static F32 with(F32 sum, F32 x, F32) { return sum + x; }
};

struct WeightedSum {
  static constexpr float kStart = 0;
  static constexpr bool kHasWeights = true;
  INLINE static F32 with(F32 sum, F32 x, F32 weight) { return fma(x, weight, sum); }
};

struct Largest {
  static constexpr float kStart = -kInfinity<float>;
  static constexpr bool kHasWeights = false;
  INLINE static F32 with(F32 most, F32 x, F32) { return max_keeping_nan(most, x); }
};

// Walks along an axis, `step` places at a time. It may start and end far outside, so its numbers wrap around.
class Walk {
 public:
  INLINE Walk(const float* origin, i64 pitch, i64 size, i64 start, i64 step = 1)
      : place_(start),
        size_(size),
        step_(step),
        bytes_(u64(step) * pitch * sizeof(float)),
        address_(std::uintptr_t(origin) + u64(start) * pitch * sizeof(float)) {}

  // get(address), or `filler` outside the axis.
  INLINE F32 next(F32 filler, const auto& get) {
    F32 x = filler;
    if (place_ < size_) [[likely]]
      x = get(reinterpret_cast<const float*>(address_));
    place_ += step_, address_ += bytes_;
    asm volatile("" : "+r"(place_), "+r"(address_));  // or every address would be worked out first, and spilled
    return x;
  }

 private:
  u64 place_, size_, step_, bytes_;
  std::uintptr_t address_;
};

// Calls body<Taps>(first) for groups of adjacent taps that cover `count`, each of at most `Most`.
template <int Most>
INLINE void each_group(i64 count, const auto& body, i64 first = 0) {
  for (; count - first >= Most; first += Most) body.template operator()<Most>(first);
  if constexpr (Most > 1) each_group<Most - (Most > 3 ? 2 : 1)>(count, body, first);
}

// A group's places must fit in the registers. Long groups are common only in convolutions.
template <class Fold, int Stride>
constexpr int kLongestGroup = lesser(kMostGroupTaps, Fold::kHasWeights&& Stride == 1 && kRegisters == 32 ? 7 : 3);

// Takes a group of taps into neighbouring windows that start `Stride` places apart, so that a place is read once for
// all windows that have it. The weights lie `pitch` apart, and weight_at reads one.
template <class Fold, int Stride, int Taps>
INLINE void fold_group(F32 (&totals)[kWindows], Walk walk, const auto& get, const float* weights, i64 pitch,
                       const auto& weight_at) {
  F32 places[(kWindows - 1) * Stride + Taps];
  repeat<(kWindows - 1) * Stride + Taps>([&](int at) INLINED { places[at] = walk.next(splat(Fold::kStart), get); });
  repeat<Taps>([&](int tap) INLINED {
    const F32 weight = Fold::kHasWeights ? weight_at(weights + tap * pitch) : F32{};
    repeat<kWindows>([&](int k)
                         INLINED { totals[k] = pinned(Fold::with(totals[k], places[k * Stride + tap], weight)); });
  });
}

// Reads a vector's worth of adjacent columns from any row, with a filler for those that the rows do not have.
struct Columns {
  INLINE F32 of(const float* row, F32 filler) const {
#if defined(__AVX512F__)
    return _mm512_mask_loadu_ps(filler, inside, row + first);
#elif defined(__AVX2__)
    return _mm256_blendv_ps(filler, _mm256_maskload_ps(row + first, __m256i(inside)), __m256(inside));
#else
    if (inside[0] && inside[kFloats - 1]) return load(row + first);
    UNROLL for (int lane = 0; lane < kFloats; ++lane) {
      if (inside[lane]) filler[lane] = read(row + first + lane);
    }
    return filler;
#endif
  }

  i64 first;
#ifdef __AVX512F__
  __mmask16 inside;
#else
  I32 inside;
#endif
};

// Gives the `Columns` that start a little after `first`, in rows of this size.
INLINE auto columns_after(i64 first, i64 size) {
  auto near = [&](i64 edge) INLINED { return int(lesser(2 * kMostTaps, greater<i64>(0, edge - first))); };
  const U32 places = U32(lane_numbers<float>() - near(0)), count = U32{} + (near(size) - near(0));
  return [=](int distance) INLINED {
#ifdef __AVX512F__
    __mmask16 inside = _mm512_cmplt_epu32_mask(__m512i(places + distance), __m512i(count));
    asm volatile("" : "+Yk"(inside));  // or it would be worked out again for each row
    return Columns{first + distance, inside};
#else
    return Columns{first + distance, places + distance < count};
#endif
  };
}

// The rows of x that a row of windows covers, and the first of their taps in each.
struct Rows {
  const float* starts[kMostTaps];
  int taps[kMostTaps], count = 0;
};

// Pixels that are `pitch` apart, in the result and in rows of `size`, whose first window starts at `left`.
struct Line {
  float* to;
  i64 pitch, channel, channels, left, size;
};

struct Plane {
  Matrix<float> out, x, divisors;
  i64 channel;
};

template <class Fold>
class Folder {
 public:
  Folder(const Step& step, const WindowTiles& tiles, Context& context)
      : out_(step[kOut]),
        x_(step[kX]),
        last_(step[kResidual]),
        weights_(step[kWeights].as<float>()),
        bias_(step[kBias].as<float>()),
        tiles_(tiles),
        across_(tiles.slides[tiles.axes - 1]),
        context_(context),
        channels_(x_.shape[tiles.axes]),
        divides_(WindowMethod(step.integer(kMethod)) == WindowMethod::mean),
        ceiling_(ceiling_of<float>(MapFunction(step.integer(kActivation)))),
        activate_(ceiling_ ? nullptr : activation_of(step)) {}

  void run() const {
    const Slide& down = tiles_.slides[1];
    const bool has_planes = tiles_.axes == 3 && x_.strides[2] == 1 && out_.strides[2] == 1 &&
                            (!last_ || (divides_ && last_.strides[2] == 1));
    if (has_planes && down.stride == across_.stride && down.stride <= 2 && down.dilation * across_.dilation == 1)
      return by_planes();
    if (x_.is_dense() && out_.is_dense()) return by_pixels();
    tiles_.axes == 2 && !last_ && across_.span(1) <= kLongestTurnedWindow ? by_pieces() : context_.malformed();
  }

 private:
  void by_pixels() const {
    constexpr i64 kRun = 4 * kWindows;
    const int last = tiles_.axes - 1;
    const i64 runs = ceil_div(across_.outputs, kRun), lines = out_.count() / channels_ / across_.outputs;
    const i64 cost = lesser(kRun, across_.outputs) * ceil_div(channels_, kFloats) * (tiles_.taps + 8);
    context_.parallel_ranges(lines * runs, cost, [&](i64 begin, i64 end) {
      for (i64 line = begin / runs, run = begin % runs; begin < end; ++line, run = 0) {
        i64 places[WindowTiles::kMostAxes], offset = 0;  // of this line, and of its part of `last_`
        for (i64 axis = last - 1, rest = line; axis >= 0; rest /= out_.shape[axis--]) {
          places[axis] = rest % out_.shape[axis], offset += last_ ? places[axis] * last_.strides[axis] : 0;
        }
        Rows rows;
        find_rows(rows, places, 0, x_.as<float>(), 0);
        for (; run < runs && begin < end; ++run, ++begin) {
          const i64 first = run * kRun, count = lesser(kRun, across_.outputs - first);
          float* const to = out_.as<float>() + (line * across_.outputs + first) * channels_;
          fold_line({to, channels_, 0, channels_, first * across_.stride - across_.before, across_.size}, rows, count);
          activate(to, count * channels_);
          if (last_)
            combine(to, {last_.as<float>() + offset + first * last_.strides[last], last_.strides[last]}, count);
        }
      }
    });
  }

  // Signals that lie channel by channel are turned a piece at a time, in L1.
  void by_pieces() const {
    const i64 each = (kTurnedPixels - across_.span(1)) / across_.stride + 1, pieces = ceil_div(across_.outputs, each);
    const i64 blocks = ceil_div(channels_, kTurnedChannels);
    context_.parallel_ranges(
        x_.shape[0] * blocks * pieces, lesser(each, across_.outputs) * (tiles_.taps + 8), [&](i64 begin, i64 end) {
          alignas(kCacheLine) float pixels[kTurnedPixels * kTurnedChannels], results[kTurnedPixels * kTurnedChannels];
          Rows rows;
          rows.starts[0] = pixels, rows.taps[0] = 0, rows.count = 1;
          for (; begin < end; ++begin) {
            const i64 image = begin / pieces / blocks, channel = begin / pieces % blocks * kTurnedChannels,
                      first = begin % pieces * each;
            const i64 channels = lesser(kTurnedChannels, channels_ - channel),
                      count = lesser(each, across_.outputs - first);
            const i64 left = first * across_.stride - across_.before,
                      from = lesser(across_.size, greater<i64>(left, 0));
            const i64 size = greater<i64>(0, lesser(across_.size, left + across_.span(count)) - from);
            auto part = [&](const Operand& y, i64 row) {
              return Matrix<float>{y.as<float>() + image * y.strides[0], y.strides[1], y.strides[2]}.from(row, channel);
            };
            copy_matrix({pixels, kTurnedChannels}, part(x_, from), size, channels);
            fold_line({results, kTurnedChannels, channel, channels, left - from, size}, rows, count);
            for (i64 row = 0; activate_ && channels < kTurnedChannels && row < count; ++row)
              activate(results + row * kTurnedChannels, channels);
            if (channels == kTurnedChannels) activate(results, count * kTurnedChannels);
            copy_matrix(part(out_, first), {results, kTurnedChannels}, count, channels);
          }
        });
  }

  void find_rows(Rows& rows, const i64* places, int axis, const float* from, int tap) const {
    if (axis + 1 >= lesser(tiles_.axes, WindowTiles::kMostAxes)) {
      rows.starts[rows.count] = from, rows.taps[rows.count++] = tap * across_.taps;
      return;
    }
    const Slide& slide = tiles_.slides[axis];
    for (i64 own = 0, at = places[axis] * slide.stride - slide.before; own < slide.taps; ++own, at += slide.dilation) {
      if (0 <= at && at < slide.size)
        find_rows(rows, places, axis + 1, from + at * x_.strides[axis], tap * slide.taps + own);
    }
  }

  void fold_line(Line line, const Rows& rows, i64 count) const {
    for (; count > 0; count -= kWindows, line.to += kWindows * line.pitch, line.left += kWindows * across_.stride) {
      across_.stride == 2 && across_.dilation == 1 ? fold_pixels<2>(line, rows, count)
                                                   : fold_pixels<1>(line, rows, count);
    }
  }

  // Makes up to kWindows pixels of a line. Where windows share no neighbouring taps, each tap is taken on its own.
  template <int Stride>
  __attribute__((noinline)) void fold_pixels(const Line line, const Rows& rows, i64 count) const {
    const Slide across = across_;
    const bool shares = across.stride == Stride && across.dilation == 1;
    const i64 step = shares ? 1 : across.stride, channels = channels_;
    sweep_until_stopped<float>(context_, line.channels, [&](auto at) INLINED {
      F32 totals[kWindows];
      repeat<kWindows>([&](int k) INLINED { totals[k] = bias_ ? at.get(bias_ + line.channel) : splat(Fold::kStart); });
      auto get = [&](const float* pixel) INLINED { return at.get(pixel); };
      auto take = [&]<int Taps>(i64 tap) INLINED {
        for (int row = 0; row < rows.count; ++row) {
          const Walk walk(rows.starts[row], line.pitch, line.size, line.left + tap * across.dilation, step);
          fold_group<Fold, Stride, Taps>(totals, walk, get, weights_of(rows.taps[row] + tap, line.channel), channels,
                                         get);
        }
      };
      shares ? each_group<kLongestGroup<Fold, Stride>>(across.taps, take) : each_group<1>(across.taps, take);
      rectify(totals);
      repeat<kWindows>([&](int k) INLINED {
        if (k < count) at.put(line.to + k * line.pitch, totals[k]);
      });
    });
  }

  void combine(float* to, Matrix<float> terms, i64 count) const {
    for (i64 pixel = 0; pixel < count; ++pixel, to += channels_) {
      const float* term = terms.at(pixel);
      sweep_until_stopped<float>(context_, channels_, [&](auto at) INLINED {
        at.put(to, divides_ ? at.get(to) / read(term) : at.get(to) + at.get(term));
      });
    }
  }

  void by_planes() const {
    constexpr i64 kColumns = 1024;
    const i64 bands = ceil_div(out_.shape[1], kWindows), blocks = ceil_div(across_.outputs, kColumns);
    const i64 cost = ceil_div(lesser(kColumns, across_.outputs), kFloats) * kWindows * (tiles_.taps + 8);
    context_.parallel_ranges(x_.shape[0] * channels_ * blocks * bands, cost, [&](i64 begin, i64 end) {
      for (i64 part = begin / bands, band = begin % bands; begin < end; ++part, band = 0) {
        const i64 index = part / blocks, image = index / channels_, channel = index % channels_;
        const i64 column = part % blocks * kColumns, columns = lesser(kColumns, across_.outputs - column);
        auto plane_of = [&](const Operand& y) {
          return y ? Matrix<float>{y.as<float>() + image * y.strides[0] + channel * y.strides[3], y.strides[1]}
                   : Matrix<float>{};
        };
        const Plane plane = {plane_of(out_), plane_of(x_), plane_of(last_), channel};
        for (; band < bands && begin < end; ++band, ++begin) {
          const i64 row = band * kWindows, rows = lesser<i64>(kWindows, out_.shape[1] - row);
          across_.stride == 1 ? fold_plane<1>(plane, row, column, column + columns)
                              : fold_plane<2>(plane, row, column, column + columns);
          const i64 together = plane.out.row_stride == columns ? rows : 1;
          for (i64 r = 0; activate_ && r < rows; r += together)
            activate(plane.out.at(row + r, column), together * columns);
        }
      }
    });
  }

  // Makes these columns of up to kWindows rows.
  template <int Stride>
  __attribute__((noinline)) void fold_plane(const Plane& __restrict plane, i64 row, i64 column, i64 end) const {
    const Slide down = tiles_.slides[1], across = across_;
    const F32 filler = splat(Fold::kStart), start = bias_ ? splat(read(bias_ + plane.channel)) : filler;
    const i64 weight_pitch = across.taps * channels_;
    for (; column < end; column += kFloats) {
      F32 totals[kWindows];
      repeat<kWindows>([&](int k) INLINED { totals[k] = start; });
      const auto columns_at = columns_after(column * Stride - across.before, across.size);
      each_group<kLongestGroup<Fold, Stride>>(down.taps, [&]<int Taps>(i64 below) INLINED {
        const Walk walk(plane.x.data, plane.x.row_stride, down.size, row * Stride - down.before + below);
        for (int tap = 0; tap < across.taps; ++tap) {
          const Columns first = columns_at(tap), second = Stride == 2 ? columns_at(tap + kFloats) : first;
          auto every_other = [&]<int First>(const float* line) INLINED {
            return shuffle<[](int lane) { return 2 * lane + First; }>(first.of(line, filler), second.of(line, filler));
          };
          auto take = [&](const auto& get) INLINED {
            fold_group<Fold, Stride, Taps>(totals, walk, get, weights_of(below * across.taps + tap, plane.channel),
                                           weight_pitch,
                                           [](const float* weight) INLINED { return splat(read(weight)); });
          };
          if constexpr (Stride == 1) {
            take([&](const float* line) INLINED { return first.of(line, filler); });
          } else if (!Fold::kHasWeights && tap + 1 < across.taps) {
            // The columns in between are the next tap's.
            ++tap, take([&](const float* line) INLINED {
              return Fold::with(every_other.template operator()<0>(line), every_other.template operator()<1>(line),
                                F32{});
            });
          } else {
            take([&](const float* line) INLINED { return every_other.template operator()<0>(line); });
          }
        }
      });
      rectify(totals);
      const int count = lesser<i64>(kFloats, end - column);
      repeat<kWindows>([&](int k) INLINED {
        if (row + k >= down.outputs) return;
        if (std::is_same_v<Fold, Sum> && divides_) totals[k] /= load(plane.divisors.at(row + k) + column, count);
        store(plane.out.at(row + k) + column, totals[k], count);
      });
    }
  }

  INLINE const float* weights_of(i64 tap, i64 channel) const {
    return Fold::kHasWeights ? weights_ + tap * channels_ + channel : nullptr;
  }

  INLINE void rectify(F32 (&totals)[kWindows]) const {
    if (const float ceiling = ceiling_)
      repeat<kWindows>([&](int k) INLINED { totals[k] = rectified(totals[k], ceiling); });
  }

  void activate(float* x, i64 count) const {
    if (!activate_) return;
    until_stopped(context_, count, kCheckpointElements,
                  [&](i64 begin, i64 end) { activate_({x + begin, {x + begin}, end - begin}); });
  }

  const Operand &out_, &x_, &last_;  // the last is the residual, or the divisors
  const float *const weights_, *const bias_;
  const WindowTiles& tiles_;
  const Slide& across_;
  Context& context_;
  const i64 channels_;
  const bool divides_;
  const float ceiling_;
  const RowFunction<float> activate_;
};

}  // namespace

void fold_windows(const Step& step, const WindowTiles& tiles, Context& context) {
  if (WindowMethod(step.integer(kMethod)) == WindowMethod::max) return Folder<Largest>(step, tiles, context).run();
  step[kWeights] ? Folder<WeightedSum>(step, tiles, context).run() : Folder<Sum>(step, tiles, context).run();
}

}  // namespace opserve::ISA
