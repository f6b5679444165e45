// Vectors of the instruction set being compiled, on GCC's and Clang's vector extensions. All intrinsics are here.
#pragma once

#include <type_traits>  // types alone: no code from the standard library may land in these objects
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../step.h"

#define UNROLL _Pragma("GCC unroll 16")
#define INLINED __attribute__((always_inline))

namespace opserve::ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

constexpr int kCacheLine = 64;

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::type;
using F32 = Vec<float>;
using F64 = Vec<double>;
using I32 = Vec<std::int32_t>;
using I64 = Vec<i64>;
using U16 = Vec<std::uint16_t>;
using U32 = Vec<std::uint32_t>;

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr T kInfinity = T(__builtin_inf());
template <class T>
constexpr DType kDType = std::is_same_v<T, float>    ? DType::f32
                         : std::is_same_v<T, double> ? DType::f64
                                                     : DType::i64;

// Calls body(T()) for float or double.
template <class Body>
INLINE void with_float_type(DType dtype, Context& context, const Body& body) {
  dtype == DType::f32 ? body(float()) : dtype == DType::f64 ? body(double()) : context.malformed();
}

template <class T>
INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // unlike adding, this keeps -0 and so compiles to a plain broadcast
}

template <class T>
INLINE Vec<T> load(const T* from) {
  return read(reinterpret_cast<const Vec<T>*>(from));
}

template <class T>
INLINE void store(T* to, Vec<T> vector) {
  __builtin_memcpy(static_cast<void*>(to), &vector, sizeof vector);
}

// The first or the second half of the lanes. GCC would convert half of those at a time.
template <int Half>
INLINE F64 doubles_of(F32 x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(-1, _mm512_maskz_extractf32x8_ps(-1, x, Half));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, Half));
#else
  return F64{x[2 * Half], x[2 * Half + 1]};
#endif
}

INLINE F32 floats_of(F64 first, F64 second) {
  using Half = Vec<float, kVectorBytes / 2>;
  const Half low = __builtin_convertvector(first, Half), high = __builtin_convertvector(second, Half);
#if defined(__AVX512F__)
  return _mm512_maskz_insertf32x8(-1, _mm512_castps256_ps512(low), high, 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(high, low);
#else
  return F32{low[0], low[1], high[0], high[1]};
#endif
}

// 0, 1, 2... as integers of T's width.
template <class T>
INLINE auto lane_numbers() {
  decltype(Vec<T>{} < Vec<T>{}) numbers{};
  UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `count` lanes, from 0 to all of them. No memory past them is touched, and the other lanes load as zero.
template <class T>
INLINE Vec<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  const __mmask16 words = (1u << count * (sizeof(T) / 4)) - 1;
  return Vec<T>(_mm512_maskz_loadu_ps(words, from));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from),
                                   __m256i(lane_numbers<float>() < int(count * sizeof(T) / 4))));
#else
  Vec<T> vector{};
  UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) vector[lane] = read(from + lane);
  }
  return vector;
#endif
}

template <class T>
INLINE void store(T* to, Vec<T> vector, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * (sizeof(T) / 4)) - 1, __m512(vector));
#else
  // AVX2's masked store is slower than this on AMD's processors.
  if (count == kLanes<T>) return store(to, vector);
  UNROLL for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) to[lane] = vector[lane];
  }
#endif
}

// Reads and writes at one position of several rows, a whole vector or the rows' last lanes.
template <class T, bool Partial>
struct Position {
  i64 at;
  int count;

  INLINE Vec<T> get(const T* row) const { return Partial ? load(row + at, count) : load(row + at); }
  INLINE void put(T* row, Vec<T> vector) const { Partial ? store(row + at, vector, count) : store(row + at, vector); }
  // `vector`, with `filler` in the lanes past the end.
  INLINE Vec<T> trim(Vec<T> vector, T filler = 0) const {
    return Partial ? (lane_numbers<T>() < count ? vector : splat(filler)) : vector;
  }
};

// Calls body(position) across `count` elements. The last ones take the same instructions, and so get the same bits.
template <class T, class Body>
INLINE void sweep(i64 count, const Body& body) {
  i64 at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) body(Position<T, false>{at, kLanes<T>});
  if (at < count) body(Position<T, true>{at, int(count - at)});
}

