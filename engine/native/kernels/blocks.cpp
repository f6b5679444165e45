// Reads blocks of quantized weights as their files hold them.
#include "blocks.h"

namespace opserve::ISA {
namespace {

float half_at(const Byte* bytes) { return read(reinterpret_cast<const Half*>(bytes)).value(); }

// Adds a field of `Bits` to each of `Count` numbers, at bit `Place`. The low bits of `Run` bytes are the fields of as
// many numbers, their next bits those of the next, and so on.
template <int Count, int Bits, int Run, int Place = 0>
INLINE void take(Byte* __restrict to, const Byte* __restrict from) {
  for (int first = 0; first < Count; from += Run) {
    UNROLL for (int shift = 0; shift < 8; shift += Bits) {
      for (int i = 0; i < Run; ++i) {
        to[first + i] = (Place ? to[first + i] : 0) | (from[i] >> shift & ((1 << Bits) - 1)) << Place;
      }
      first += Run;
    }
  }
}

// Eight scales and eight minimums of 6 bits. The first four of each have a byte, whose top bits go to the last four.
void take_k_header(ParsedBlock& block, const Byte* bytes) {
  block.minimum = half_at(bytes + 2);
  for (int i = 0; i < 4; ++i) {
    const Byte scale = bytes[4 + i], minimum = bytes[8 + i], both = bytes[12 + i];
    block.small_scales[i] = scale & 63, block.small_scales[i + 4] = (both & 15) | scale >> 6 << 4;
    block.small_minimums[i] = minimum & 63, block.small_minimums[i + 4] = both >> 4 | minimum >> 6 << 4;
  }
}

// The scale, the zero point in a byte, and the codes in order.
void take_plain(ParsedBlock& block, const BlockFormat& format, const Byte* bytes) {
  if (format.scale_bytes == 4) block.scale = read(reinterpret_cast<const float*>(bytes));
  bytes += format.scale_bytes;
  block.small_minimums[0] = *bytes++ - format.zero;
  for (int first = 0; first < format.values; first += 16) {
    format.codes.bits == 4 ? take<16, 4, 1>(block.codes + first, bytes + first / 2)
                           : take<16, 8, 16>(block.codes + first, bytes + first);
  }
}

void dequantize_block(float* to, const ParsedBlock& block, const BlockFormat& format) {
  const Offset offset = format.offset;
  const int zero = format.zero + (offset == Offset::zero_point ? block.small_minimums[0] : 0);
  for (int first = 0, group = 0; first < format.values; first += format.codes.group, ++group) {
    const float scale = block.scale * (format.has_small_scales ? block.small_scales[group] : 1);
    const float minimum = offset == Offset::minimums  ? block.minimum * block.small_minimums[group]
                          : offset == Offset::minimum ? block.minimum
                                                      : 0;
    for (int i = first; i < first + format.codes.group; ++i) {
      const int level = format.codes.has_levels ? kLevels[block.codes[i]] : block.codes[i];
      to[i] = scale * (level - zero) - minimum;
    }
  }
}

}  // namespace

void parse_block(ParsedBlock& block, WeightFormat format, const Byte* bytes) {
  Byte* codes = block.codes;
  block.scale = half_at(format == WeightFormat::q6_k ? bytes + 208 : bytes);
  switch (format) {
    case WeightFormat::q8_0:
      for (int i = 0; i < 32; ++i) codes[i] = bytes[2 + i] ^ 128;
      return;
    case WeightFormat::q4_1: block.minimum = -half_at(bytes += 2); [[fallthrough]];
    case WeightFormat::q4_0:
    case WeightFormat::iq4_nl: return take<32, 4, 16>(codes, bytes + 2);
    case WeightFormat::q5_1: block.minimum = -half_at(bytes += 2); [[fallthrough]];
    case WeightFormat::q5_0: return take<32, 4, 16>(codes, bytes + 6), take<32, 1, 1, 4>(codes, bytes + 2);
    case WeightFormat::q4_k: return take_k_header(block, bytes), take<256, 4, 32>(codes, bytes + 16);
    case WeightFormat::q5_k:
      take_k_header(block, bytes);
      return take<256, 4, 32>(codes, bytes + 48), take<256, 1, 32, 4>(codes, bytes + 16);
    case WeightFormat::q6_k:
      __builtin_memcpy(block.small_scales, bytes + 192, 16);
      return take<256, 4, 64>(codes, bytes), take<256, 2, 32, 4>(codes, bytes + 128);
    case WeightFormat::iq4_xs: {
      Byte scales[8];
      take<8, 4, 1>(scales, bytes + 4), take<8, 2, 1, 4>(scales, bytes + 2);
      for (int i = 0; i < 8; ++i) block.small_scales[i] = scales[i] - 32;
      return take<256, 4, 16>(codes, bytes + 8);
    }
    default: return take_plain(block, *block_format(format), bytes);
  }
}

// out [blocks, values] <- x [blocks, bytes]; format
void dequantize_blocks(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1];
  const BlockFormat* format = block_format(WeightFormat(step.integer(0)));
  if (!format || out.rank != 2 || !x) return context.malformed();
  const i64 blocks = out.shape[0];
  if (!out.fits_densely(DType::f32, blocks, format->values) || !x.fits_densely(DType::u8, blocks, format->bytes)) {
    return context.malformed();
  }
  context.parallel_ranges(blocks, format->values, [&](i64 begin, i64 end) {
    ParsedBlock block;
    for (i64 index = begin; index < end; ++index) {
      parse_block(block, WeightFormat(step.integer(0)), x.as<Byte>() + index * format->bytes);
      dequantize_block(out.as<float>() + index * format->values, block, *format);
    }
  });
}

}  // namespace opserve::ISA
