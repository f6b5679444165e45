// Rounds the rows that a kernel makes, for the integer products that read them, while they are still in cache.
#pragma once

#include "quantized.h"

namespace opserve::ISA {

// The activations of an integer product, as they are written.
class RoundedRows {
 public:
  // `words` is [rows, words], and `factors?` [depth] multiplies each row first.
  RoundedRows(const Operand& words, const Operand& factors, WeightFormat format, i64 depth);

  bool fit(i64 rows) const;
  // This many columns share a scale, so each part that is written starts at a multiple of it.
  INLINE i64 together() const { return together_; }
  // Rounds x into the part that starts at this row and column.
  void write(i64 row, i64 column, const Matrix<const float>& x, i64 rows, i64 columns) const;
  // Rounds all rows, on all threads. If `other` is given, x is first multiplied by it.
  void write_all(Context& context, const Matrix<const float>& x, const Matrix<const float>& other = {}) const;

 private:
  const Operand &words_, &factors_;
  const WeightFormat format_;
  const i64 depth_;
  i64 together_ = 0, row_words_ = 0;
};

// A kernel that can round its result is asked to by one more output, input and parameter, each before its own: the
// words, the factors? and the format. Its own output may then hold anything afterwards, unless it says otherwise.
//
// Calls body(the kernel's own step, the rows to write or null). `depth_of(own step)` gives the length of a row.
template <class Depth, class Body>
INLINE void with_rounded_rows(const Step& step, int own_outputs, const Depth& depth_of, const Body& body) {
  if (step[0].dtype != DType::i32 || step.parameter_count == 0) return body(step, nullptr);
  Step own = {{}, step.parameters + 1, step.parameter_count - 1};
  for (int index = 0; index < kMaxOperands; ++index) {
    const int from = index + (index < own_outputs ? 1 : 2);
    own.operands[index] = from < kMaxOperands ? step[from] : Operand{nullptr, {}, -1, nullptr, nullptr};
  }
  const RoundedRows rows(step[0], step[own_outputs + 1], WeightFormat(step.integer(0)), depth_of(own));
  body(own, &rows);
}

// For a kernel whose first output is [rows, depth].
INLINE i64 columns_of_output(const Step& step) { return step[0].rank == 2 ? step[0].shape[1] : 0; }

}  // namespace opserve::ISA
