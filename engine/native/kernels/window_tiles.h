// Cuts sliding windows into tiles. A task copies the pixels that its tile covers into a *box*, with the channels last
// and the padding filled in. Every tap of every window is then at a fixed distance, whatever the input's layout was.
#pragma once

#include "loop.h"
#include "matrix.h"

namespace opserve::ISA {

// How the windows move along one axis. The batch is an axis too, with one tap.
struct Slide {
  i64 size, outputs;
  i64 taps = 1, stride = 1, dilation = 1, before = 0;
  i64 outputs_of_window = 1;
  i64 cuts = 1;           // into how many tiles the windows are cut
  bool is_apart = false;  // a box has a run of pixels for each tap, as most of those between them are not needed

  INLINE i64 windows() const { return ceil_div(outputs, outputs_of_window); }
  // The most windows that a tile has, and the first of one.
  INLINE i64 tile() const { return ceil_div(windows(), cuts); }
  INLINE i64 first_of(i64 index) const { return index * (windows() / cuts) + index * (windows() % cuts) / cuts; }
  INLINE i64 span(i64 count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
  // The pixels of a box for this many windows.
  INLINE i64 extent(i64 count) const { return is_apart ? count * taps : span(count); }
};

struct WindowTiles {
  static constexpr int kMostAxes = 4;

  // Halves the tiles until they have at most this many windows and pixels and there are `least_tiles`, but keeps about
  // `least_windows` in each.
  void cut(i64 most_windows, i64 most_pixels, i64 least_tiles, i64 least_windows);

  INLINE i64 product(const auto& of_slide) const {
    i64 product = 1;
    for (int axis = 0; axis < axes; ++axis) product *= of_slide(slides[axis]);
    return product;
  }

  int axes;
  Slide slides[kMostAxes];
  i64 taps;
  i64 count = 0, windows = 0, pixels = 0;  // of the tiles, and the most that one has
};

class Box {
 public:
  // Each pixel takes `width` floats.
  Box(const WindowTiles& tiles, i64 width, BumpAllocator& memory);

  void move_to(i64 tile);
  // Copies these channels of x [batch, ..., channels], with `filler` past its edges.
  void fill(const Operand& x, i64 channel, i64 channels, float filler) const;

  // Calls body(part of x, part of other, line) for runs of the tile's outputs that lie evenly apart in x and in
  // other?, which are [batch, ..., columns]. A line numbers the outputs of the tile's windows in row-major order.
  template <class Body>
  INLINE void each_line(const Operand& x, const Operand& other, const Body& body) const {
    const int axes = tiles_.axes;
    const Operand rows = {nullptr, x.dtype, axes, outputs_, row_strides_};
    Loop<3> loop({&rows, &x, &other}, axes);
    const Loop<3>::Axis line = loop.pop();
    auto part = [&](const Operand& y, int k, const i64* offsets) -> Matrix<float> {
      if (!y) return {};
      i64 offset = offsets[k];
      for (int axis = 0; axis < axes; ++axis) offset += first_output_[axis] * y.strides[axis];
      return {y.as<float>() + offset, line.strides[k], y.strides[axes]};
    };
    loop.each(0, loop.count(), [&](const i64* offsets) {
      body(part(x, 1, offsets), part(other, 2, offsets), Line{offsets[0], line.strides[0], line.size});
    });
  }

  struct Line {
    i64 first, step, count;
  };

  // How many windows the tile has along its last axis.
  INLINE i64 windows_across() const { return windows_[tiles_.axes - 1]; }

  const i64 width;
  float* const pixels;
  int *const starts, *const taps;  // tap t of window w is at pixels + starts[w] + taps[t]
  i64 windows = 0;

 private:
  void fill(int axis, float* to, const float* from, const Operand& x, i64 channels, float filler) const;

  const WindowTiles& tiles_;
  using ByAxis = i64[WindowTiles::kMostAxes];
  ByAxis windows_, origins_, pitches_;  // the origin is the coordinate of the first tap, and the pitch counts floats
  ByAxis first_output_, outputs_, row_strides_;
};

}  // namespace opserve::ISA
