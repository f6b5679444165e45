// Batched matrix products, cut into blocks that stay in cache.
#include "loop.h"
#include "matrix.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

// Products are summed in runs of this depth. It is fixed, so an element's bits do not depend on the other sizes.
constexpr i64 kDepth = kVectorBytes == 64 ? 384 : 256;
// A block of b, of about this size, and a band of a, kBandRows x kDepth, share L2: 1 MiB beside AVX-512, else half.
constexpr i64 kBlockBytes = kVectorBytes == 64 ? 384 << 10 : 256 << 10, kBandRows = 16 * kTileRows;
// A task has at most this many rows, which bounds the time between checks for cancelling.
constexpr i64 kTaskRows = 1536;
// Operands of up to this many elements are fetched a whole product ahead.
constexpr i64 kSmallOperands = 1 << 15;
// Multiply-adds that are worth a task.
constexpr i64 kTaskWork = 1 << 18;

template <class T>
class Multiplier {
 public:
  Multiplier(const Step& step, Context& context)
      : step_(step), context_(context), packed_(step.integer(1)), batch_(batch_of(step, packed_)) {
    const int last = step[0].rank - 1;
    rows_ = step[0].shape[last - 1], columns_ = step[0].shape[last], depth_ = step[1].shape[last];
    auto matrix = [&](const Operand& x) {
      return x ? Matrix<T>{x.as<T>(), x.strides[x.rank - 2], x.strides[x.rank - 1]} : Matrix<T>{};
    };
    out_ = matrix(step[0]), a_ = matrix(step[1]), b_ = matrix(step[2]), residual_ = matrix(step[4]);
    if (columns_ == 1) b_.column_stride = 1;
    if (const auto activation = MapFunction(step.integer(0)); activation != MapFunction::cast) {
      activate_ = row_function<T>(activation);
    }
    const i64 panel_bytes = greater<i64>(128, lesser(depth_, kDepth)) * kPanel<T> * sizeof(T);
    block_columns_ = greater<i64>(1, kBlockBytes / panel_bytes) * kPanel<T>;
    join_rows();
    // b is read where it lies if it is small enough to stay in L1, or if too few rows use it to repay a copy.
    const bool compact = b_.row_stride * lesser(depth_, kDepth) * i64(sizeof(T)) <= 16384 && b_.row_stride >= 0;
    packs_b_ = !packed_ && (b_.column_stride != 1 || (!compact && rows_ > 2 * kTileRows));
    packs_a_ = a_.column_stride != 1 && columns_ > kPanel<T> && depth_ > 64;
  }

  void run() const {
    const i64 matrices = batch_.count(), work = rows_ * columns_ * greater<i64>(lesser(depth_, kTaskWork), 1);
    const i64 panels = ceil_div(columns_, kPanel<T>), tiles = ceil_div(rows_, kTileRows);
    const Cuts cuts = cut(matrices, work);
    const i64 down = cuts.down, across = cuts.across;
    const i64 blocks = down * across, group = blocks == 1 ? ceil_div(kTaskWork, work + 2048) : 1;
    const i64 scratch = (packs_b_ * block_columns_ + packs_a_ * kBandRows) * lesser(depth_, kDepth) * sizeof(T);

    context_.parallel(ceil_div(matrices, group) * blocks, scratch, [&](i64 task, char* memory) {
      const i64 first = task / blocks * group, y = task % blocks / across, x = task % across;
      const Span rows = {y * tiles / down * kTileRows, lesser(rows_, (y + 1) * tiles / down * kTileRows)};
      const Span columns = {x * panels / across * kPanel<T>, lesser(columns_, (x + 1) * panels / across * kPanel<T>)};
      const bool plain = blocks == 1 && panels == 1 && depth_ <= kDepth && !packs_b_ && !activate_;
      if (plain) return small_matrices(first, lesser(matrices, first + group));
      batch_.each(first, lesser(matrices, first + group),
                  [&](const i64* offsets) { block(offsets, rows, columns, reinterpret_cast<T*>(memory)); });
    });
  }

 private:
  struct Cuts {
    i64 down, across;
  };
  struct Span {
    i64 begin, end;
  };

  static Loop<4> batch_of(const Step& step, bool packed) {
    return {{&step[0], &step[1], &step[packed ? kMaxOperands - 1 : 2], &step[4]}, step[0].rank - 2};
  }

