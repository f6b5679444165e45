// Rounds activations to bytes, for a product with blocks of quantized weights. Every instruction set agrees.
#include "blocks.h"
#include "rounding.h"

namespace opserve::ISA {
namespace {

template <int Values>
INLINE void quantize_group(Word* to, const float* x, int zero) {
  constexpr int kFloats = kLanes<float>;
  auto largest_of = [](const float* from) INLINED {
    I32 largest = {};
    UNROLL for (int i = 0; i < Values; i += kFloats) largest = max(largest, magnitude_bits(load(from + i)));
    return max_across(largest);
  };
  I32 largest = largest_of(x);
  float unit = 1, copy[Values];
  if (!is_ordinary(largest[0])) [[unlikely]] {
    unit = make_ordinary(copy, x, Values), x = copy, largest = largest_of(copy);
  }
  const F32 scale = F32(largest) * (1.f / 127), factor = inverse(scale);
  I32 sums = {};
  UNROLL for (int i = 0; i < Values; i += kFloats) {
    const I32 whole = I32(load(x + i) * factor + kRounder) - int(bits_of(kRounder));
    const auto bytes = __builtin_convertvector(whole, Vec<std::int8_t, kFloats>);
    __builtin_memcpy(to + i / 4, &bytes, sizeof bytes);
    sums += whole;
  }
  const int sum = sum_across(sums)[0];
  Word* tail = to + Values / 4;
  tail[kRowScale] = bits_of(scale[0] * unit), tail[kRowCorrection] = -zero * sum, tail[kRowNegatedSum] = bits_of(-sum);
}

template <int Values>
void quantize_rows(const Operand& out, const Operand& x, int zero, Context& context) {
  constexpr int kWords = Values / 4 + kRowTailWords;
  const i64 groups = out.shape[1] / kWords;
  context.parallel_ranges(out.shape[0] * groups, 2 * Values, [&](i64 begin, i64 end) {
    static constexpr float kZeros[Values] = {};
    for (i64 row = begin / groups, group = begin % groups; begin < end; ++begin) {
      const float* from = group * Values < x.shape[1] ? x.as<float>() + row * x.strides[0] + group * Values : kZeros;
      quantize_group<Values>(out.as<Word>() + begin * kWords, from, zero);
      if (++group == groups) group = 0, ++row;
    }
  });
}

}  // namespace

// out [rows, words] <- x [rows, K]; format
void quantize_groups(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1];
  const BlockFormat* format = block_format(WeightFormat(step.integer(0)));
  if (!format || !out || x.rank != 2 || x.dtype != DType::f32 || x.strides[1] != 1 || x.shape[1] % format->values ||
      !out.fits_densely(DType::i32, x.shape[0], sizes_of(WeightFormat(step.integer(0)), x.shape[1]).row_words)) {
    return context.malformed();
  }
  (format->codes.group == 16 ? quantize_rows<16> : quantize_rows<32>)(out, x, format->zero, context);
}

}  // namespace opserve::ISA
