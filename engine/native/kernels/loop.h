// Walks long rows, and the axes that several strided operands share.
#pragma once

#include "../checkpoint.h"
#include "simd.h"

namespace opserve::ISA {

// `sweep`, over a row that may be of any length.
template <class T, class Body>
INLINE void sweep_until_stopped(Context& context, i64 count, const Body& body) {
  until_stopped(context, count, kCheckpointElements, [&](i64 begin, i64 end) INLINED {
    sweep<T>(end - begin, [&](auto at) INLINED { at.at += begin, body(at); });
  });
}

template <int Operands>
struct Loop {
  int rank = 0;
  i64 shape[kMaxRank + 1];
  i64 strides[kMaxRank + 1][Operands];

  // Over the first `axes` axes of the first operand, with those joined that every operand walks as one. An absent
  // operand stays at offset 0.
  Loop(const Operand* const (&operands)[Operands], int axes) {
    for (int axis = 0; axis < axes; ++axis) {
      const i64 size = operands[0]->shape[axis];
      if (size == 1) continue;
      bool joins = rank > 0;
      for (int k = 0; k < Operands; ++k) {
        strides[rank][k] = *operands[k] ? operands[k]->strides[axis] : 0;
        joins = joins && strides[rank - 1][k] == strides[rank][k] * size;
      }
      shape[rank++] = size;
      if (joins) swap_axes(rank - 2, rank - 1), shape[rank - 2] *= shape[rank - 1], --rank;
    }
  }

  struct Axis {
    i64 size = 1;
    i64 strides[Operands] = {};
  };

  // Takes the last axis out of the loop.
  Axis pop() {
    Axis axis;
    if (rank == 0) return axis;
    axis.size = shape[--rank];
    for (int k = 0; k < Operands; ++k) axis.strides[k] = strides[rank][k];
    return axis;
  }

  void swap_axes(int a, int b) {
    auto swap = [](i64& x, i64& y) {
      const i64 held = x;
      x = y, y = held;
    };
    swap(shape[a], shape[b]);
    for (int k = 0; k < Operands; ++k) swap(strides[a][k], strides[b][k]);
  }

  i64 count() const {
    i64 count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  // Calls body(offsets) for positions begin..end in row-major order, with each operand's offset in elements.
  template <class Body>
  INLINE void each(i64 begin, i64 end, const Body& body) const {
    i64 index[kMaxRank], offsets[Operands] = {};
    for (i64 axis = rank - 1, rest = begin; axis >= 0; rest /= shape[axis--]) {
      index[axis] = rest % shape[axis];
      for (int k = 0; k < Operands; ++k) offsets[k] += index[axis] * strides[axis][k];
    }
    for (i64 position = begin; position < end; ++position) {
      body(offsets);
      for (int axis = rank - 1; axis >= 0; --axis) {
        const bool wraps = ++index[axis] == shape[axis];
        for (int k = 0; k < Operands; ++k) offsets[k] += (wraps ? 1 - shape[axis] : 1) * strides[axis][k];
        if (!wraps) break;
        index[axis] = 0;
      }
    }
  }
};

// Whether `operand` is absent, or has the rank of `like` and its sizes on the first `axes` axes.
inline bool shares_axes(const Operand& operand, const Operand& like, int axes) {
  bool equal = operand.rank == like.rank;
  for (int axis = 0; equal && axis < axes; ++axis) equal = operand.shape[axis] == like.shape[axis];
  return equal || !operand;
}

}  // namespace opserve::ISA