  // Into how many stretches of rows and of columns to cut each product. Blocks are as large as the cache allows, unless
  // that leaves too few tasks to share out evenly.
  Cuts cut(i64 matrices, i64 work) const {
    const i64 threads = context_.threads(), panels = ceil_div(columns_, kPanel<T>);
    const i64 wanted = threads == 1 ? 1 : lesser(ceil_div(4 * threads, matrices), ceil_div(work, kTaskWork));
    i64 down = ceil_div(rows_, kTaskRows), across = ceil_div(columns_, block_columns_);
    // Cutting rows makes several tasks read or pack the same b, so columns go first unless the rows are plenty.
    if (!packed_ || rows_ < wanted * kBandRows) across = greater(across, lesser(panels, ceil_div(wanted, down)));
    const i64 worthwhile = greater(rows_ / kBandRows, lesser(ceil_div(threads, across), ceil_div(rows_, kTileRows)));
    down = greater(down, lesser(worthwhile, ceil_div(wanted, across)));
    const bool uneven = matrices * down * across % threads && wanted > 1 && matrices * down * across < 8 * threads;
    return {uneven && rows_ >= 8 * kTileRows * threads ? round_up(down, threads) : down, across};
  }

  // Matrices that share b and lie one after the other are one taller matrix.
  void join_rows() {
    if (batch_.rank == 0) return;
    const i64* strides = batch_.strides[batch_.rank - 1];
    auto follows = [&](const Matrix<T>& x, int k) { return rows_ == 1 || strides[k] == rows_ * x.row_stride; };
    if (strides[2] != 0 || !follows(out_, 0) || !follows(a_, 1) || !follows(residual_, 3)) return;
    if (rows_ == 1) out_.row_stride = strides[0], a_.row_stride = strides[1], residual_.row_stride = strides[3];
    rows_ *= batch_.pop().size;
  }

  void small_matrices(i64 begin, i64 end) const {
    const PanelKernel<T> kernel = panel_kernel<T>(columns_);
    Product<T> product = {rows_, columns_, depth_, a_, b_, out_, false, nullptr, step_[3].template as<T>(), residual_};
    batch_.each(begin, end, [&](const i64* offsets) INLINED {
      product.c.data = out_.data + offsets[0], product.a.data = a_.data + offsets[1];
      product.b.data = b_.data + offsets[2], product.residual.data = residual_.data + offsets[3];
      kernel(product);
    });
  }

  void block(const i64* offsets, Span rows, Span columns, T* scratch) const {
    auto moved = [&](Matrix<T> x, int k) { return x.data += offsets[k], x; };
    const Matrix<T> out = moved(out_, 0), a = moved(a_, 1), b = moved(b_, 2), residual = moved(residual_, 3);
    const T* bias = step_[3].template as<T>();
    for (i64 k = 0; k == 0 || (k < depth_ && !context_.stopped()); k += kDepth) {
      const i64 depth = lesser(kDepth, depth_ - k);
      const bool last = k + depth == depth_;
      auto panel_of = [&](i64 column, i64 k) -> Matrix<T> {
        if (packs_b_) return {scratch + (column - columns.begin) * depth, kPanel<T>};
        return packed_ ? Matrix<T>{b.data + column * depth_ + k * kPanel<T>, kPanel<T>} : b.from(k, column);
      };
      if (packs_b_) pack(scratch, b.from(k, columns.begin), depth, columns.end - columns.begin);

      for (i64 row = rows.begin, height; row < rows.end; row += height) {
        // A last band that is little more than a full one is not worth a pass of its own.
        height = rows.end - row < kBandRows * 3 / 2 && !packs_a_ ? rows.end - row : lesser(kBandRows, rows.end - row);
        Matrix<T> band = a.from(row, k);
        if (packs_a_) {
          const Matrix<T> copy = {scratch + packs_b_ * block_columns_ * depth, depth};
          copy_matrix(copy, band, height, depth);
          band = copy;
        }
        for (i64 column = columns.begin; column < columns.end; column += kPanel<T>) {
          const i64 width = lesser<i64>(kPanel<T>, columns.end - column);
          Product<T> product = {height, width, depth, band, panel_of(column, k), out.from(row, column), k > 0};
          if (last && bias) product.bias = bias + column;
          if (last && residual.data && !activate_) product.residual = residual.from(row, column);
          product.c_is_far = true;
          if (packed_) {  // weights come from main memory
            const i64 next = column + width < columns.end ? column + width : last ? column + kPanel<T> : columns.begin;
            const i64 next_k = column + width < columns.end ? k : last ? 0 : k + depth;
            if (row == rows.begin) product.ahead = memory_of(panel_of(next, next_k), depth, kPanel<T>);
          }
          if (!product.ahead.bytes && row + height < rows.end) {  // each panel fetches its share of the next band
            const Ahead next = memory_of(a.from(row + height, k), lesser(kBandRows, rows.end - row - height), depth);
            const i64 share = next.bytes / ceil_div(columns.end - columns.begin, kPanel<T>);
            product.ahead = {next.data + (column - columns.begin) / kPanel<T> * share, share};
          }
          if (!packed_ && batch_.rank && rows_ * depth_ + depth_ * columns_ <= kSmallOperands) {
            product.ahead = next_operand(a, b, column / kPanel<T> % 2);
          }
          panel_kernel<T>(width)(product);
        }
        if (last && activate_)
          finish(out.from(row, columns.begin), residual.data ? residual.from(row, columns.begin) : residual, height,
                 columns.end - columns.begin);
      }
    }
  }