INLINE F32 fma(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE F64 fma(F64 a, F64 b, F64 c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// As x86 has them: `b` if either is NaN.
template <class V>
INLINE V max(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, F32>) return _mm512_maskz_max_ps(-1, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, F32>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
INLINE V min(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, F32>) return _mm512_maskz_min_ps(-1, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, F32>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
INLINE V max_keeping_nan(V a, V b) {
  return a != a ? a : max(a, b);
}

// x held within 0 and `ceiling`. A NaN stays.
template <class V>
INLINE V rectified(V x, Lane<V> ceiling) {
  return min(splat(ceiling), max(V{}, x));
}

template <class V, class Function, class... More>
INLINE V each_lane(const Function& function, V vector, More... more) {
  UNROLL for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) vector[lane] = function(vector[lane], more[lane]...);
  return vector;
}

// Lane i of the result is lane Pick(i) of `a` followed by `b`.
template <auto Pick, class V>
INLINE V shuffle(V a, V b) {
  return [&]<int... Lanes>(std::integer_sequence<int, Lanes...>) INLINED {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(Lanes)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pick(Lanes)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(Lane<V>)>());
}

// Combines all lanes, and leaves the result in every one.
template <class V, class Combine, int Distance = kLanes<Lane<V>> / 2>
INLINE V across(V vector, const Combine& combine) {
  if constexpr (Distance == 0) {
    return vector;
  } else {
    constexpr auto partner = [](int lane) { return lane ^ Distance; };
    return across<V, Combine, Distance / 2>(combine(vector, shuffle<partner>(vector, vector)), combine);
  }
}

template <class V>
INLINE V sum_across(V vector) {
  return across(vector, [](V a, V b) INLINED { return a + b; });
}

template <class V>
INLINE V max_across(V vector) {
  return across(vector, [](V a, V b) INLINED { return max(a, b); });
}

// Swaps the off-diagonal blocks of `Size` lanes between two rows: one stage of a transpose.
template <int Size, class V>
INLINE void exchange(V& upper, V& lower) {
  constexpr int lanes = kLanes<Lane<V>>;
  constexpr auto first = [](int lane) { return lane & Size ? lanes + lane - Size : lane; };
  constexpr auto second = [](int lane) { return lane & Size ? lanes + lane : lane + Size; };
  const V a = upper, b = lower;
  upper = shuffle<first>(a, b);
  lower = shuffle<second>(a, b);
}

template <class V, int Size = kLanes<Lane<V>> / 2>
INLINE void transpose(V* rows) {
  if constexpr (Size > 0) {
    UNROLL for (int row = 0; row < kLanes<Lane<V>>; ++row) {
      if (!(row & Size)) exchange<Size>(rows[row], rows[row + Size]);
    }
    transpose<V, Size / 2>(rows);
  }
}

// Lane i of the result combines the lanes of rows[i], at about three instructions a row. The rows are overwritten.
template <class V, class Combine, int Size = kLanes<Lane<V>> / 2>
INLINE V across_each(V* rows, const Combine& combine) {
  if constexpr (Size == 0) {
    return rows[0];
  } else {
    UNROLL for (int row = 0; row < Size; ++row) {
      exchange<Size>(rows[row], rows[row + Size]);
      rows[row] = combine(rows[row], rows[row + Size]);
    }
    return across_each<V, Combine, Size / 2>(rows, combine);
  }
}

template <class V>
INLINE V sum_each(V* rows) {
  return across_each(rows, [](V a, V b) INLINED { return a + b; });
}

template <class V>
INLINE V max_each(V* rows) {
  return across_each(rows, [](V a, V b) INLINED { return max(a, b); });
}

// 2^x to within 1e-7 of its value. Exactly 1 at 0, and 0 at -Inf.
INLINE F32 exp2(F32 x) {
#ifdef __AVX512F__
  const F32 f = _mm512_maskz_reduce_ps(-1, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  constexpr float terms[] = {0.0018671459f, 0.00901699679f, 0.0557999371f, 0.240164444f, 0.693151312f, 1};
#else
  // Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits, here with the exponent's bias.
  const F32 clamped = min(splat(128.f), max(splat(-127.f), x)), shifted = clamped + (12582912.f + 127);
  const F32 f = clamped - (shifted - (12582912.f + 127));
  constexpr float terms[] = {0.00132647423f, 0.00967151798f, 0.0555073376f, 0.24022242f, 0.693146978f, 1};
#endif
  F32 power = splat(terms[0]);
  UNROLL for (int term = 1; term < 6; ++term) power = fma(power, f, splat(terms[term]));
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(-1, power, x);
#else
  return power * F32(U32(shifted) << 23);
#endif
}

// In each 32-bit lane, the sum of two products of signed 16-bit numbers.
INLINE U32 multiply_pairs(U32 a, U32 b) {
#if defined(__AVX512F__)
  return U32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return U32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return U32(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const auto x = int16x8_t(a), y = int16x8_t(b);
  return U32(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return U32((I32(a << 16) >> 16) * (I32(b << 16) >> 16)) + U32((I32(a) >> 16) * (I32(b) >> 16));
#endif
}

// In each 16-bit lane, the sum of two products of an unsigned byte of `a` and a signed one of `b`. It must fit.
INLINE U16 multiply_bytes(U32 a, U32 b) {
#if defined(__AVX512F__)
  return U16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return U16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  using I16 = Vec<std::int16_t>;
  return (U16(a) & 0xff) * U16(I16(U16(b) << 8) >> 8) + (U16(a) >> 8) * U16(I16(b) >> 8);
#endif
}

// For each byte of `codes`, which must be under 16, that byte of the table. Every 16 bytes of `table` are the same.
INLINE U32 look_up_bytes(U32 table, U32 codes) {
#if defined(__AVX512F__)
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(__AVX2__)
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
#elif defined(__aarch64__)
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
#else
  const auto entries = Vec<std::uint8_t>(table);
  auto bytes = Vec<std::uint8_t>(codes);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = entries[bytes[i]];
  return U32(bytes);
#endif
}

// VNNI adds the same products to 32-bit sums. Only some processors have it, so it is in assembly, which needs no
// compiler flag. With AVX2 it has an encoding of its own.
#ifdef __AVX512F__
#define VNNI(name) name " %2, %1, %0"
#else
#define VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif
#ifdef __AVX2__
INLINE U32 dot_pairs(U32 sum, U32 a, U32 b) {
  asm volatile(VNNI("vpdpwssd") : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
INLINE U32 dot_bytes(U32 sum, U32 a, U32 b) {
  asm volatile(VNNI("vpdpbusd") : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
U32 dot_pairs(U32 sum, U32 a, U32 b), dot_bytes(U32 sum, U32 a, U32 b);  // never called
#endif

// Arm's dot product differs in two ways. Both operands' bytes are signed, and the second is one word of a vector, so
// one load of activations serves four words.
#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kSignedDots = true;
struct OneLane {
  U32 words;
  int lane;  // a constant, once the loops are unrolled
};
INLINE OneLane dot_operand(const std::uint32_t* words, int word) { return {load(words + word / 4 * 4), word % 4}; }
INLINE U32 dot_bytes(U32 sum, U32 a, OneLane b) {
#define SDOT(lane) U32(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b.words), lane))
  return b.lane == 0 ? SDOT(0) : b.lane == 1 ? SDOT(1) : b.lane == 2 ? SDOT(2) : SDOT(3);
}
#else
constexpr bool kSignedDots = false;
INLINE U32 dot_operand(const std::uint32_t* words, int word) { return splat(words[word]); }
#endif

// A lane for each 16-bit word at `from`.
INLINE U32 load_zero_extended(const void* from) {
  const auto words = read(static_cast<const Vec<std::uint16_t, kVectorBytes / 2>*>(from));
#if defined(__AVX512F__)
  return U32(_mm512_maskz_cvtepu16_epi32(-1, __m256i(words)));
#elif defined(__AVX2__)
  return U32(_mm256_cvtepu16_epi32(__m128i(words)));
#else
  return __builtin_convertvector(words, U32);
#endif
}

// A lane for each signed byte at `from`.
INLINE I32 load_signed_bytes(const void* from) {
#if defined(__AVX512F__)
  return I32(_mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(static_cast<const __m128i_u*>(from))));
#elif defined(__AVX2__)
  return I32(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i_u*>(from))));
#else
  return __builtin_convertvector(read(static_cast<const Vec<std::int8_t, kVectorBytes / 4>*>(from)), I32);
#endif
}

#if defined(__F16C__) || defined(__aarch64__)
INLINE F32 load_float16(const void* from) {
  const auto words = read(static_cast<const Vec<std::uint16_t, kVectorBytes / 2>*>(from));
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, __m256i(words));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(words));
#else
  return vcvt_f32_f16(float16x4_t(words));
#endif
}
#endif

#ifdef __F16C__
INLINE void narrow_eight_floats(const float* from, void* to) {
  _mm_storeu_si128(static_cast<__m128i_u*>(to), _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
}
#endif

// While it lives, results below the normal range become zero. On x86 each would otherwise cost a hundred cycles, and
// the weights of a sharp softmax are full of them.
class [[maybe_unused]] FlushTinyResults {
#ifdef __x86_64__
 public:
  INLINE FlushTinyResults() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  INLINE ~FlushTinyResults() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

// Hands out pieces of a task's scratch memory. With none it only measures.
class BumpAllocator {
 public:
  INLINE explicit BumpAllocator(char* memory = nullptr) : memory_(memory) {}
  template <class T>
  INLINE T* take(i64 count) {
    T* piece = memory_ ? reinterpret_cast<T*>(memory_ + bytes) : nullptr;
    bytes += round_up(count * sizeof(T), kCacheLine);
    return piece;
  }
  i64 bytes = 0;

 private:
  char* memory_;
};

}  // namespace opserve::ISA
