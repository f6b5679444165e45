// The sizes that the table of weight formats gives to Python.
#include "quantized.h"

namespace opserve::ISA {

FormatSizes sizes_of(WeightFormat format, i64 depth) {
  auto sizes = [&]<class Layout>(Layout*) -> FormatSizes {
    if constexpr (std::is_void_v<Layout>) {
      return {};
    } else {
      const i64 groups = ceil_div(depth, Layout::kGroupDepth);
      return {Layout::kWidth, Layout::row_words(groups), Layout::panel_words(groups)};
    }
  };
#define AS_CASE(name, precision, ...) \
  case WeightFormat::name: return sizes(static_cast<__VA_ARGS__*>(nullptr));
  switch (format) { WEIGHT_FORMATS(AS_CASE) }
  return {};
}

}  // namespace opserve::ISA
