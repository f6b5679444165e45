// Batched matrix products, cut into blocks that stay in cache.
#include "bfloat16.h"
#include "blocks.h"
#include "halves.h"
#include "loop.h"
#include "quantized.h"
#include "rows.h"
#include "weights.h"

namespace opserve::ISA {
namespace {

// Products are summed in runs of this depth. It is fixed, so an element's bits do not depend on the other sizes.
constexpr i64 kDepth = 384;
// A block of b, of about this size, and a band of a, kBandRows x kDepth, share L2: 1 MiB beside AVX-512, else half.
constexpr i64 kBlockBytes = kVectorBytes == 64 ? 384 << 10 : 256 << 10, kBandRows = 16 * kTileRows;
// A task has at most this many rows, which bounds the time between checks for cancelling.
constexpr i64 kTaskRows = 1536;
// Operands of up to this many elements are fetched a whole product ahead.
constexpr i64 kSmallOperands = 1 << 15;
// Multiply-adds that are worth a task.
constexpr i64 kTaskWork = 1 << 18;

// Whether one b serves the whole batch, and whether the tiles can read it where it lies.
bool is_shared(WeightFormat format) { return format >= WeightFormat::panels; }
bool is_packed(WeightFormat format) { return format == WeightFormat::panels || format == WeightFormat::bfloat16_pairs; }
bool is_bfloat16(WeightFormat format) {
  return format == WeightFormat::strided_to_bfloat16 || format == WeightFormat::bfloat16_pairs;
}

template <class T>
class Multiplier {
 public:
  Multiplier(const Step& step, Context& context)
      : step_(step), context_(context), format_(WeightFormat(step.integer(1))), batch_(batch_of(step)) {
    const int last = step[0].rank - 1;
    rows_ = step[0].shape[last - 1], columns_ = step[0].shape[last], depth_ = step[1].shape[last];
    auto matrix = [&](const Operand& x) {
      return x ? Matrix<T>{x.as<T>(), x.strides[x.rank - 2], x.strides[x.rank - 1]} : Matrix<T>{};
    };
    out_ = matrix(step[0]), a_ = matrix(step[1]), b_ = matrix(step[2]), residual_ = matrix(step[4]);
    if (columns_ == 1) b_.column_stride = 1;
    const auto activation = MapFunction(step.integer(0));
    ceiling_ = ceiling_of<T>(activation);
    if (activation != MapFunction::cast && !ceiling_) activate_ = row_function<T>(activation);
    run_ = kDepth << is_bfloat16(format_), words_ = words(lesser(depth_, run_));
    join_rows();
    const i64 panel_bytes = greater<i64>(128, words_) * kPanel<T> * sizeof(T);
    block_columns_ = greater<i64>(1, kBlockBytes / panel_bytes) * kPanel<T>;
    // b is read where it lies if it is small enough to stay in L1, or if too few rows use it to repay a copy.
    const bool compact = b_.row_stride * words_ * i64(sizeof(T)) <= 16384 && b_.row_stride >= 0;
    const bool converts = is_bfloat16(format_) || is_narrow();
    packs_b_ = !is_packed(format_) && (converts || b_.column_stride != 1 || (!compact && rows_ > 2 * kTileRows));
    packs_a_ = is_bfloat16(format_) || (a_.column_stride != 1 && columns_ > kPanel<T> && depth_ > 64);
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
    auto rows_in = [&](i64 task) -> Span {
      const i64 y = task % blocks / across;
      return {y * tiles / down * kTileRows, lesser(rows_, (y + 1) * tiles / down * kTileRows)};
    };
    context_.parallel(tasks, scratch, [&](i64 task, char* memory) {
      const i64 first = task / blocks * group, end = lesser(matrices, first + group);
      const bool plain = blocks == 1 && panels == 1 && depth_ <= kDepth && !packs_b_ && !packs_a_ && !activate_;
      if (plain) return small_matrices(first, end);
      const i64 thread = context_.first_taker(task, tasks);
      const bool goes_on = context_.first_taker(task + 1, tasks) == thread;
      const Prefetch next = is_packed(format_) && goes_on ? memory_of_weights(columns_of(task + 1).begin, 0)
                                                          : first_panel_of(step_[5], thread, context_.threads());
      Upcoming upcoming;
      if (const i64 matrix = (task + 1) / blocks; goes_on && group == 1 && rows_ >= kBandRows) {
        batch_.each(matrix, matrix + 1, [&](const i64* offsets) {
          upcoming = start_of_run(offsets, rows_in(task + 1), columns_of(task + 1), 0);
        });
      }
      batch_.each(first, end, [&](const i64* offsets) {
        block(offsets, rows_in(task), columns_of(task), next, upcoming, reinterpret_cast<T*>(memory));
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

  // What a run of the depth reads first: a band of a, and the block of b that it packs.
  struct Upcoming {
    Prefetch a, b;
  };

  Upcoming start_of_run(const i64* offsets, Span rows, Span columns, i64 k) const {
    const i64 depth = lesser(run_, depth_ - k);
    Matrix<T> a = a_.from(rows.begin, k), b = b_;
    a.data += offsets[1];
    const Prefetch band = rows_of(a, lesser(kBandRows, rows.size()), depth);
    if (!packs_b_ || is_narrow()) return {band, {}};
    b.data += offsets[2], b = b.from(k, columns.begin);
    return {band,
            b.column_stride == 1 ? rows_of(b, depth, columns.size()) : rows_of(b.transposed(), columns.size(), depth)};
  }

  // One of `count` equal parts.
  static Prefetch part_of(Prefetch whole, i64 index, i64 count) {
    if (whole.rows == 1) return {whole.data + index * (whole.bytes / count), whole.bytes / count};
    const i64 first = index * whole.rows / count, rows = (index + 1) * whole.rows / count - first;
    return {whole.data + first * whole.stride, rows ? whole.bytes : 0, greater<i64>(rows, 1), whole.stride};
  }

  // How many T's hold this much depth.
  i64 words(i64 depth) const { return is_bfloat16(format_) ? ceil_div(depth, 2) : depth; }

  // Whether b holds something else than T's: halves, int16 or blocks.
  bool is_narrow() const { return step_[2].dtype != kDType<T>; }

  // A packed panel, from this depth on.
  Matrix<T> weights(i64 column, i64 k) const {
    const Operand& b = step_[2];
    const i64 elements = column / kPanel<T> * b.strides[0] + k * kPanel<T>;
    return {reinterpret_cast<T*>(b.data + elements * size_of(b.dtype)), kPanel<T>};
  }

  Prefetch memory_of_weights(i64 column, i64 k) const {
    const i64 bytes = lesser(run_, depth_ - k) * kPanel<T> * size_of(step_[2].dtype);
    return {reinterpret_cast<const char*>(weights(column, k).data), bytes};
  }

  static Loop<4> batch_of(const Step& step) {
    const bool shared = is_shared(WeightFormat(step.integer(1)));
    return {{&step[0], &step[1], &step[shared ? kMaxOperands - 1 : 2], &step[4]}, step[0].rank - 2};
  }

  // Into how many ranges of rows and of columns to cut each product. Blocks are as large as the cache allows, unless
  // that leaves too few tasks to share out evenly.
  Cuts cut(i64 matrices, i64 work) const {
    const i64 threads = context_.threads(), panels = ceil_div(columns_, kPanel<T>);
    const i64 wanted = threads == 1 ? 1 : lesser(ceil_div(4 * threads, matrices), ceil_div(work, kTaskWork));
    i64 down = ceil_div(rows_, kTaskRows), across = ceil_div(columns_, block_columns_);
    // Cutting rows makes several tasks read or pack the same b, so columns go first unless the rows are plenty.
    if (!is_packed(format_) || rows_ < wanted * kBandRows)
      across = greater(across, lesser(panels, ceil_div(wanted, down)));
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
    const PanelKernel<T> kernel = kernel_for(columns_);
    const Matrix<T> b = is_packed(format_) ? weights(0, 0) : b_;
    Product<T> product = {rows_, columns_, depth_, a_, b, out_, false, nullptr, step_[3].template as<T>(), residual_};
    product.ceiling = ceiling_;
    batch_.each(begin, end, [&](const i64* offsets) INLINED {
      product.c.data = out_.data + offsets[0], product.a.data = a_.data + offsets[1];
      product.b.data = b_.data + offsets[2], product.residual.data = residual_.data + offsets[3];
      kernel(product);
    });
  }

  // This thread will most likely go on to the panel of weights at `next`, or to the operands in `after`.
  void block(const i64* offsets, Span rows, Span columns, Prefetch next, const Upcoming& after, T* scratch) const {
    auto moved = [&](Matrix<T> x, int k) { return x.data += offsets[k], x; };
    const Matrix<T> out = moved(out_, 0), a = moved(a_, 1), residual = moved(residual_, 3);
    const Matrix<T> b = is_narrow() ? Matrix<T>{} : moved(b_, 2);
    const T* bias = step_[3].template as<T>();
    const bool is_small =
        !is_packed(format_) && !is_narrow() && batch_.rank && rows_ * depth_ + depth_ * columns_ <= kSmallOperands;
    const i64 count = ceil_div(columns.size(), kPanel<T>);
    for (i64 k = 0; k == 0 || (k < depth_ && !context_.stopped()); k += run_) {
      const i64 depth = lesser(run_, depth_ - k);
      const bool last = k + depth == depth_;
      auto panel_at = [&](i64 column) -> Matrix<T> {
        if (packs_b_) return {scratch + (column - columns.begin) * words(depth), kPanel<T>};
        return is_packed(format_) ? weights(column, k) : b.from(k, column);
      };
      auto weights_after = [&](i64 column) {
        if (column + kPanel<T> < columns.end) return memory_of_weights(column + kPanel<T>, k);
        return last ? next : memory_of_weights(columns.begin, k + depth);
      };
      if (format_ == WeightFormat::int16_to_float32) {
        dequantize_b(scratch, k, depth, columns);
      } else if (const BlockFormat* blocks = block_format(format_)) {
        widen_blocks_of_b(scratch, BlockLayout(*blocks), k, depth, columns);
      } else if (packs_b_ && is_narrow()) {
        widen_b(scratch, offsets[2] + k * b_.row_stride + columns.begin * b_.column_stride, depth, columns.size());
      } else if (packs_b_) {
        pack_b(scratch, b.from(k, columns.begin), depth, columns.size());
      }

      // A last band that is little more than a full one is not worth a pass of its own.
      const i64 bands = greater<i64>(1, (rows.size() + kBandRows / 2) / kBandRows);
      const Upcoming upcoming = last ? after : start_of_run(offsets, rows, columns, k + depth);
      for (i64 done = 0, left_bands = bands; done < bands; ++done, --left_bands) {
        const Span band = {rows.begin + done * kBandRows,
                           left_bands == 1 ? rows.end : rows.begin + (done + 1) * kBandRows};
        Matrix<T> left = a.from(band.begin, k);
        if (packs_a_) left = pack_a(scratch + packs_b_ * block_columns_ * words_, left, band.size(), depth);
        const Prefetch below =
            left_bands == 1 ? upcoming.a : rows_of(a.from(band.end, k), lesser(kBandRows, rows.end - band.end), depth);
        // The first panels of the last few bands fetch the next block of b, and all others the next band.
        const i64 fetching = lesser<i64>(bands, 4);
        const i64 for_b = upcoming.b.bytes && left_bands <= fetching && band.size() >= kBandRows / 2 ? count / 2 : 0;
        for (i64 index = 0, column = columns.begin; index < count; ++index, column += kPanel<T>) {
          const i64 width = lesser<i64>(kPanel<T>, columns.end - column);
          Product<T> product = {band.size(), width, words(depth), left, panel_at(column), out.from(band.begin, column)};
          product.accumulates = k > 0, product.c_is_far = true;
          if (last) product.bias = bias ? bias + column : nullptr, product.ceiling = ceiling_;
          if (last && residual.data && !activate_) product.residual = residual.from(band.begin, column);
          // Weights come from main memory when the first band meets them.
          product.prefetch = is_packed(format_) && band.begin == rows.begin ? weights_after(column)
                             : is_small                                     ? next_operand(a, b, index % 2)
                             : index < for_b
                                 ? part_of(upcoming.b, (fetching - left_bands) * for_b + index, fetching * for_b)
                                 : part_of(below, index - for_b, count - for_b);
          kernel_for(width)(product);
        }
        if (last && activate_) finish(out, residual, band, columns);
      }
    }
  }

  PanelKernel<T> kernel_for(i64 columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (is_bfloat16(format_)) return paired_panel_kernel(columns);
      if (is_packed(format_) && is_narrow()) return widening_panel_kernel(step_[2].dtype, columns);
    }
    return panel_kernel<T>(columns);
  }

  // The a or the b of the batch's next product.
  Prefetch next_operand(Matrix<T> a, Matrix<T> b, bool second) const {
    const i64* strides = batch_.strides[batch_.rank - 1];
    a.data += strides[1], b.data += strides[2];
    return second ? memory_of(b, depth_, columns_) : memory_of(a, rows_, depth_);
  }

  // Copies some rows of the depth, as pairs if the product is in bfloat16.
  void copy_words(Matrix<T> to, Matrix<T> from, i64 depth, i64 columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (is_bfloat16(format_)) return pair_rows(to, from, depth, columns);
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

  // `pack_b` for the halves that start at this element of b. Each square is widened as it lies, and then copied.
  void widen_b(T* panels, i64 start, i64 depth, i64 columns) const {
    constexpr i64 kSide = 64;
    alignas(kCacheLine) T memory[kSide * kSide];
    const Operand& b = step_[2];
    const bool by_rows = b_.column_stride == 1;
    const Matrix<T> square = by_rows ? Matrix<T>{memory, kSide} : Matrix<T>{memory, 1, kSide};
    const i64 along = by_rows ? 1 : b_.row_stride, between = by_rows ? b_.row_stride : b_.column_stride;
    for (i64 k = 0; k < depth; k += kSide) {
      for (i64 column = 0; column < columns; column += kSide) {
        const i64 height = lesser(kSide, depth - k), width = lesser(kSide, columns - column);
        const i64 corner = start + k * b_.row_stride + column * b_.column_stride;
        for (i64 line = 0; line < (by_rows ? height : width); ++line) {
          const char* from = b.data + (corner + line * between) * size_of(b.dtype);
          load_row(memory + line * kSide, from, b.dtype, along, by_rows ? width : height);
        }
        for (i64 part = 0; part < width; part += kPanel<T>) {
          const Matrix<T> panel = {panels + (column + part) * words(depth), kPanel<T>};
          copy_words(panel.from(words(k)), square.from(0, part), height, lesser<i64>(kPanel<T>, width - part));
        }
      }
    }
  }

  // `pack_b` for int16 weights.
  void dequantize_b(T* panels, i64 k, i64 depth, Span columns) const {
    if constexpr (std::is_same_v<T, float>) {
      const Matrix<Word> b = {step_[2].template as<Word>(), step_[2].strides[0]};
      for (i64 column = columns.begin; column < columns.end; column += kPanel<T>, panels += depth * kPanel<T>) {
        dequantize_int16(panels, b.at(column / kPanel<T>), k, depth);
      }
    }
  }

  // `pack_b` for blocks, whose panels may be narrower.
  void widen_blocks_of_b(T* panels, const BlockLayout& layout, i64 k, i64 depth, Span columns) const {
    if constexpr (std::is_same_v<T, float>) {
      const Matrix<Word> b = {step_[2].template as<Word>(), step_[2].strides[0]};
      for (i64 at = 0; at < columns.size(); at += layout.kWidth) {
        const Matrix<T> to = {panels + at / kPanel<T> * kPanel<T> * depth + at % kPanel<T>, kPanel<T>};
        widen_blocks(to, layout, b.at((columns.begin + at) / layout.kWidth), k, depth);
      }
    }
  }

  // The activation, and the residual that follows it, while the band is still in cache.
  void finish(Matrix<T> out, Matrix<T> residual, Span rows, Span columns) const {
    const i64 together = columns.size() == out.row_stride && !residual.data ? rows.size() : 1;
    for (i64 row = rows.begin; row < rows.end; row += together) {
      T* line = out.at(row, columns.begin);
      activate_({line, {line}, together * columns.size()});
      if (residual.data)
        row_function<T>(MapFunction::add)({line, {line, residual.at(row, columns.begin)}, columns.size()});
    }
  }

  const Step& step_;
  Context& context_;
  const WeightFormat format_;
  Loop<4> batch_;  // out, a, b, residual
  i64 rows_, columns_, depth_, block_columns_;
  i64 run_, words_;  // the depth of a run, and the most T's that one takes
  Matrix<T> out_, a_, b_, residual_;
  T ceiling_;
  RowFunction<T> activate_ = nullptr;
  bool packs_a_, packs_b_;
};

template <class T>
bool weights_fit(const Step& step, i64 depth, i64 columns) {
  const Operand &out = step[0], &b = step[2];
  const i64 last = out.rank - 1, panels = ceil_div(columns, kPanel<T>);
  const bool widens = out.dtype == DType::f32 && (b.dtype == DType::f16 || b.dtype == DType::bf16);
  const bool is_floating = b.dtype == out.dtype || widens;
  if (const BlockFormat* blocks = block_format(WeightFormat(step.integer(1)))) {
    if (out.dtype != DType::f32 || depth % blocks->values || depth > 8 * b.count()) return false;
    const FormatSizes sizes = sizes_of(WeightFormat(step.integer(1)), depth);
    return b.fits_densely(DType::i32, ceil_div(columns, sizes.width), sizes.panel_words);
  }
  switch (WeightFormat(step.integer(1))) {
    case WeightFormat::strided:
    case WeightFormat::strided_to_bfloat16:
      return is_floating && shares_axes(b, out, last - 1) && b.shape[last - 1] == depth && b.shape[last] == columns;
    case WeightFormat::panels: return is_floating && b.fits_densely(b.dtype, panels, depth, kPanel<T>, 1);
    case WeightFormat::bfloat16_pairs: return b.fits_densely(DType::bf16, panels, ceil_div(depth, 2), kPanel<T>, 2);
    case WeightFormat::int16_to_float32:
      return out.dtype == DType::f32 && depth <= 2 * b.count() &&
             b.fits_densely(DType::i32, panels, Int16Layout::panel_words(ceil_div(depth, Int16Layout::kGroupDepth)));
    default: return false;
  }
}

template <class T>
bool operands_fit(const Step& step) {
  const Operand &out = step[0], &a = step[1], &b = step[2], &bias = step[3], &residual = step[4];
  const int last = out.rank - 1;
  if (last < 1 || !a || !b || !out.is_dense() || !shares_axes(a, out, last) || !shares_axes(residual, out, out.rank))
    return false;
  const i64 columns = out.shape[last], depth = a.shape[last];
  const bool residual_fits =
      !residual || (residual.dtype == out.dtype && (residual.strides[last] == 1 || columns == 1));
  return weights_fit<T>(step, depth, columns) && residual_fits && a.dtype == out.dtype &&
         bias.fits_densely(out.dtype, columns) && step.integer(0) < i64(MapFunction::checked_index);
}

}  // namespace

// out [..., M, N] <- a [..., M, K], b, bias? [N], residual? [..., M, N], next?; activation, format of b
//
//   strided              [..., K, N]
//   strided_to_bfloat16  the same, for a product that rounds both operands to bfloat16
//   panels               [panels, K, kPanel, 1], shared by the whole batch
//   bfloat16_pairs       [panels, K / 2, kPanel, 2] likewise, for a product that rounds a to bfloat16 too
//   int16_to_float32     as quantized.h has it, for processors that multiply floats faster than 16-bit integers
//   a block format       as blocks.h has it, widened with no rounding
//
// In a float32 product b may hold halves. `next` is the packed b of the next product, which is only fetched.
void matmul(const Step& step, Context& context) {
  with_float_type(step[0].dtype, context, [&]<class T>(T) {
    const bool rounds = is_bfloat16(WeightFormat(step.integer(1)));
    const bool possible = operands_fit<T>(step) && (!rounds || context.has_bfloat16(kDType<T>));
    possible ? Multiplier<T>(step, context).run() : context.malformed();
  });
}

}  // namespace opserve::ISA
