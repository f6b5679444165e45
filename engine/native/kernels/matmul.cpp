// Batched matrix products, cut into blocks that stay in cache.
#include "bfloat16.h"
#include "loop.h"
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
      : step_(step),
        context_(context),
        packed_(step.integer(1)),
        rounded_(step.integer(2)),
        batch_(batch_of(step, packed_)) {
    const int last = step[0].rank - 1;
    rows_ = step[0].shape[last - 1], columns_ = step[0].shape[last], depth_ = step[1].shape[last];
    auto matrix = [&](const Operand& x) {
      return x ? Matrix<T>{x.as<T>(), x.strides[x.rank - 2], x.strides[x.rank - 1]} : Matrix<T>{};
    };
    out_ = matrix(step[0]), a_ = matrix(step[1]), b_ = matrix(step[2]), residual_ = matrix(step[4]);
    if (packed_) b_.row_stride = kPanel<T>;
    if (packed_ || columns_ == 1) b_.column_stride = 1;
    if (const auto activation = MapFunction(step.integer(0)); activation != MapFunction::cast) {
      activate_ = row_function<T>(activation);
    }
    run_ = kDepth << rounded_, words_ = words(lesser(depth_, run_));
    join_rows();
    const i64 panel_bytes = greater<i64>(128, words_) * kPanel<T> * sizeof(T);
    block_columns_ = greater<i64>(1, kBlockBytes / panel_bytes) * kPanel<T>;
    // b is read where it lies if it is small enough to stay in L1, or if too few rows use it to repay a copy.
    const bool compact = b_.row_stride * words_ * i64(sizeof(T)) <= 16384 && b_.row_stride >= 0;
    packs_b_ = !packed_ && (rounded_ || b_.column_stride != 1 || (!compact && rows_ > 2 * kTileRows));
    packs_a_ = rounded_ || (a_.column_stride != 1 && columns_ > kPanel<T> && depth_ > 64);
  }

  void run() const {
    const i64 matrices = batch_.count(), work = rows_ * columns_ * greater<i64>(lesser(depth_, kTaskWork), 1);
    const i64 panels = ceil_div(columns_, kPanel<T>), tiles = ceil_div(rows_, kTileRows);
    const Cuts cuts = cut(matrices, work);
    const i64 down = cuts.down, across = cuts.across;
    const i64 blocks = down * across, group = blocks == 1 ? ceil_div(kTaskWork, work + 2048) : 1;
    const i64 scratch = (packs_b_ * block_columns_ + packs_a_ * kBandRows * 3 / 2) * words_ * sizeof(T);
    const i64 tasks = ceil_div(matrices, group) * blocks;
    auto columns_of = [&](i64 task) -> Span {
      const i64 x = task % across;
      return {x * panels / across * kPanel<T>, lesser(columns_, (x + 1) * panels / across * kPanel<T>)};
    };
    context_.parallel(tasks, scratch, [&](i64 task, char* memory) {
      const i64 first = task / blocks * group, end = lesser(matrices, first + group), y = task % blocks / across;
      const bool plain = blocks == 1 && panels == 1 && depth_ <= kDepth && !packs_b_ && !packs_a_ && !activate_;
      if (plain) return small_matrices(first, end);
      const Span rows = {y * tiles / down * kTileRows, lesser(rows_, (y + 1) * tiles / down * kTileRows)};
      const i64 thread = context_.first_taker(task, tasks);
      const bool goes_on = context_.first_taker(task + 1, tasks) == thread;
      const Prefetch next =
          packed_ && goes_on ? memory_of_weights(columns_of(task + 1).begin, 0) : next_products_weights(thread);
      batch_.each(first, end, [&](const i64* offsets) {
        block(offsets, rows, columns_of(task), next, reinterpret_cast<T*>(memory));
      });
    });
  }

 private:
  struct Cuts {
    i64 down, across;
  };
  struct Span {
    i64 begin, end;

    i64 size() const { return end - begin; }
  };

  // How many T's hold this much depth.
  i64 words(i64 depth) const { return rounded_ ? ceil_div(depth, 2) : depth; }

  Matrix<T> weights(i64 column, i64 k) const { return b_.from(words(k), column * words(depth_)); }

  Prefetch memory_of_weights(i64 column, i64 k) const {
    return memory_of(weights(column, k), words(lesser(run_, depth_ - k)), kPanel<T>);
  }

  // Where a thread will start in the next product, if that has few rows too.
  Prefetch next_products_weights(i64 thread) const {
    const Operand& next = step_[5];
    if (next.rank != 4) return {};
    const i64 first = ceil_div(thread * next.shape[0], context_.threads());
    const Matrix<T> panel = {next.as<T>() + first * next.shape[1] * kPanel<T>, kPanel<T>};
    return first < next.shape[0] ? memory_of(panel, lesser(kDepth, next.shape[1]), kPanel<T>) : Prefetch{};
  }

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

  // `next` is the panel of weights that this thread will most likely need after these.
  void block(const i64* offsets, Span rows, Span columns, Prefetch next, T* scratch) const {
    auto moved = [&](Matrix<T> x, int k) { return x.data += offsets[k], x; };
    const Matrix<T> out = moved(out_, 0), a = moved(a_, 1), b = moved(b_, 2), residual = moved(residual_, 3);
    const T* bias = step_[3].template as<T>();
    const bool is_small = !packed_ && batch_.rank && rows_ * depth_ + depth_ * columns_ <= kSmallOperands;
    const i64 count = ceil_div(columns.size(), kPanel<T>);
    for (i64 k = 0; k == 0 || (k < depth_ && !context_.stopped()); k += run_) {
      const i64 depth = lesser(run_, depth_ - k);
      const bool last = k + depth == depth_;
      auto panel_at = [&](i64 column) -> Matrix<T> {
        if (packs_b_) return {scratch + (column - columns.begin) * words(depth), kPanel<T>};
        return packed_ ? weights(column, k) : b.from(k, column);
      };
      auto weights_after = [&](i64 column) {
        if (column + kPanel<T> < columns.end) return memory_of_weights(column + kPanel<T>, k);
        return last ? next : memory_of_weights(columns.begin, k + depth);
      };
      if (packs_b_) pack_b(scratch, b.from(k, columns.begin), depth, columns.size());

      for (Span band = {rows.begin, rows.begin}; band.end < rows.end;) {
        // A last band that is little more than a full one is not worth a pass of its own.
        band = {band.end, rows.end - band.end < kBandRows * 3 / 2 ? rows.end : band.end + kBandRows};
        Matrix<T> left = a.from(band.begin, k);
        if (packs_a_) left = pack_a(scratch + packs_b_ * block_columns_ * words_, left, band.size(), depth);
        const Prefetch below = memory_of(a.from(band.end, k), lesser(kBandRows, rows.end - band.end), depth);
        const i64 share = below.bytes / count;
        for (i64 index = 0, column = columns.begin; index < count; ++index, column += kPanel<T>) {
          const i64 width = lesser<i64>(kPanel<T>, columns.end - column);
          Product<T> product = {band.size(), width, words(depth), left, panel_at(column), out.from(band.begin, column)};
          product.accumulates = k > 0, product.c_is_far = true;
          if (last && bias) product.bias = bias + column;
          if (last && residual.data && !activate_) product.residual = residual.from(band.begin, column);
          // Weights come from main memory when the first band meets them. Later ones share out the next band.
          product.prefetch = packed_ && band.begin == rows.begin ? weights_after(column)
                             : is_small                          ? next_operand(a, b, index % 2)
                                                                 : Prefetch{below.data + index * share, share};
          kernel_for(width)(product);
        }
        if (last && activate_) finish(out, residual, band, columns);
      }
    }
  }

  PanelKernel<T> kernel_for(i64 columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (rounded_) return paired_panel_kernel(columns);
    }
    return panel_kernel<T>(columns);
  }

  // The a or the b of the batch's next product.
  Prefetch next_operand(Matrix<T> a, Matrix<T> b, bool second) const {
    const i64* strides = batch_.strides[batch_.rank - 1];
    a.data += strides[1], b.data += strides[2];
    return second ? memory_of(b, depth_, columns_) : memory_of(a, rows_, depth_);
  }

  // Copies some rows of the depth, as pairs if they are to be rounded.
  void copy_words(Matrix<T> to, Matrix<T> from, i64 depth, i64 columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (rounded_) return pair_rows(to, from, depth, columns);
    }
    copy_matrix(to, from, depth, columns);
  }

  Matrix<T> pack_a(T* memory, Matrix<T> a, i64 rows, i64 depth) const {
    const Matrix<T> band = {memory, words(depth)};
    copy_words(band.transposed(), a.transposed(), depth, rows);
    return band;
  }

  void pack_b(T* panels, Matrix<T> b, i64 depth, i64 columns) const {
    // A few rows at a time across all panels, so that b is read in long runs.
    const i64 run = b.column_stride == 1 ? 8 : depth;
    for (i64 k = 0; k < depth; k += run) {
      for (i64 column = 0; column < columns; column += kPanel<T>) {
        const Matrix<T> panel = {panels + column * words(depth), kPanel<T>};
        copy_words(panel.from(words(k)), b.from(k, column), lesser(run, depth - k),
                   lesser<i64>(kPanel<T>, columns - column));
      }
    }
  }

  // The activation, and the residual that follows it, while the band is still in cache.
  void finish(Matrix<T> out, Matrix<T> residual, Span rows, Span columns) const {
    for (i64 row = rows.begin; row < rows.end; ++row) {
      T* line = out.at(row, columns.begin);
      activate_({line, {line}, columns.size()});
      if (residual.data)
        row_function<T>(MapFunction::add)({line, {line, residual.at(row, columns.begin)}, columns.size()});
    }
  }

  const Step& step_;
  Context& context_;
  const bool packed_, rounded_;
  Loop<4> batch_;  // out, a, b, residual
  i64 rows_, columns_, depth_, block_columns_;
  i64 run_, words_;  // the depth of a run, and the most T's that one takes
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
  const bool packed = step.integer(1), rounded = step.integer(2);
  const i64 panels = ceil_div(columns, kPanel<T>);
  const bool b_fits = !packed   ? b.dtype == out.dtype && shares_axes(b, out, last - 1) && b.shape[last - 1] == depth &&
                                      b.shape[last] == columns
                      : rounded ? b.fits_densely(DType::bf16, panels, ceil_div(depth, 2), kPanel<T>, 2)
                                : b.fits_densely(out.dtype, panels, depth, kPanel<T>, 1);
  const bool residual_fits =
      !residual || (residual.dtype == out.dtype && (residual.strides[last] == 1 || columns == 1));
  return b_fits && residual_fits && a.dtype == out.dtype && bias.fits_densely(out.dtype, columns) &&
         step.integer(0) < i64(MapFunction::checked_index);
}

}  // namespace

// out [..., M, N] <- a [..., M, K], b [..., K, N], bias? [N], residual? [..., M, N], next?; activation, packed, rounded
// A packed b is [panels, K, kPanel, 1], or if rounded [panels, K / 2, kPanel, 2], and is shared by the whole batch.
// `next` is the packed b of the next product, which is only fetched.
void matmul(const Step& step, Context& context) {
  with_float_type(step[0].dtype, context, [&]<class T>(T) {
    const bool possible = operands_fit<T>(step) && (!step.integer(2) || context.has_bfloat16(kDType<T>));
    possible ? Multiplier<T>(step, context).run() : context.malformed();
  });
}

}  // namespace opserve::ISA
