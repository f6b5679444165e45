// What the kernels of convolution and pooling share. windows.cpp says what their operands are.
#pragma once

#include "rows.h"
#include "window_tiles.h"

namespace opserve::ISA {

constexpr i64 kMostTaps = 1024;
enum class WindowMethod { copy, sum, mean, max, product, winograd };
enum Slot { kOut, kX, kWeights, kBias, kResidual };
enum Parameter { kMethod, kActivation, kFiller, kChunk, kFirstSlide };

INLINE RowFunction<float> activation_of(const Step& step) {
  const auto activation = MapFunction(step.integer(kActivation));
  return activation == MapFunction::cast ? nullptr : row_function<float>(activation);
}

// The methods that take each channel on its own.
void fold_windows(const Step& step, const WindowTiles& tiles, Context& context);

}  // namespace opserve::ISA
