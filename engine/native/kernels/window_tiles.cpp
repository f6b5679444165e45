#include "window_tiles.h"

namespace opserve::ISA {
namespace {

// Follows each of `count` offsets with others that lie `step` apart, so that there are `times` as many.
void spread(int* offsets, i64 count, i64 times, i64 step) {
  for (i64 index = count - 1; index >= 0; --index) {
    const int first = offsets[index], each = step;
    for (int copy = 0; copy < times; ++copy) offsets[index * times + copy] = first + copy * each;
  }
}

INLINE void fill_with(float* to, i64 count, float filler) {
  sweep<float>(count, [&](auto at) INLINED { at.put(to, splat(filler)); });
}

}  // namespace

void WindowTiles::cut(i64 most_windows, i64 most_pixels, i64 least_tiles, i64 least_windows) {
  // Long rows are read and written fastest, so the last axis is cut late, and copied whole unless most is not needed.
  Slide& last = slides[axes - 1];
  for (int axis = 0; axis < axes; ++axis)
    slides[axis].cuts = greater(slides[axis].cuts, slides[axis].windows() / most_windows);
  while (true) {
    Slide* longest = &last;
    i64 length = last.tile() > 1 ? ceil_div(last.tile(), 4) : 0;
    for (Slide* slide = &last; slide >= slides; --slide) {
      slide->is_apart = slide->span(slide->tile()) > (slide == &last ? 2 : 1) * slide->tile() * slide->taps;
      if (slide != &last && slide->tile() > 1 && (slide->tile() >= length || slide == slides))
        longest = slide, length = slide->tile();
    }
    count = product([](const Slide& slide) { return slide.cuts; });
    windows = product([](const Slide& slide) { return slide.tile(); });
    pixels = product([](const Slide& slide) { return slide.extent(slide.tile()); });
    if (windows <= least_windows || (windows <= most_windows && pixels <= most_pixels && count >= least_tiles)) return;
    longest->cuts = lesser(2 * longest->cuts, longest->windows());
  }
}

Box::Box(const WindowTiles& tiles, i64 width, BumpAllocator& memory)
    : width(width),
      pixels(memory.take<float>(tiles.pixels * width)),
      starts(memory.take<int>(tiles.windows)),
      taps(memory.take<int>(tiles.taps)),
      tiles_(tiles) {}

void Box::move_to(i64 tile) {
  for (i64 axis = tiles_.axes - 1, pitch = width, rows = 1; axis >= 0; --axis) {
    const Slide& slide = tiles_.slides[axis];
    const i64 first = slide.first_of(tile % slide.cuts);
    const i64 count = windows_[axis] = slide.first_of(tile % slide.cuts + 1) - first;
    origins_[axis] = first * slide.stride - slide.before, pitches_[axis] = pitch, row_strides_[axis] = rows;
    first_output_[axis] = first * slide.outputs_of_window;
    outputs_[axis] = lesser(count * slide.outputs_of_window, slide.outputs - first_output_[axis]);
    tile /= slide.cuts, pitch *= slide.extent(count), rows *= count * slide.outputs_of_window;
  }
  windows = 1, starts[0] = taps[0] = 0;
  for (i64 axis = 0, tap_count = 1; axis < tiles_.axes; ++axis) {
    const Slide& slide = tiles_.slides[axis];
    spread(starts, windows, windows_[axis], pitches_[axis] * (slide.is_apart ? 1 : slide.stride));
    spread(taps, tap_count, slide.taps, pitches_[axis] * (slide.is_apart ? windows_[axis] : slide.dilation));
    windows *= windows_[axis], tap_count *= slide.taps;
  }
}

void Box::fill(const Operand& x, i64 channel, i64 channels, float filler) const {
  fill(0, pixels, x.as<float>() + channel * x.strides[tiles_.axes], x, channels, filler);
}

void Box::fill(int axis, float* to, const float* from, const Operand& x, i64 channels, float filler) const {
  const Slide& slide = tiles_.slides[axis];
  const i64 runs = slide.is_apart ? slide.taps : 1, step = slide.is_apart ? slide.stride : 1, pitch = pitches_[axis];
  const i64 length = slide.is_apart ? windows_[axis] : slide.span(windows_[axis]);
  for (i64 run = 0; run < runs; ++run, to += length * pitch) {
    const i64 origin = origins_[axis] + run * slide.dilation;
    auto steps_to = [&](i64 edge) {
      return lesser(length, edge <= origin ? 0 : step == 1 ? edge - origin : ceil_div(edge - origin, step));
    };
    const i64 begin = steps_to(0), end = steps_to(slide.size);
    fill_with(to, begin * pitch, filler), fill_with(to + end * pitch, (length - end) * pitch, filler);
    if (begin == end) continue;
    const Matrix<float> inside = {const_cast<float*>(from) + (origin + begin * step) * x.strides[axis],
                                  end - begin > 1 ? step * x.strides[axis] : 1, x.strides[tiles_.axes]};
    if (axis + 1 >= lesser(tiles_.axes, WindowTiles::kMostAxes)) {
      copy_matrix({to + begin * pitch, pitch}, inside, end - begin, channels);
    } else {
      for (i64 at = begin; at < end; ++at) fill(axis + 1, to + at * pitch, inside.at(at - begin), x, channels, filler);
    }
  }
}

}  // namespace opserve::ISA
