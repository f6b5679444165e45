// Moves blocks of quantized weights into panels, and widens those to floats. Neither rounds anything.
#include "blocks.h"

namespace opserve::ISA {
namespace {

constexpr int kWidth = BlockLayout::kWidth;

void place_scales(Word* to, int column, const ParsedBlock& block, const BlockLayout& layout) {
  auto put = [&]<class T>(int at, int index, T value) {
    reinterpret_cast<T*>(reinterpret_cast<char*>(to) + at)[index * kWidth + column] = value;
  };
  auto put_bytes = [&](int begin, int end, const std::int8_t* from) {
    for (int index = 0; index < (end - begin) / kWidth; ++index) put(begin, index, from[index]);
  };
  // An infinite scale would give NaN only beside rows with outliers, for which the other rows multiply it by zeros.
  auto finite_or_nan = [](float x) { return __builtin_isinf(x) ? __builtin_nanf("") : x; };
  const float scale = finite_or_nan(block.scale);
  layout.format.scale_bytes == 2 ? put(0, 0, Half::of(scale)) : put(0, 0, scale);
  if (layout.minimum_at < layout.small_scales_at) put(layout.minimum_at, 0, Half::of(finite_or_nan(block.minimum)));
  put_bytes(layout.small_scales_at, layout.small_minimums_at, block.small_scales);
  put_bytes(layout.small_minimums_at, layout.codes_at, block.small_minimums);
}

template <class Packed>
void place_codes(Word* to, const Byte* codes, int groups) {
  for (; groups > 0; --groups, codes += Packed::kGroup, to += Packed::kStored * kWidth) {
    Word packed[Packed::kStored] = {};
    UNROLL for (int word = 0; word < Packed::kWords; ++word) {
      const Word four = read(reinterpret_cast<const Word*>(codes) + word);
      Packed::each_piece(word,
                         [&](int stored, int shift, Word bits) INLINED { packed[stored] |= (four & bits) << shift; });
    }
    UNROLL for (int stored = 0; stored < Packed::kStored; ++stored) to[stored * kWidth] = packed[stored];
  }
}

template <class Packed>
void widen_group(Matrix<float> to, const BlockLayout& layout, const Word* block, int group) {
  const Offset offset = layout.format.offset;
  for (int column = 0; column < kWidth; column += kLanes<float>) {
    const F32 scales = layout.scales(block, group, column);
    const F32 zeros =
        float(layout.format.zero) + (offset == Offset::zero_point ? layout.zero_points(block, column) : F32{});
    const bool has_minimums = offset == Offset::minimum || offset == Offset::minimums;
    const F32 minimums = has_minimums ? layout.minimums(block, group, column) : F32{};
    UNROLL for (int word = 0; word < Packed::kWords; ++word) {
      const U32 levels = Packed::levels(layout.codes(block) + group * Packed::kStored * kWidth + column, kWidth, word);
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const F32 level = __builtin_convertvector(I32(levels >> 8 * byte & 0xff), F32);
        store(to.at(4 * word + byte) + column, fma(level - zeros, scales, -minimums));
      }
    }
  }
}

}  // namespace

void widen_blocks(Matrix<float> to, const BlockLayout& layout, const Word* panel, i64 k, i64 depth) {
  AllCodes::choose(layout.format.codes, [&]<class Packed>(Packed) {
    const int share = layout.block_words * sizeof(Word) / layout.groups;
    const Word* block = panel + k / layout.format.values * layout.block_words;
    for (int row = 0, group = k / Packed::kGroup % layout.groups; row < depth; row += Packed::kGroup) {
      // The rows after these are widened next, a whole block of columns later.
      const char* ahead = reinterpret_cast<const char*>(block) + group * share + depth / Packed::kGroup * share;
      for (int at = 0; at < share; at += kCacheLine) __builtin_prefetch(ahead + at, 0, 2);
      widen_group<Packed>(to.from(row), layout, block, group);
      if (++group == layout.groups) group = 0, block += layout.block_words;
    }
  });
}

// out [panels, words] <- x [columns, bytes]; format
void pack_blocks(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1];
  const auto format = WeightFormat(step.integer(0));
  if (!block_format(format) || !out || x.rank != 2) return context.malformed();
  const BlockLayout layout(*block_format(format));
  const i64 columns = x.shape[0], bytes = layout.format.bytes, blocks = x.shape[1] / bytes;
  const i64 panels = ceil_div(columns, kWidth), words = sizes_of(format, blocks * layout.format.values).panel_words;
  if (!x.fits_densely(DType::u8, columns, blocks * bytes) || !out.fits_densely(DType::i32, panels, words)) {
    return context.malformed();
  }
  void (*place)(Word*, const Byte*, int) = nullptr;
  AllCodes::choose(layout.format.codes, [&]<class Packed>(Packed) { place = place_codes<Packed>; });
  const i64 padded = words / layout.block_words;
  context.parallel_ranges(panels * padded, kWidth * bytes, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      Word* to = out.as<Word>() + index * layout.block_words;
      __builtin_memset(to, 0, layout.block_words * sizeof(Word));
      const i64 first = index / padded * kWidth, along = index % padded;
      for (int column = 0; along < blocks && column < lesser<i64>(kWidth, columns - first); ++column) {
        ParsedBlock block;
        parse_block(block, format, x.as<Byte>() + ((first + column) * blocks + along) * bytes);
        place_scales(to, column, block, layout);
        place(to + layout.codes_at / sizeof(Word) + column, block.codes, layout.groups);
      }
    }
  });
}

}  // namespace opserve::ISA
