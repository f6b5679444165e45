// What a kernel is given. Every instruction set's objects include this, so each function here is inlined by force or
// defined elsewhere: the linker could otherwise hand one set's copy to all of them.
#pragma once

#include <cstdint>

#include "formats.h"

#define INLINE inline __attribute__((always_inline))

namespace opserve {

using i64 = std::int64_t;

constexpr int kMaxRank = 12;
constexpr int kMaxOperands = 20;

enum class DType { f32, f64, f16, bf16, i8, i16, i32, i64, u8, boolean, count };

INLINE int size_of(DType dtype) {
  constexpr int sizes[] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 1};
  return sizes[int(dtype)];
}

template <class T>
INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// Tensors are viewed where they lie in a request's body, so inputs are read without assuming any alignment.
template <class T>
INLINE T read(const T* from) {
  T value;
  __builtin_memcpy(&value, static_cast<const void*>(from), sizeof value);
  return value;
}

// A tensor whose elements all lie inside its memory: the plan has checked that. Strides count elements.
struct Operand {
  char* data;
  DType dtype;
  int rank;  // -1 for an optional operand that is absent
  const i64* shape;
  const i64* strides;

  INLINE explicit operator bool() const { return rank >= 0; }
  template <class T>
  INLINE T* as() const {
    return reinterpret_cast<T*>(data);
  }
  i64 count() const;
  bool is_dense() const;

  // Whether it is absent, or has this dtype and shape.
  template <class... Sizes>
  INLINE bool fits(DType wanted, Sizes... sizes) const {
    int axis = 0;
    return rank < 0 || (dtype == wanted && rank == int(sizeof...(sizes)) && (... && (shape[axis++] == sizes)));
  }
  template <class... Sizes>
  INLINE bool fits_densely(DType wanted, Sizes... sizes) const {
    return fits(wanted, sizes...) && is_dense();
  }
};

// Outputs come before inputs. Parameters past the last are zero.
struct Step {
  Operand operands[kMaxOperands];
  const i64* parameters;
  int parameter_count;

  INLINE const Operand& operator[](int index) const { return operands[index]; }
  INLINE i64 integer(int index) const { return index < parameter_count ? parameters[index] : 0; }
  INLINE double real(int index) const { return __builtin_bit_cast(double, integer(index)); }
};

// A kernel's way to threads, scratch memory and errors.
class Context {
 public:
  using Task = void (*)(const void* closure, i64 index, char* scratch);

  // Calls body(index, scratch) for each index, on any thread. `scratch` is aligned for any vector.
  template <class Body>
  INLINE void parallel(i64 tasks, i64 scratch_bytes, const Body& body) {
    run_tasks(tasks, scratch_bytes, &body, [](const void* closure, i64 index, char* scratch) {
      (*static_cast<const Body*>(closure))(index, scratch);
    });
  }

  // Calls body(begin, end) over 0..count, in ranges that are worth a task at about `cost` operations an item.
  template <class Body>
  INLINE void parallel_ranges(i64 count, i64 cost, const Body& body) {
    const i64 worthwhile = ceil_div(count, ceil_div(kTaskCost, greater<i64>(cost, 1)));
    // Equal shares, so that a thread meets the same rows in every step.
    const i64 tasks = worthwhile > threads() ? round_up(worthwhile, threads()) : greater<i64>(worthwhile, 1);
    const i64 each = greater<i64>(ceil_div(count, tasks), 1);
    parallel(ceil_div(count, each), 0, [&](i64 task, char*) { body(task * each, lesser(count, task * each + each)); });
  }

  virtual int threads() const = 0;
  // The thread that a task goes to, unless another runs out of its own first. Each has one range of them.
  INLINE i64 first_taker(i64 task, i64 tasks) const { return task * threads() / tasks; }
  // Whether products of this dtype can run in bfloat16 here.
  virtual bool has_bfloat16(DType dtype) const = 0;
  // Whether integer products use the instructions that multiply and add at once: x86's VNNI, or Arm's SDOT.
  virtual bool has_vnni() const = 0;
  // Whether the run was cancelled or refused. A task that can be long asks now and then.
  virtual bool stopped() = 0;
  // Ends the run with a message about its data. The format may use two `long long`s.
  virtual void refuse(const char* format, long long a = 0, long long b = 0) = 0;
  INLINE void malformed() { refuse("a kernel was given operands that do not fit it"); }

 protected:
  // About 10 µs of work on memory: well above the cost of handing out a task.
  static constexpr i64 kTaskCost = 16384;

  ~Context() = default;
  virtual void run_tasks(i64 tasks, i64 scratch_bytes, const void* closure, Task task) = 0;
};

constexpr char kIndexOutOfRange[] = "index %lld is out of range for an axis of size %lld";

using Kernel = void(const Step& step, Context& context);

// Python reads these lists of names, and passes positions in them.
// clang-format off
#define REDUCTIONS(X) X(sum) X(mean) X(prod) X(max) X(min)
#define MAP_FUNCTIONS(X)                                                                                      \
  X(cast) X(neg) X(abs) X(sign) X(relu) X(floor) X(ceil) X(round) X(sqrt) X(exp) X(log) X(sin) X(cos) X(erf) \
  X(tanh) X(sigmoid) X(softplus) X(gelu) X(gelu_tanh) X(swish) X(relu6) X(hard_swish)                        \
  X(checked_index) X(checked_mask)                                                                           \
  X(add) X(sub) X(mul) X(div) X(mod) X(fmod) X(pow) X(max) X(min) X(equal) X(less) X(less_or_equal)          \
  X(prelu) X(gelu_backward) X(gelu_tanh_backward) X(where) X(through_uint8) X(through_int8)
// clang-format on

#define AS_ENUMERATOR(name) name,
enum class Reduction { REDUCTIONS(AS_ENUMERATOR) };
enum class MapFunction { MAP_FUNCTIONS(AS_ENUMERATOR) };

}  // namespace opserve
