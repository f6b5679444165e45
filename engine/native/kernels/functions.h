// Exponentials, logarithms, sines and activations on vectors. float32 uses polynomials; float64 calls libm for all but
// the exponential.
#pragma once

#include "simd.h"

namespace opserve::ISA {

constexpr double kLog2E = 1.4426950408889634, kSqrtHalf = 0.7071067811865476, kSqrtTwoOverPi = 0.7978845608028654;

// The highest power's factor comes first.
template <class V, class... Terms>
INLINE V polynomial(V x, Lane<V> first, Terms... rest) {
  V result = splat(first);
  ((result = fma(result, x, splat(Lane<V>(rest)))), ...);
  return result;
}

template <class V>
INLINE V abs(V x) {
  using Bits = decltype(x < x);
  return V(Bits(x) & ~Bits(splat(Lane<V>(-0.0))));
}

template <class V>
INLINE V with_sign_of(V sign, V magnitude) {
  using Bits = decltype(sign < sign);
  return V(Bits(magnitude) | (Bits(sign) & Bits(splat(Lane<V>(-0.0)))));
}

INLINE F32 sqrt(F32 x) {
  return each_lane([](float lane) INLINED { return __builtin_sqrtf(lane); }, x);
}
INLINE F64 sqrt(F64 x) {
  return each_lane([](double lane) INLINED { return __builtin_sqrt(lane); }, x);
}

// Scales by 2^n in two halves, so that results near the ends of the range come out right.
template <class V>
INLINE V times_power_of_two(V x, V shifted, V magic) {
  using Bits = decltype(x < x);
  using Unsigned = Vec<std::make_unsigned_t<Lane<Bits>>>;
  constexpr int mantissa = sizeof(Lane<V>) == 4 ? 23 : 52, bias = sizeof(Lane<V>) == 4 ? 127 : 1023;
  const Unsigned n = Unsigned(shifted) - Unsigned(magic), half = Unsigned(Bits(n) >> 1);
  return x * V((half + bias) << mantissa) * V((n - half + bias) << mantissa);
}

INLINE F32 exp(F32 x) {
  const F32 clamped = min(splat(89.f), max(splat(-104.f), x)), magic = splat(12582912.f);
  const F32 shifted = fma(clamped, splat(float(kLog2E)), magic), n = shifted - magic;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const F32 r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), clamped));
  const F32 series = polynomial(r, 1.f / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, .5, 1, 1);
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(-1, series, n);
#else
  return times_power_of_two(series, shifted, magic);
#endif
}

INLINE F64 exp(F64 x) {
  const F64 clamped = min(splat(710.), max(splat(-746.), x)), magic = splat(6755399441055744.);
  const F64 shifted = fma(clamped, splat(kLog2E), magic), n = shifted - magic;
  const F64 r = fma(n, splat(-1.9082149292705877e-10), fma(n, splat(-0.6931471803691238), clamped));
  const F64 series = polynomial(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                                1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, .5, 1, 1);
  return times_power_of_two(series, shifted, magic);
}

// For weights, x <= 0: the error is relative to 1, not to the result, which saves half the instructions.
INLINE F32 exp_weight(F32 x) {
#ifdef __AVX512F__
  return exp2(x * float(kLog2E));
#else
  // As in `exp2`, but with no upper bound, and with log2(e) in the polynomial's terms. -88 has the exponent of a zero.
  const F32 clamped = max(splat(-88.f), x), magic = splat(12582912.f + 127);
  const F32 shifted = fma(clamped, splat(float(kLog2E)), magic),
            r = fma(shifted - magic, splat(-0.693147181f), clamped);
  return polynomial(r, 0.00829032415f, 0.0418979524f, 0.166676362f, 0.499991494f, 0.999999708f, 1) *
         F32(Vec<std::uint32_t>(shifted) << 23);
#endif
}
INLINE F64 exp_weight(F64 x) { return exp(x); }

// log(1 + f) + n log(2), for 1 + f between the roots of 1/2 and 2, from the series of 2 atanh(f / (2 + f)).
INLINE F32 log_of_parts(F32 f, F32 n) {
  const F32 s = f / (2 + f), square = s * s, series = square * polynomial(square, 2.f / 9, 2. / 7, 2. / 5, 2. / 3);
  return fma(n, splat(0.693145752f), fma(s, series - f, n * 1.42860677e-6f) + f);
}

INLINE F32 log(F32 x) {
  using Bits = decltype(x < x);
  const Bits subnormal = x < 0x1p-126f, bits = Bits(abs(subnormal ? x * 0x1p24f : x));
  const Bits exponent = (bits - Bits(splat(float(kSqrtHalf)))) >> 23;
  const F32 result =
      log_of_parts(F32(bits - exponent * (1 << 23)) - 1, __builtin_convertvector(exponent - (subnormal & 24), F32));
  const F32 special = x == 0 ? splat(-kInfinity<float>) : x < 0 ? splat(__builtin_nanf("")) : x;
  return (x > 0) & (x < kInfinity<float>) ? result : special;
}
INLINE F64 log(F64 x) {
  return each_lane([](double lane) { return __builtin_log(lane); }, x);
}

