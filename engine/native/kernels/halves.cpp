#include "halves.h"

#include "tile.h"

namespace opserve::ISA {

PanelKernel<float> widening_panel_kernel(DType weights, i64 columns) {
  constexpr F32 (*multiply_add)(F32, F32, F32) = fma;
  return weights == DType::f16 ? choose_panel<float, multiply_add, kPanelVectors, Half>(columns)
                               : choose_panel<float, multiply_add, kPanelVectors, BrainFloat>(columns);
}

}  // namespace opserve::ISA
