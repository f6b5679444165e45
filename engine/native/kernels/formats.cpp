// The sizes that the table of weight formats gives to Python.
#include "blocks.h"

namespace opserve::ISA {
namespace {

FormatSizes sizes_of_layout(const auto& layout, i64 depth) {
  const i64 groups = ceil_div(depth, layout.kGroupDepth);
  return {layout.kWidth, layout.row_words(groups), layout.panel_words(groups)};
}

}  // namespace

FormatSizes sizes_of(WeightFormat format, i64 depth) {
  auto sizes = [&]<class Layout>(Layout*) -> FormatSizes {
    if constexpr (std::is_void_v<Layout>) {
      return {};
    } else {
      return sizes_of_layout(Layout(), depth);
    }
  };
#define AS_CASE(name, precision, ...) \
  case WeightFormat::name: return sizes(static_cast<__VA_ARGS__*>(nullptr));
  switch (format) {
    OWN_FORMATS(AS_CASE)
    default: return block_format(format) ? sizes_of_layout(BlockLayout(*block_format(format)), depth) : FormatSizes{};
  }
}

}  // namespace opserve::ISA
