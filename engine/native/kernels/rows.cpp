// The elementwise functions.
#include "rows.h"

#include "functions.h"

namespace opserve::ISA {
namespace {

using u64 = std::uint64_t;

template <class V>
INLINE V fastest_gelu(V x) {
  return gelu(x);
}

#ifdef __AVX512F__
// A vector is a table of 16 numbers that one instruction looks up. So the normal distribution's mass above |x| comes in
// pieces, each a short polynomial around a multiple of 1 / kPerUnit, and the last is zero. The result is off by under
// 2e-7, as that of `gelu` is, in three fifths of the time.
INLINE F32 fastest_gelu(F32 x) {
  constexpr float kPerUnit = 2.625f, kRounder = 0x1.8p23f;
  static constexpr F32 kTerms[] = {
      {-0.0037713675f, -0.016668677f, -0.022759844f, -0.016682222f, -0.005418614f, 0.0031658278f, 0.00615082f,
       0.005192736f, 0.0030714783f, 0.0014082176f, 0.00052103976f, 0.00015883656f, 4.0387073e-05f, 8.633981e-06f,
       1.5604684e-06f, 0},
      {0.066937685f, 0.052562155f, 0.020881785f, -0.010349123f, -0.027267253f, -0.028344048f, -0.020596549f,
       -0.011653607f, -0.005349403f, -0.0020333503f, -0.00064760546f, -0.00017412413f, -3.972559e-05f, -7.718322e-06f,
       -1.2805173e-06f, 0},
      {-1.7002007e-05f, 0.07066841f, 0.11368903f, 0.11864457f, 0.09519154f, 0.06192873f, 0.033452407f, 0.015194823f,
       0.005847547f, 0.0019159034f, 0.0005362109f, 0.00012849481f, 2.6410651e-05f, 4.6621712e-06f, 7.075478e-07f, 0},
      {-0.39894217f, -0.37101668f, -0.29843965f, -0.20763177f, -0.12494054f, -0.06502534f, -0.029270368f, -0.011395564f,
       -0.0038370783f, -0.0011174208f, -0.00028143462f, -6.130208e-05f, -1.1547855e-05f, -1.8812491e-06f,
       -2.6503267e-07f, 0},
      {0.5f, 0.3516193f, 0.22305843f, 0.12654896f, 0.06377815f, 0.028405512f, 0.011135488f, 0.0038303803f,
       0.0011533109f, 0.0003033837f, 6.961753e-05f, 1.391856e-05f, 2.422079e-06f, 3.665618e-07f, 4.821465e-08f, 0}};
  const F32 size = min(splat(15 / kPerUnit), abs(x)), piece = fma(size, splat(kPerUnit), splat(kRounder));
  const F32 offset = fma(piece - kRounder, splat(-1 / kPerUnit), size);
  auto term = [&](int index) INLINED { return F32(_mm512_maskz_permutexvar_ps(-1, __m512i(piece), kTerms[index])); };
  F32 tail = term(0);
  UNROLL for (int index = 1; index < 5; ++index) tail = fma(tail, offset, term(index));
  return fma(-size, tail, max(F32{}, x));
}
#endif

// `quantize_linear` to the 256 whole numbers from `Lowest` on, and then `dequantize_linear`, with the same bits.
template <int Lowest, class V>
INLINE V through_bytes(V x, V scale, V zero_point) {
  constexpr Lane<V> kRounder = sizeof(Lane<V>) == 4 ? 0x1.8p23 : 0x1.8p52;
  const V steps = x / scale + kRounder - kRounder + zero_point;
  return ((steps == steps ? min(V{} + (Lowest + 255), max(V{} + Lowest, steps)) : V{}) - zero_point) * scale;
}

// A row function from a lambda on one, two or three vectors.
template <class T, class Function>
RowFunction<T> on_vectors(Function) {
  return [](const RowArguments<T>& row) {
    using V = Vec<T>;
    T* out = row.out;
    const T *a = row.in[0], *b = row.in[1], *c = row.in[2];
    sweep<T>(row.count, [&](auto at) INLINED {
      if constexpr (std::is_invocable_v<Function, V>) {
        at.put(out, Function()(at.get(a)));
      } else if constexpr (std::is_invocable_v<Function, V, V>) {
        at.put(out, Function()(at.get(a), at.get(b)));
      } else {
        at.put(out, Function()(at.get(a), at.get(b), at.get(c)));
      }
    });
  };
}

// A row function from a lambda on one or two numbers, or on two and the row.
template <class T, class Function>
RowFunction<T> on_numbers(Function) {
  return [](const RowArguments<T>& row) {
    T* out = row.out;
    const T *a = row.in[0], *b = row.in[1] ? row.in[1] : a;
    for (i64 i = 0, count = row.count; i < count; ++i) {
      if constexpr (std::is_invocable_v<Function, T>) {
        out[i] = Function()(read(a + i));
      } else if constexpr (std::is_invocable_v<Function, T, T>) {
        out[i] = Function()(read(a + i), read(b + i));
      } else {
        out[i] = Function()(read(a + i), read(b + i), row);
      }
    }
  };
}

#define LIBM(name, ...) (sizeof(T) == 4 ? T(__builtin_##name##f(__VA_ARGS__)) : T(__builtin_##name(__VA_ARGS__)))

template <class T>
RowFunction<T> float_function(MapFunction function) {
  using V = Vec<T>;
  switch (function) {
    using enum MapFunction;
    case neg: return on_vectors<T>([](V x) { return -x; });
    case abs: return on_vectors<T>([](V x) { return ISA::abs(x); });
    case add: return on_vectors<T>([](V a, V b) { return a + b; });
    case sub: return on_vectors<T>([](V a, V b) { return a - b; });
    case mul: return on_vectors<T>([](V a, V b) { return a * b; });
    case div: return on_vectors<T>([](V a, V b) { return a / b; });
    case sqrt: return on_vectors<T>([](V x) { return ISA::sqrt(x); });
    case exp: return on_vectors<T>([](V x) { return ISA::exp(x); });
    case log: return on_vectors<T>([](V x) { return ISA::log(x); });
    case softplus: return on_vectors<T>([](V x) { return ISA::softplus(x); });
    case sin: return on_vectors<T>([](V x) { return sinusoid<false>(x); });
    case cos: return on_vectors<T>([](V x) { return sinusoid<true>(x); });
    case erf: return on_vectors<T>([](V x) { return ISA::erf(x); });
    case tanh: return on_vectors<T>([](V x) { return ISA::tanh(x); });
    case sigmoid: return on_vectors<T>([](V x) { return ISA::sigmoid(x); });
    case swish: return on_vectors<T>([](V x) { return ISA::max(splat(T(-1000)), x) * ISA::sigmoid(x); });
    case relu6: return on_vectors<T>([](V x) { return rectified(x, 6); });
    case hard_swish: return on_vectors<T>([](V x) { return x * rectified(fma(x, splat(T(1) / 6), splat(T(0.5))), 1); });
    case prelu: return on_vectors<T>([](V x, V slope) { return x < 0 ? x * slope : x; });
    case through_uint8: return on_vectors<T>([](V x, V scale, V zero) { return through_bytes<0>(x, scale, zero); });
    case through_int8: return on_vectors<T>([](V x, V scale, V zero) { return through_bytes<-128>(x, scale, zero); });
    case gelu: return on_vectors<T>([](V x) { return fastest_gelu(x); });
    case gelu_tanh: return on_vectors<T>([](V x) { return ISA::gelu_tanh(x); });
    case gelu_backward: return on_vectors<T>([](V x, V grad) { return gelu_slope(x) * grad; });
    case gelu_tanh_backward: return on_vectors<T>([](V x, V grad) { return gelu_tanh_slope(x) * grad; });
    case floor: return on_numbers<T>([](T x) { return LIBM(floor, x); });
    case ceil: return on_numbers<T>([](T x) { return LIBM(ceil, x); });
    case round: return on_numbers<T>([](T x) { return LIBM(nearbyint, x); });
    case pow: return on_numbers<T>([](T a, T b) { return LIBM(pow, a, b); });
    case fmod: return on_numbers<T>([](T a, T b) { return LIBM(fmod, a, b); });
    case mod:
      return on_numbers<T>([](T a, T b) {
        const T rest = LIBM(fmod, a, b);
        return rest == 0 ? LIBM(copysign, 0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
      });
    default: return nullptr;
  }
}

// Whether a / b can be left to the processor, which traps on a zero and on the lowest integer over -1.
bool divides_plainly(i64 b, const RowArguments<i64>& row) {
  if (b == 0) row.context->refuse("an integer was divided by zero");
  return b != 0 && b != -1;
}

i64 integer_power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent; exponent /= 2, square *= square) result *= exponent % 2 ? square : 1;
  return result;
}

// Integers wrap around, which in C++ takes unsigned arithmetic.
RowFunction<i64> integer_function(MapFunction function) {
  using U = Vec<u64>;
  using Row = const RowArguments<i64>&;
  switch (function) {
    using enum MapFunction;
    case neg: return on_vectors<i64>([](I64 x) { return I64(-U(x)); });
    case abs: return on_vectors<i64>([](I64 x) { return x < 0 ? I64(-U(x)) : x; });
    case add: return on_vectors<i64>([](I64 a, I64 b) { return I64(U(a) + U(b)); });
    case sub: return on_vectors<i64>([](I64 a, I64 b) { return I64(U(a) - U(b)); });
    case mul: return on_vectors<i64>([](I64 a, I64 b) { return I64(U(a) * U(b)); });
    case pow: return on_numbers<i64>([](i64 a, i64 b) { return integer_power(a, b); });
    case div:
      return on_numbers<i64>([](i64 a, i64 b, Row row) { return divides_plainly(b, row) ? a / b : i64(-u64(a)); });
    case fmod: return on_numbers<i64>([](i64 a, i64 b, Row row) { return divides_plainly(b, row) ? a % b : 0; });
    case mod:
      return on_numbers<i64>([](i64 a, i64 b, Row row) {
        const i64 rest = divides_plainly(b, row) ? a % b : 0;
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
      });
    case checked_index:
      return on_numbers<i64>([](i64 index, i64, Row row) {
        if (index < -row.size || index >= row.size) row.context->refuse(kIndexOutOfRange, index, row.size);
        return index < 0 ? index + row.size : index;
      });
    default: return nullptr;
  }
}

}  // namespace

