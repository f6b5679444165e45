// Rounds activations to bytes, for a product with blocks of quantized weights. Every instruction set agrees.
#include "blocks.h"
#include "rounding.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;
// A group has an outlier if its scale is over 4 times the geometric mean of its row's. About 1 in 20 does.
constexpr int kOutlierExponent = 2;

template <int Values>
struct Group {
  static constexpr int kVectors = Values / kFloats, kScale = Values / 4 + kRowScale;
  static constexpr int kLayerWords = Values / 4 + kRowTailWords;

  INLINE static void quantize(Word* to, const float* x, int zero) {
    I32 largest = largest_of(x);
    float unit = 1, copy[Values];
    if (!is_ordinary(largest[0])) [[unlikely]] {
      unit = make_ordinary(copy, x, Values), x = copy, largest = largest_of(copy);
    }
    const F32 scale = F32(largest) * (1.f / 127), factor = inverse(scale);
    F32 steps[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) steps[v] = load(x + v * kFloats) * factor;
    take_layer(to, steps, scale[0] * unit, zero);
    UNROLL for (F32& rest : steps) rest *= 254;
    take_layer(to + kLayerWords, steps, scale[0] * unit / 254, zero);
  }

 private:
  INLINE static I32 largest_of(const float* x) {
    I32 largest = {};
    UNROLL for (int v = 0; v < kVectors; ++v) largest = max(largest, magnitude_bits(load(x + v * kFloats)));
    return max_across(largest);
  }

  // Leaves in `steps` what rounding them left out.
  INLINE static void take_layer(Word* to, F32 (&steps)[kVectors], float scale, int zero) {
    I32 sums = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 rounded = steps[v] + kRounder;
      const I32 whole = I32(rounded) - int(bits_of(kRounder));
      const auto bytes = __builtin_convertvector(whole, Vec<std::int8_t, kFloats>);
      __builtin_memcpy(to + v * kFloats / 4, &bytes, sizeof bytes);
      sums += whole, steps[v] -= rounded - kRounder;
    }
    const int sum = sum_across(sums)[0];
    Word* tail = to + Values / 4;
    tail[kRowScale] = bits_of(scale), tail[kRowCorrection] = -zero * sum, tail[kRowNegatedSum] = bits_of(-sum);
  }
};

template <int Values>
void quantize_row(Word* to, i64 words, const float* x, i64 depth, int zero) {
  using G = Group<Values>;
  Word* const end = to + depth / Values * 2 * G::kLayerWords;
  __builtin_memset(end, 0, (to + words - end) * sizeof(Word));
  // A float's bits are nearly its logarithm.
  i64 logarithms = 0, counted = 0;
  for (Word* group = to; group < end; group += 2 * G::kLayerWords, x += Values) {
    G::quantize(group, x, zero);
    logarithms += group[G::kScale], counted += group[G::kScale] != 0;
  }
  const i64 most = logarithms / greater<i64>(counted, 1) + (kOutlierExponent << 23);
  for (Word* group = to; group < end; group += 2 * G::kLayerWords) {
    if (const Word scale = group[G::kScale]; scale <= most || scale >= kInfinityBits) {
      __builtin_memset(group + G::kLayerWords, 0, G::kLayerWords * sizeof(Word));
    }
  }
}

}  // namespace

// out [rows, words] <- x [rows, K]; format
void quantize_groups(const Step& step, Context& context) {
  const Operand &out = step[0], &x = step[1];
  const BlockFormat* format = block_format(WeightFormat(step.integer(0)));
  if (!format || !out || x.rank != 2 || x.dtype != DType::f32 || x.strides[1] != 1) return context.malformed();
  const i64 depth = x.shape[1], words = sizes_of(WeightFormat(step.integer(0)), depth).row_words;
  if (depth % format->values || !out.fits_densely(DType::i32, x.shape[0], words)) return context.malformed();
  const auto quantize = format->codes.group == 16 ? quantize_row<16> : quantize_row<32>;
  context.parallel_ranges(x.shape[0], 2 * depth, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      quantize(out.as<Word>() + row * words, words, x.as<float>() + row * x.strides[0], depth, format->zero);
    }
  });
}

}  // namespace opserve::ISA
