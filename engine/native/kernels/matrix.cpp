#include "matrix.h"

#include "tile.h"

namespace opserve::ISA {
namespace {

template <class T>
using Fused = Vec<T> (*)(Vec<T>, Vec<T>, Vec<T>);

}  // namespace

template <class T>
PanelKernel<T> panel_kernel(i64 columns) {
  return choose_panel<T, Fused<T>(fma)>(columns);
}

PanelKernel<float> scattered_panel_kernel(i64 columns) {
  return choose_panel<float, Fused<float>(fma), kPanelVectors, float, true>(columns);
}

template PanelKernel<float> panel_kernel<float>(i64);
template PanelKernel<double> panel_kernel<double>(i64);

}  // namespace opserve::ISA