template <class T>
RowFunction<T> row_function(MapFunction function) {
  using V = Vec<T>;
  switch (function) {
    using enum MapFunction;
    case cast: return on_vectors<T>([](V x) { return x; });
    case sign: return on_vectors<T>([](V x) { return x > 0 ? V{} + 1 : x < 0 ? V{} - 1 : x; });
    case relu: return on_vectors<T>([](V x) { return ISA::max(V{}, x); });
    case max: return on_vectors<T>([](V a, V b) { return max_keeping_nan(a, b); });
    case min: return on_vectors<T>([](V a, V b) { return a != a ? a : ISA::min(a, b); });
    case equal: return on_vectors<T>([](V a, V b) { return a == b ? V{} + 1 : V{}; });
    case less: return on_vectors<T>([](V a, V b) { return a < b ? V{} + 1 : V{}; });
    case less_or_equal: return on_vectors<T>([](V a, V b) { return a <= b ? V{} + 1 : V{}; });
    case where: return on_vectors<T>([](V condition, V a, V b) { return condition != 0 ? a : b; });
    case checked_mask:
      return on_numbers<T>([](T x, T, const RowArguments<T>& row) {
        if (x != 0 && x != 1) row.context->refuse("mask must hold only 0 and 1, but has another value");
        return x;
      });
    default:
      if constexpr (std::is_integral_v<T>) {
        return integer_function(function);
      } else {
        return float_function<T>(function);
      }
  }
}

template RowFunction<float> row_function<float>(MapFunction);
template RowFunction<double> row_function<double>(MapFunction);
template RowFunction<i64> row_function<i64>(MapFunction);

}  // namespace opserve::ISA
