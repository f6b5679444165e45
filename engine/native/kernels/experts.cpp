// Products in which each row has chosen its matrix. Rows are grouped by their choice, and each group goes to the kernel
// of a plain product. That gives a row the same bits whichever rows are beside it.
#include "../checkpoint.h"
#include "quantized.h"
#include "weights.h"

namespace opserve::ISA {

Kernel matmul, integer_matmul;

namespace {

// A task takes a band of one expert's rows through some of its columns. Both its operand and its result stay in L2.
constexpr i64 kMostBandRows = 192, kMostBandBytes = 384 << 10, kMostColumns = 512;
// Every format's panels have a width that divides this.
constexpr i64 kColumnUnit = 64;
// Multiply-adds that are worth a task.
constexpr i64 kLeastTaskWork = 1 << 17;
// No plain product asks for more.
constexpr i64 kPlainScratchBytes = 2 << 20;

// Lets a task call a kernel.
class OneThread final : public Context {
 public:
  OneThread(Context& run, char* scratch) : run_(run), scratch_(scratch) {}

  int threads() const override { return 1; }
  bool has_bfloat16(DType dtype) const override { return run_.has_bfloat16(dtype); }
  bool has_vnni() const override { return run_.has_vnni(); }
  bool stopped() override { return run_.stopped(); }
  void refuse(const char* format, long long a, long long b) override { run_.refuse(format, a, b); }

 private:
  void run_tasks(i64 tasks, i64 scratch_bytes, const void* closure, Task task) override {
    if (scratch_bytes > kPlainScratchBytes) return malformed();
    for (i64 index = 0; index < tasks; ++index) task(closure, index, scratch_);
  }

  Context& run_;
  char* const scratch_;
};

// A matrix that holds the sizes to which its `Operand` points.
struct Strided {
  Strided(const char* start, DType type, i64 rows, i64 columns, i64 row_stride, i64 column_stride = 1)
      : data(const_cast<char*>(start)), dtype(type), shape{rows, columns}, strides{row_stride, column_stride} {}

  operator Operand() const { return {data, dtype, 2, shape, strides}; }

  char* data;
  DType dtype;
  i64 shape[2], strides[2];
};

constexpr Operand kAbsent = {nullptr, {}, -1, nullptr, nullptr};

void call(Kernel& product, Context& context, const Operand& out, const Operand& a, const Operand& b,
          const Operand& next, const i64* parameters, int parameter_count) {
  Step step = {{out, a, b, kAbsent, kAbsent, next}, parameters, parameter_count};
  for (int index = 6; index < kMaxOperands; ++index) step.operands[index].rank = -1;
  product(step, context);
}

// The choices [tokens, k], numbered in row-major order, of `count` experts from `first` on, sorted by expert.
class Groups {
 public:
  Groups(const Operand& memory, const Operand& experts, i64 total, i64 first, i64 count)
      : experts_(experts), total_(total), first_(first), count_(count), ends_(memory.as<i64>()) {}

  static i64 words(i64 choices, i64 experts) { return experts + choices; }

  // Says whether the run goes on.
  bool sort(Context& context) const {
    const i64 choices = experts_.count();
    each_until_stopped(context, count_, 1, [&](i64 expert) { ends_[expert] = 0; });
    if (context.stopped()) return false;
    each_until_stopped(context, choices, 1, [&](i64 choice) {
      const i64 index = read(experts_.as<i64>() + choice);
      if (index < -total_ || index >= total_) return context.refuse(kIndexOutOfRange, index, total_);
      if (const i64 expert = expert_of(choice); 0 <= expert && expert < count_) ++ends_[expert];
    });
    i64 before = 0;
    each_until_stopped(context, count_, 1, [&](i64 expert) {
      const i64 size = ends_[expert];
      ends_[expert] = before, before += size;
    });
    if (context.stopped()) return false;
    each_until_stopped(context, choices, 1, [&](i64 choice) {
      if (const i64 expert = expert_of(choice); 0 <= expert && expert < count_) order()[ends_[expert]++] = choice;
    });
    return !context.stopped();
  }

  i64* order() const { return ends_ + count_; }
  i64 begin(i64 expert) const { return expert ? ends_[expert - 1] : 0; }
  i64 end(i64 expert) const { return ends_[expert]; }
  // Counted from `first`.
  i64 expert_of(i64 choice) const {
    const i64 index = read(experts_.as<i64>() + choice);
    return (index < 0 ? index + total_ : index) - first_;
  }

