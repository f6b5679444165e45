// Elementwise work and copies, on operands of any dtype and strides.
#include "loop.h"
#include "matrix.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

using MapLoop = Loop<4>;

// What is converted or gathered goes through buffers of this many elements, which stay in L1.
constexpr i64 kChunk = 512;
// A long row is cut into pieces of this many for the threads to share.
constexpr i64 kPiece = 16384;

// The cost of writing one element, where a dense output's is 1. The system clears a whole page at the first write to
// it, so a thin slice of a large tensor costs by the memory that it spans.
i64 cost_of_write(const Operand& out) {
  constexpr i64 kFreeGap = 64;
  i64 span = 1;
  for (int axis = 0; axis < out.rank; ++axis) {
    span += (out.shape[axis] - 1) * greater(out.strides[axis], -out.strides[axis]);
  }
  return greater<i64>(1, span / greater<i64>(out.count(), 1) / kFreeGap);
}

// Calls body(offsets, count) for runs along `inner` that together cover the loop over `out`.
template <class Body>
INLINE void each_run(const Operand& out, const MapLoop& loop, const MapLoop::Axis& inner, Context& context,
                     const Body& body) {
  const i64 cost = cost_of_write(out), piece = ceil_div(kPiece, cost);
  if (inner.size <= piece) {
    return context.parallel_ranges(loop.count(), inner.size * cost + 16, [&](i64 begin, i64 end) {
      loop.each(begin, end, [&](const i64* offsets) { body(offsets, inner.size); });
    });
  }
  const i64 pieces = ceil_div(inner.size, piece);
  context.parallel(loop.count() * pieces, 0, [&](i64 task, char*) {
    const i64 row = task / pieces, start = task % pieces * piece;
    loop.each(row, row + 1, [&](const i64* offsets) {
      i64 moved[4];
      for (int k = 0; k < 4; ++k) moved[k] = offsets[k] + start * inner.strides[k];
      body(moved, lesser(piece, inner.size - start));
    });
  });
}

template <class T>
void apply(const Step& step, const MapLoop& loop, const MapLoop::Axis& inner, int inputs, Context& context) {
  const RowFunction<T> function = row_function<T>(MapFunction(step.integer(0)));
  if (!function) return context.malformed();
  bool direct[4], all_direct = true;
  for (int k = 0; k <= inputs; ++k) all_direct &= direct[k] = step[k].dtype == kDType<T> && inner.strides[k] == 1;
  each_run(step[0], loop, inner, context, [&](const i64* offsets, i64 count) {
    alignas(kCacheLine) T buffers[4][kChunk];
    for (i64 done = 0, chunk = all_direct ? count : kChunk; done < count; done += chunk) {
      auto place = [&](int k) {
        return step[k].data + (offsets[k] + done * inner.strides[k]) * size_of(step[k].dtype);
      };
      auto row_of = [&](int k) { return direct[k] ? reinterpret_cast<T*>(place(k)) : buffers[k]; };
      RowArguments<T> row = {row_of(0), {}, lesser(chunk, count - done), &context, step.integer(1)};
      for (int k = 1; k <= inputs; ++k) {
        row.in[k - 1] = row_of(k);
        const bool unchanged = done > 0 && inner.strides[k] == 0;
        if (!direct[k] && !unchanged) load_row(buffers[k], place(k), step[k].dtype, inner.strides[k], row.count);
      }
      function(row);
      if (!direct[0]) store_row(place(0), step[0].dtype, inner.strides[0], buffers[0], row.count);
    }
  });
}

// A copy whose source is adjacent along `turned`, the loop's last axis, and whose target is along `inner`.
template <class T>
void copy_turned(const Step& step, MapLoop loop, const MapLoop::Axis& inner, Context& context) {
  constexpr i64 kSide = 64;
  const MapLoop::Axis turned = loop.pop();
  const i64 across = ceil_div(inner.size, kSide), blocks = ceil_div(turned.size, kSide) * across;
  const i64 cost = lesser(turned.size, kSide) * lesser(inner.size, kSide) * cost_of_write(step[0]);
  context.parallel_ranges(loop.count() * blocks, cost, [&](i64 begin, i64 end) {
    for (i64 block = begin; block < end; ++block) {
      const i64 row = block % blocks / across * kSide, column = block % across * kSide;
      loop.each(block / blocks, block / blocks + 1, [&](const i64* offsets) {
        auto matrix = [&](int k) {
          return Matrix<T>{step[k].as<T>() + offsets[k], turned.strides[k], inner.strides[k]};
        };
        copy_matrix(matrix(0).from(row, column), matrix(1).from(row, column), lesser(kSide, turned.size - row),
                    lesser(kSide, inner.size - column));
      });
    }
  });
}

// Whether a faster way than `apply` has done the copy.
bool copy(const Step& step, MapLoop loop, const MapLoop::Axis& inner, Context& context) {
  const DType dtype = step[0].dtype;
  if (inner.strides[0] != 1) return false;
  if (inner.strides[1] == 1) {
    each_run(step[0], loop, inner, context, [&, bytes = size_of(dtype)](const i64* offsets, i64 count) {
      __builtin_memmove(step[0].data + offsets[0] * bytes, step[1].data + offsets[1] * bytes, count * bytes);
    });
    return true;
  }
  for (int axis = 0; axis < loop.rank && inner.strides[1] != 0 && dtype <= DType::f64; ++axis) {
    if (loop.strides[axis][1] != 1) continue;
    loop.swap_axes(axis, loop.rank - 1);
    with_float_type(dtype, context, [&]<class T>(T) { copy_turned<T>(step, loop, inner, context); });
    return true;
  }
  return false;
}

}  // namespace

// out <- one to three inputs of its shape; function, size
void map(const Step& step, Context& context) {
  const auto function = MapFunction(step.integer(0));
  const int inputs = function < MapFunction::add ? 1 : function < MapFunction::where ? 2 : 3;
  for (int k = 1; k < 4; ++k) {
    if (bool(step[k]) != (k <= inputs) || !shares_axes(step[k], step[0], step[0].rank)) return context.malformed();
  }
  MapLoop loop({&step[0], &step[1], &step[2], &step[3]}, step[0].rank);
  // Each run has a fixed cost, so a very short last axis trades places with a long one.
  if (const int last = loop.rank - 1; last > 0 && loop.shape[last] < 8 && loop.shape[last - 1] >= 64) {
    loop.swap_axes(last - 1, last);
  }
  const MapLoop::Axis inner = loop.pop();
  const DType dtype = step[inputs].dtype;
  if (function == MapFunction::cast && dtype == step[0].dtype && copy(step, loop, inner, context)) return;
  if (dtype == DType::f64) return apply<double>(step, loop, inner, inputs, context);
  if (dtype <= DType::bf16) return apply<float>(step, loop, inner, inputs, context);
  apply<i64>(step, loop, inner, inputs, context);
}

}  // namespace opserve::ISA