  // The a or the b of the batch's next product.
  Ahead next_operand(Matrix<T> a, Matrix<T> b, bool second) const {
    const i64* strides = batch_.strides[batch_.rank - 1];
    a.data += strides[1], b.data += strides[2];
    return second ? memory_of(b, depth_, columns_) : memory_of(a, rows_, depth_);
  }

  static void pack(T* panels, Matrix<T> b, i64 depth, i64 columns) {
    // A few rows at a time across all panels, so that b is read in long runs.
    const i64 run = b.column_stride == 1 ? 8 : depth;
    for (i64 k = 0; k < depth; k += run) {
      for (i64 column = 0; column < columns; column += kPanel<T>) {
        const Matrix<T> panel = {panels + column * depth, kPanel<T>};
        copy_matrix(panel.from(k), b.from(k, column), lesser(run, depth - k), lesser<i64>(kPanel<T>, columns - column));
      }
    }
  }

  // The activation, and the residual that follows it, while the band is still in cache.
  void finish(Matrix<T> out, Matrix<T> residual, i64 rows, i64 columns) const {
    const RowFunction<T> add = row_function<T>(MapFunction::add);
    for (i64 row = 0; row < rows; ++row) {
      activate_({out.at(row), {out.at(row)}, columns});
      if (residual.data) add({out.at(row), {out.at(row), residual.at(row)}, columns});
    }
  }

  const Step& step_;
  Context& context_;
  const bool packed_;
  Loop<4> batch_;  // out, a, b, residual
  i64 rows_, columns_, depth_, block_columns_;
  Matrix<T> out_, a_, b_, residual_;
  RowFunction<T> activate_ = nullptr;
  bool packs_a_, packs_b_;
};

template <class T>
bool operands_fit(const Step& step) {
  const Operand &out = step[0], &a = step[1], &b = step[2], &bias = step[3], &residual = step[4];
  const int last = out.rank - 1;
  if (last < 1 || !a || !b || !out.is_dense() || !shares_axes(a, out, last) || !shares_axes(residual, out, out.rank))
    return false;
  const i64 columns = out.shape[last], depth = a.shape[last];
  const bool b_fits = step.integer(1)
                          ? b.fits_densely(out.dtype, ceil_div(columns, kPanel<T>), depth, kPanel<T>)
                          : shares_axes(b, out, last - 1) && b.shape[last - 1] == depth && b.shape[last] == columns;
  const bool residual_fits =
      !residual || (residual.dtype == out.dtype && (residual.strides[last] == 1 || columns == 1));
  return b_fits && residual_fits && a.dtype == out.dtype && b.dtype == out.dtype &&
         bias.fits_densely(out.dtype, columns) && step.integer(0) < i64(MapFunction::checked_index);
}

}  // namespace

// out [..., M, N] <- a [..., M, K], b [..., K, N], bias? [N], residual? [..., M, N]; activation, packed
// A packed b is [panels, K, kPanel], and shared by the whole batch.
void matmul(const Step& step, Context& context) {
  with_float_type(step[0].dtype, context, [&]<class T>(T) {
    operands_fit<T>(step) ? Multiplier<T>(step, context).run() : context.malformed();
  });
}

}  // namespace opserve::ISA