 private:
  const Operand& experts_;
  const i64 total_, first_, count_;
  i64* const ends_;
};

// x is [tokens, k, width], or [tokens, 1, width] if a token's choices share one row.
bool has_rows_for(const Operand& x, const Operand& experts) {
  return experts.rank == 2 && experts.dtype == DType::i64 && experts.is_dense() && x.rank == 3 && x.is_dense() &&
         x.shape[0] == experts.shape[0] && (x.shape[1] == 1 || x.shape[1] == experts.shape[1]);
}

i64 row_bytes(const Operand& x) { return x.shape[2] * size_of(x.dtype); }

char* row_of(const Operand& x, const Operand& experts, i64 choice) {
  return x.data + (x.shape[1] == 1 ? choice / experts.shape[1] : choice) * row_bytes(x);
}

class ExpertMultiplier {
 public:
  ExpertMultiplier(const Step& step, Context& context)
      : step_(step), context_(context), out_(step[0]), a_(step[2]), b_(step[3]), experts_(step[4]) {}

  bool operands_fit() const {
    const bool rows_fit = has_rows_for(a_, experts_) && has_rows_for(out_, experts_);
    if (!rows_fit || out_.shape[1] != experts_.shape[1] || first_ < 0 || total_ < first_ || depth_ < 0) return false;
    return weights_fit() && step_[1] &&
           step_[1].fits_densely(DType::i64, Groups::words(choices(), count()) + choices() + 1);
  }

  void run() {
    if (!columns() || !choices() || !groups().sort(context_)) return;
    const i64 band_rows = greater<i64>(1, lesser(kMostBandRows, kMostBandBytes / greater<i64>(row_bytes(a_), 1)));
    const i64 bands = cut_into_bands(band_rows), units = ceil_div(columns(), kColumnUnit);
    if (!bands || context_.stopped()) return;
    const i64 worthwhile =
        units / ceil_div(kLeastTaskWork, kColumnUnit * greater<i64>(lesser(depth_, kLeastTaskWork), 1));
    across_ = greater(ceil_div(columns(), kMostColumns), lesser(ceil_div(8 * context_.threads(), bands), worthwhile));
    const i64 tasks = bands * across_, result_bytes = kMostBandRows * (kMostColumns + 2 * kColumnUnit) * sizeof(double);
    context_.parallel(tasks, kPlainScratchBytes + result_bytes + kMostBandBytes, [&](i64 task, char* scratch) {
      const i64 thread = context_.first_taker(task, tasks);
      const Prefetch next = context_.first_taker(task + 1, tasks) == thread
                                ? first_panel(piece(task + 1))
                                : first_panel_of(step_[5], thread, context_.threads());
      OneThread alone(context_, scratch + result_bytes + kMostBandBytes);
      multiply(piece(task), next, alone, scratch, scratch + kMostBandBytes);
    });
  }

 private:
  struct Piece {
    const i64* choices;
    i64 rows, expert, column, columns;
  };

  i64 columns() const { return out_.shape[2]; }
  i64 choices() const { return experts_.count(); }
  i64 count() const { return is_packed_ ? total_ : b_.shape[0]; }
  i64 width() const { return b_.rank == 4 ? b_.shape[2] : sizes_of(format_, depth_).width; }
  Groups groups() const { return {step_[1], experts_, total_, first_, count()}; }
  // Where each band starts among the sorted choices, and then where the last one ends.
  i64* band_starts() const { return groups().order() + choices(); }

  // As far as finding a piece of them goes. The plain product checks the rest.
  bool weights_fit() const {
    if (!is_packed_) return b_.rank == 3 && b_.shape[2] == columns();
    if (b_.rank < 2 || b_.rank > 4 || !b_.is_dense() || depth_ > 8 * b_.count()) return false;
    if (width() < 1 || kColumnUnit % width() || !columns() || total_ > b_.count()) return false;
    return b_.shape[0] == (total_ * __int128(columns()) + width() - 1) / width();
  }

  i64 cut_into_bands(i64 most_rows) const {
    const Groups sorted = groups();
    i64 *starts = band_starts(), bands = 0;
    starts[0] = 0;
    each_until_stopped(context_, count(), 1, [&](i64 expert) {
      if (sorted.begin(expert) == sorted.end(expert)) return;
      for (i64 left = ceil_div(sorted.end(expert) - starts[bands], most_rows); left > 0; --left, ++bands) {
        starts[bands + 1] = starts[bands] + (sorted.end(expert) - starts[bands]) / left;
      }
    });
    return bands;
  }

  Piece piece(i64 task) const {
    const i64 *start = band_starts() + task / across_, *own = groups().order() + start[0];
    const i64 units = ceil_div(columns(), kColumnUnit), part = task % across_;
    const i64 begin = part * units / across_ * kColumnUnit, end = (part + 1) * units / across_ * kColumnUnit;
    return {own, start[1] - start[0], groups().expert_of(own[0]), begin, lesser(end, columns()) - begin};
  }

  i64 panel_bytes() const { return b_.strides[0] * size_of(b_.dtype); }

  Prefetch first_panel(const Piece& p) const {
    if (!is_packed_) return {};
    return {b_.data + (p.expert * columns() + p.column) / width() * panel_bytes(), panel_bytes()};
  }

