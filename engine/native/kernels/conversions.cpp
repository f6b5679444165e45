// Rows of any dtype to and from the three that kernels compute in.
#include "halves.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

// A caller's byte may be anything, which C++'s bool does not allow.
struct Flag {
  std::uint8_t byte;

  INLINE int value() const { return byte != 0; }
};

template <class To, class From>
INLINE To convert(From x) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(x.value());
  } else if constexpr (std::is_same_v<To, Flag>) {
    return {x != 0};
  } else if constexpr (std::is_class_v<To>) {
    return To::of(float(x));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return To(x != x ? 0 : x >= 0x1p63f ? INT64_MAX : x <= -0x1p63f ? INT64_MIN : i64(x));
  } else {
    return To(x);
  }
}

template <class Body>
INLINE void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f32: return body(float());
    case DType::f64: return body(double());
    case DType::f16: return body(Half());
    case DType::bf16: return body(BrainFloat());
    case DType::i8: return body(std::int8_t());
    case DType::i16: return body(std::int16_t());
    case DType::i32: return body(std::int32_t());
    case DType::i64: return body(i64());
    case DType::u8: return body(std::uint8_t());
    default: return body(Flag());
  }
}

template <class To, class From>
void convert_row(To* __restrict to, i64 to_stride, const From* __restrict from, i64 from_stride, i64 count) {
  i64 i = 0;
  if (to_stride == 1 && from_stride == 0) {
    for (const To value = convert<To>(read(from)); i < count; ++i) to[i] = value;
  } else if (to_stride == 1 && from_stride == 1) {
    if constexpr (std::is_same_v<To, float> && std::is_same_v<From, Half>) {
      for (; i + kLanes<float> <= count; i += kLanes<float>) store(to + i, widen(from + i));
    }
#ifdef __F16C__
    if constexpr (std::is_same_v<To, Half> && std::is_same_v<From, float>) {
      for (; i + 8 <= count; i += 8) narrow_eight_floats(from + i, to + i);
    }
#endif
    for (; i < count; ++i) to[i] = convert<To>(read(from + i));
  } else {
    for (; i < count; ++i) to[i * to_stride] = convert<To>(read(from + i * from_stride));
  }
}

}  // namespace

template <class T>
void load_row(T* to, const char* from, DType dtype, i64 stride, i64 count) {
  with_element_type(dtype, [&]<class E>(E) { convert_row(to, 1, reinterpret_cast<const E*>(from), stride, count); });
}

template <class T>
void store_row(char* to, DType dtype, i64 stride, const T* from, i64 count) {
  with_element_type(dtype, [&]<class E>(E) { convert_row(reinterpret_cast<E*>(to), stride, from, 1, count); });
}

template void load_row(float*, const char*, DType, i64, i64);
template void load_row(double*, const char*, DType, i64, i64);
template void load_row(i64*, const char*, DType, i64, i64);
template void store_row(char*, DType, i64, const float*, i64);
template void store_row(char*, DType, i64, const double*, i64);
template void store_row(char*, DType, i64, const i64*, i64);

}  // namespace opserve::ISA