INLINE F32 softplus(F32 x) {
  const F32 rest = exp(-abs(x));
  const auto halved = rest > float(1 / kSqrtHalf - 1);
  return max(F32{}, x) + log_of_parts(halved ? (rest - 1) / 2 : rest, halved ? splat(1.f) : F32{});
}
INLINE F64 softplus(F64 x) {
  return max(F64{}, x) + each_lane([](double lane) { return __builtin_log1p(__builtin_exp(lane)); }, -abs(x));
}

// The sine or the cosine, as the sine of the distance from its nearest zero. float64 keeps that distance's digits.
template <bool Cosine>
INLINE F32 sinusoid(F32 x) {
  auto in_doubles = [](F64 angle) INLINED {
    const F64 magic = splat(6755399441055744.);
    const F64 shifted = fma(angle, splat(0.3183098861837907), splat(Cosine ? .5 : 0)) + magic;
    // Pi in two parts, the first short enough for its product with `turns` to be exact.
    const F64 turns = shifted - magic - (Cosine ? .5 : 0);
    const F64 r = fma(turns, splat(-1.984187159361081e-9), fma(turns, splat(-0x1.921fb54p1), angle));
    const F64 sine =
        r * polynomial(r * r, 1. / 6227020800, -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1);
    return (I64(shifted) & 1) != 0 ? -sine : sine;
  };
  const F32 near = floats_of(in_doubles(doubles_of<0>(x)), in_doubles(doubles_of<1>(x)));
  constexpr float kFar = 0x1p20f;
  if (max_across(abs(x) > kFar ? splat(1.f) : F32{})[0] == 0) return near;
  const F32 far = each_lane([](float lane) { return Cosine ? __builtin_cosf(lane) : __builtin_sinf(lane); }, x);
  return abs(x) > kFar ? far : near;
}
template <bool Cosine>
INLINE F64 sinusoid(F64 x) {
  return each_lane([](double lane) { return Cosine ? __builtin_cos(lane) : __builtin_sin(lane); }, x);
}

template <class V>
INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

INLINE F32 tanh(F32 x) {
  const F32 size = abs(x), square = x * x;
  const F32 odd = polynomial(square, -0.00570493353f, 0.0206390415f, -0.0537397017f, 0.13331442f, -0.333332819f);
  const F32 far = 1 - 2 / (1 + exp2(min(splat(20.f), size) * float(2 * kLog2E)));
  return with_sign_of(x, size < 0.625f ? fma(size * square, odd, size) : far);
}
INLINE F64 tanh(F64 x) {
  return each_lane([](double lane) { return __builtin_tanh(lane); }, x);
}

// The normal distribution's mass above x, for x from 0 to 12, as 2 to a polynomial. x times it is off by under 2e-7.
INLINE F32 normal_tail(F32 x) {
  return exp2(
      polynomial(x, 2.365475e-05f, -0.00068764606f, 0.00781844559f, -0.0530209258f, -0.459045416f, -1.15112109f, -1));
}

INLINE F32 normal_cdf(F32 x) {
  const F32 tail = normal_tail(min(splat(12.f), abs(x)));
  return x < 0 ? tail : 1 - tail;
}
INLINE F64 normal_cdf(F64 x) {
  return each_lane([](double lane) { return 0.5 * __builtin_erfc(-lane * kSqrtHalf); }, x);
}

INLINE F32 erf(F32 x) {
  const F32 size = abs(x), far = 1 - 2 * normal_tail(min(splat(12.f), size * float(1 / kSqrtHalf)));
  const F32 odd =
      polynomial(x * x, -0.000609031766f, 0.00501195511f, -0.0267789041f, 0.112821407f, -0.376125233f, 1.12837915f);
  return with_sign_of(x, size < 0.9f ? size * odd : far);
}
INLINE F64 erf(F64 x) {
  return each_lane([](double lane) { return __builtin_erf(lane); }, x);
}

INLINE F32 gelu(F32 x) {
  const F32 size = min(splat(12.f), abs(x));
  return fma(-size, normal_tail(size), max(F32{}, x));
}
INLINE F64 gelu(F64 x) { return max(splat(-64.), x) * normal_cdf(x); }

template <class V>
INLINE V gelu_slope(V x) {
  using T = Lane<V>;
  const V held = min(splat(T(64)), max(splat(T(-64)), x));
  return fma(held * T(kSqrtTwoOverPi / 2), exp(held * held * T(-0.5)), normal_cdf(x));
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class V>
INLINE V gelu_tanh_gate(V x) {
  return sigmoid(x * polynomial(x * x, Lane<V>(2 * kSqrtTwoOverPi * 0.044715), 2 * kSqrtTwoOverPi));
}

template <class V>
INLINE V gelu_tanh(V x) {
  return max(splat(Lane<V>(-64)), x) * gelu_tanh_gate(x);
}

template <class V>
INLINE V gelu_tanh_slope(V x) {
  using T = Lane<V>;
  const V held = min(splat(T(64)), max(splat(T(-64)), x)), gate = gelu_tanh_gate(held);
  const V inner = polynomial(held * held, T(6 * kSqrtTwoOverPi * 0.044715), 2 * kSqrtTwoOverPi);
  return fma(held * gate * (1 - gate), inner, gate);
}

}  // namespace opserve::ISA