  void multiply(const Piece& p, Prefetch next, Context& alone, char* gathered, char* results) const {
    const char* rows = p.rows == 1 ? row_of(a_, experts_, p.choices[0]) : gathered;
    for (i64 row = 0; row < p.rows && p.rows > 1; ++row) {
      __builtin_memcpy(gathered + row * row_bytes(a_), row_of(a_, experts_, p.choices[row]), row_bytes(a_));
    }

    // Packed experts may share a panel. Then a few of a neighbour's columns are multiplied too, and left behind.
    Operand b = b_;
    i64 shape[4], skipped = 0, multiplied = p.columns;
    __builtin_memcpy(shape, b_.shape, b_.rank * sizeof(i64));
    if (is_packed_) {
      skipped = (p.expert * columns() + p.column) % width(), multiplied += skipped;
      shape[0] = ceil_div(multiplied, width());
      b.data = const_cast<char*>(first_panel(p).data), b.shape = shape;
    } else {
      shape[2] = p.columns;
      b = {b.data + (p.expert * b.strides[0] + p.column * b.strides[2]) * size_of(b.dtype), b.dtype, 2, shape + 1,
           b.strides + 1};
    }
    call(a_.dtype == DType::i32 ? integer_matmul : matmul, alone,
         Strided(results, out_.dtype, p.rows, multiplied, multiplied),
         Strided(rows, a_.dtype, p.rows, a_.shape[2], a_.shape[2]), b,
         Strided(next.data, DType::u8, 1, next.bytes, next.bytes), step_.parameters, 3);

    const i64 size = size_of(out_.dtype);
    for (i64 row = 0; row < p.rows; ++row) {
      __builtin_memcpy(out_.data + (p.choices[row] * columns() + p.column) * size,
                       results + (row * multiplied + skipped) * size, p.columns * size);
    }
  }

  const Step& step_;
  Context& context_;
  const Operand &out_, &a_, &b_, &experts_;
  const WeightFormat format_ = WeightFormat(step_.integer(1));
  const bool is_packed_ = format_ >= WeightFormat::panels;
  const i64 depth_ = step_.integer(2), total_ = step_.integer(3), first_ = step_.integer(4);
  i64 across_;  // how many pieces a band has
};

}  // namespace

// out [tokens, k, N], scratch [2·tokens·k + experts in b + 1] <- a [tokens, 1 or k, K or words], b, experts [tokens,
// k], next?; activation, format of b, K, the count of experts, the first one in b
//
// a and b are as `matmul` or `integer_matmul` takes them. A packed b has every expert's columns, side by side. A
// strided one is [some experts, K, N], and the results of the other experts are left as they are.
void expert_matmul(const Step& step, Context& context) {
  ExpertMultiplier multiplier(step, context);
  multiplier.operands_fit() ? multiplier.run() : context.malformed();
}

// out [E, K, N], scratch [tokens·k + E], scratch [tokens·k, K + N] <- a [tokens, 1 or k, K], grad [tokens, k, N],
// experts The gradient of `expert_matmul`'s b.
void expert_outer(const Step& step, Context& context) {
  const Operand &out = step[0], &memory = step[1], &sorted = step[2], &a = step[3], &grad = step[4], &experts = step[5];
  if (!has_rows_for(a, experts) || !has_rows_for(grad, experts) || out.rank != 3 || !memory || !sorted) {
    return context.malformed();
  }
  const i64 count = out.shape[0], depth = a.shape[2], columns = grad.shape[2], choices = experts.count();
  if (!out.fits_densely(a.dtype, count, depth, columns) || grad.dtype != a.dtype ||
      !memory.fits_densely(DType::i64, Groups::words(choices, count)) ||
      !sorted.fits_densely(a.dtype, choices, depth + columns)) {
    return context.malformed();
  }
  const Groups groups(memory, experts, count, 0, count);
  if (!out.count() || !groups.sort(context)) return;
  auto pair = [&](i64 place) { return sorted.data + place * (row_bytes(a) + row_bytes(grad)); };
  context.parallel_ranges(choices, depth + columns, [&](i64 begin, i64 end) {
    for (i64 place = begin; place < end; ++place) {
      __builtin_memcpy(pair(place), row_of(a, experts, groups.order()[place]), row_bytes(a));
      __builtin_memcpy(pair(place) + row_bytes(a), row_of(grad, experts, groups.order()[place]), row_bytes(grad));
    }
  });
  const i64 parameters[] = {i64(MapFunction::cast), i64(WeightFormat::strided)};
  for (i64 expert = 0; expert < count && !context.stopped(); ++expert) {
    const i64 first = groups.begin(expert), rows = groups.end(expert) - first;
    call(matmul, context, Strided(out.data + expert * depth * row_bytes(grad), a.dtype, depth, columns, columns),
         Strided(pair(first), a.dtype, depth, rows, 1, depth + columns),
         Strided(pair(first) + row_bytes(a), a.dtype, rows, columns, depth + columns), kAbsent, parameters, 2);
  }
}

}  // namespace opserve::ISA
