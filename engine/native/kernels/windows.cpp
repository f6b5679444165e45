// Convolution, which reads each window where it lies in a box.
#include "windows.h"

#include "integer_tile.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;
constexpr i64 kMostChunkDepth = 1 << 15;

class Convolver {
 public:
  Convolver(const Step& step, const WindowTiles& tiles, Context& context)
      : step_(step),
        context_(context),
        tiles_(tiles),
        channels_(step[kX].shape[tiles.axes]),
        columns_(step[kOut].shape[tiles.axes]),
        filler_(step.real(kFiller)),
        activate_(activation_of(step)) {}

  // Lays each window out as a row.
  void copy() {
    const i64 width = lesser<i64>(channels_, 256);
    tiles_.cut(1024, kBoxFloats / width, 1, 8);
    each_task(width, channels_, width, 0, [&](Box& box, i64 channel, i64 count, float*) {
      box.fill(step_[kX], channel, count, filler_);
      const i64 together = count == channels_ ? adjacent_taps() : 1;
      box.each_line(step_[kOut], step_[kResidual], [&](Matrix<float> out, Matrix<float>, Box::Line line) {
        for (i64 row = 0; row < line.count; ++row) {
          const float* window = box.pixels + box.starts[line.first + row * line.step];
          for (i64 tap = 0; tap < tiles_.taps; tap += together) {
            const float* from = window + box.taps[tap];
            float* to = out.at(row) + tap * channels_ + channel;
            sweep<float>(together * count, [&](auto at) INLINED { at.put(to, at.get(from)); });
          }
        }
      });
    });
  }

  // Multiplies the windows by the filters.
  void multiply() {
    // With few columns a tile is little work, so it takes more windows.
    const i64 most_windows = greater<i64>(32 * kTileRows, 16384 / round_up(columns_, 32));
    const i64 chunk = step_.integer(kChunk), columns = cut_for_products(most_windows, 256);
    each_task(chunk, columns_, columns, tiles_.windows * columns, [&](Box& box, i64 column, i64 count, float* results) {
      each_chunk(box, [&](i64 channel, i64 channels) {
        const i64 together = channels == chunk ? adjacent_taps() : 1;
        for (i64 at = 0; at < count; at += kPanel<float>) {
          const i64 width = lesser<i64>(kPanel<float>, count - at);
          const Matrix<float> a = {box.pixels, 0}, c = {results + at, columns};
          Product<float> product = {box.windows, width, together * channels, a, weights(column + at, channel), c};
          product.scattered = {box.starts, box.taps, tiles_.taps / together, together};
          product.accumulates = channel > 0, product.prefetch = weights_after(column, count, at, channel);
          if (step_[kBias] && channel == 0) product.bias = step_[kBias].as<float>() + column + at;
          scattered_panel_kernel(width)(product);
        }
      });
      finish(box, {results, columns}, box.windows, column, count);
    });
  }

  // Winograd's F(2, 3) along the last `Axes` axes. A window of 4 taps gives 2 outputs for 4 products in place of 6,
  // if its taps are first turned into 4 sums and differences, as the filters have been.
  template <int Axes>
  void multiply_transformed() {
    constexpr int kTerms = Axes == 1 ? 4 : 16, kOutputs = 1 << Axes;
    const i64 chunk = step_.integer(kChunk), columns = cut_for_products(kTileRows * 128 / kTerms + 1, 128);
    // Each term has a matrix of its own. The gaps keep them from sharing the cache's sets.
    const i64 width = round_up(chunk, kFloats), term_floats = tiles_.windows * width + 16;
    const i64 sum_floats = tiles_.windows * columns + 16;
    const i64 floats = kTerms * (term_floats + sum_floats) + kOutputs * tiles_.windows * columns;
    each_task(width, columns_, columns, floats, [&](Box& box, i64 column, i64 count, float* terms) {
      float *const sums = terms + kTerms * term_floats, *const results = sums + kTerms * sum_floats;
      each_chunk(box, [&](i64 channel, i64 channels) {
        for (i64 window = 0; window < box.windows; ++window) {
          sweep<float>(channels, [&](auto at) INLINED {
            F32 x[kTerms];
            repeat<kTerms>([&](int tap) INLINED { x[tap] = at.get(box.pixels + box.starts[window] + box.taps[tap]); });
            along_each_axis<Axes>(x, [](F32& a, F32& b, F32& c, F32& d) INLINED {
              const F32 sum = b + c, difference = c - b;
              a -= c, d = b - d, b = sum, c = difference;
            });
            repeat<kTerms>([&](int term)
                               INLINED { store(terms + term * term_floats + window * width + at.at, x[term]); });
          });
        }
        for (i64 at = 0; at < count; at += kPanel<float>) {
          Product<float> product = {box.windows, lesser<i64>(kPanel<float>, count - at), channels, {}, {}, {}};
          const Prefetch after = weights_after(column, count, at, channel);
          for (int term = 0; term < kTerms; ++term) {
            product.a = {terms + term * term_floats, width}, product.c = {sums + term * sum_floats + at, columns};
            product.b = weights(column + at, channel).from(term * channels), product.accumulates = channel > 0;
            const Prefetch next = memory_of(product.b.from(channels), channels, kPanel<float>);
            product.prefetch = {term + 1 < kTerms ? next.data : after.data,
                                term + 1 < kTerms || after.bytes ? next.bytes : 0};
            panel_kernel<float>(product.columns)(product);
          }
        }
      });
      const i64 across = box.windows_across();
      for (i64 window = 0; window < box.windows; ++window) {
        float* const first = results + (window / across * across * kOutputs + window % across * 2) * columns;
        sweep<float>(count, [&](auto at) INLINED {
          F32 x[kTerms];
          repeat<kTerms>([&](int term) INLINED { x[term] = at.get(sums + term * sum_floats + window * columns); });
          along_each_axis<Axes>(x, [](F32& a, F32& b, F32& c, F32& d) INLINED { a += b + c, b = b - c - d; });
          const F32 bias = step_[kBias] ? at.get(step_[kBias].as<float>() + column) : F32{};
          each_sum<Axes, 2>([&](int down, int right) INLINED {
            store(first + (down * 2 * across + right) * columns + at.at, x[4 * down + right] + bias);
          });
        });
      }
      finish(box, {results, columns}, kOutputs * box.windows, column, count);
    });
  }

 private:
  static constexpr i64 kBoxFloats = 10 << 10;  // most of L1

  // Calls body on each row of 4 in x, and then on each column if it is a square.
  template <int Axes>
  INLINE static void along_each_axis(F32* x, const auto& body) {
    repeat<Axes == 1 ? 1 : 4>([&](int i) INLINED { body(x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]); });
    if constexpr (Axes == 2) repeat<4>([&](int i) INLINED { body(x[i], x[i + 4], x[i + 8], x[i + 12]); });
  }

  // How many taps follow each other in a box.
  i64 adjacent_taps() const {
    const Slide& last = tiles_.slides[tiles_.axes - 1];
    return last.dilation == 1 && !last.is_apart ? last.taps : 1;
  }

  // Gives the columns that are multiplied together. A box is copied again for each such part, and the weights are read
  // again for each tile, which costs more.
  i64 cut_for_products(i64 most_windows, i64 most_columns) {
    const i64 wanted = context_.threads() == 1 ? 1 : 2 * context_.threads();
    const i64 most_pixels = 8 * kBoxFloats / step_.integer(kChunk);
    i64 columns = lesser(round_up(columns_, kPanel<float>), most_columns);
    tiles_.cut(most_windows, most_pixels, 1, 8 * kTileRows);
    while (columns >= 128 && tiles_.count * ceil_div(columns_, columns) < wanted)
      columns = round_up(columns / 2, kPanel<float>);
    tiles_.cut(most_windows, most_pixels, ceil_div(wanted, ceil_div(columns_, columns)), 8 * kTileRows);
    return columns;
  }

  // Calls body(box, first, count, room for `floats`) for each tile, and each part of up to `each` among `total`
  // columns.
  void each_task(i64 width, i64 total, i64 each, i64 floats, const auto& body) const {
    constexpr i64 kTaskWork = 1 << 16, kMostTaskWork = 1 << 20;
    const i64 depth = step_[kWeights].rank == 4 ? channels_ : 1, parts = ceil_div(total, each);
    const i64 work = tiles_.windows * each * (tiles_.taps * depth + 8);
    const i64 even = tiles_.count * parts / (8 * context_.threads());
    const i64 group = greater<i64>(1, greater(kTaskWork / work, lesser(even, kMostTaskWork / work)));
    // A thread has a range of the tasks, and so of whichever operand is larger.
    const bool by_columns = step_[kWeights] && step_[kWeights].count() > step_[kX].count();
    BumpAllocator measured;
    Box(tiles_, width, measured), measured.take<float>(floats);
    context_.parallel(ceil_div(tiles_.count * parts, group), measured.bytes, [&](i64 task, char* scratch) {
      BumpAllocator memory(scratch);
      Box box(tiles_, width, memory);
      float* const room = memory.take<float>(floats);
      for (i64 item = task * group, latest = -1; item < lesser(task * group + group, tiles_.count * parts); ++item) {
        const i64 tile = by_columns ? item % tiles_.count : item / parts;
        const i64 first = (by_columns ? item / tiles_.count : item % parts) * each;
        if (tile != latest) box.move_to(latest = tile);
        body(box, first, lesser(each, total - first), room);
      }
    });
  }

  // Fills the box with each chunk of the channels in turn, and calls body(first channel, count).
  void each_chunk(const Box& box, const auto& body) const {
    until_stopped(context_, channels_, step_.integer(kChunk), [&](i64 begin, i64 end) {
      box.fill(step_[kX], begin, end - begin, filler_), body(begin, end - begin);
    });
  }

  // The panel with this column, from the chunk that starts with this channel.
  Matrix<float> weights(i64 column, i64 channel) const {
    const Operand& b = step_[kWeights];
    return {b.as<float>() + column / kPanel<float> * b.strides[0] + channel * tiles_.taps * kPanel<float>,
            kPanel<float>};
  }

  // What a task with `count` columns reads after its panel `at`.
  Prefetch weights_after(i64 column, i64 count, i64 at, i64 channel) const {
    const i64 chunk = step_.integer(kChunk);
    if ((at += kPanel<float>) >= count) at = 0, channel += chunk;
    if (channel >= channels_) return {};
    return memory_of(weights(column + at, channel), lesser(chunk, channels_ - channel) * tiles_.taps, kPanel<float>);
  }

  // Activates the tile's results, adds the residual, and copies them out.
  void finish(const Box& box, Matrix<float> results, i64 rows, i64 column, i64 columns) const {
    if (activate_ && columns == results.row_stride) activate_({results.data, {results.data}, rows * columns});
    for (i64 row = 0; activate_ && columns < results.row_stride && row < rows; ++row) {
      activate_({results.at(row), {results.at(row)}, columns});
    }
    box.each_line(step_[kOut], step_[kResidual], [&](Matrix<float> out, Matrix<float> residual, Box::Line line) {
      const Matrix<float> own = {results.at(line.first), line.step * results.row_stride};
      for (i64 row = 0; residual.data && row < line.count; ++row) {
        float *sum = own.at(row), *term = residual.at(row, column);
        sweep<float>(columns, [&](auto at) INLINED { at.put(sum, at.get(sum) + at.get(term)); });
      }
      copy_matrix(out.from(0, column), own, line.count, columns);
    });
  }

  const Step& step_;
  Context& context_;
  WindowTiles tiles_;
  const i64 channels_, columns_;
  const float filler_;
  const RowFunction<float> activate_;
};

// Whether the parameters are in range, so that no coordinate overflows.
bool read_slides(const Step& step, WindowTiles& tiles) {
  const Operand &out = step[kOut], &x = step[kX];
  tiles.axes = x.rank - 1, tiles.taps = 1;
  if (x.rank < 3 || tiles.axes > tiles.kMostAxes || !shares_axes(x, out, 1)) return false;
  tiles.slides[0] = {x.shape[0], out.shape[0]};
  for (int axis = 1; axis < tiles.axes; ++axis) {
    auto parameter = [&](int index) { return step.integer(kFirstSlide + 4 * (axis - 1) + index); };
    const Slide& slide =
        tiles.slides[axis] = {x.shape[axis], out.shape[axis], parameter(0), parameter(1), parameter(2), parameter(3)};
    auto within = [](i64 value, i64 least, i64 most) { return least <= value && value <= most; };
    if (!within(slide.taps, 1, kMostTaps / tiles.taps) || !within(slide.dilation, 1, i64(1) << 31) ||
        !within(slide.stride, 1, (i64(1) << 60) / slide.outputs) || !within(slide.before, 0, i64(1) << 60)) {
      return false;
    }
    tiles.taps *= slide.taps;
  }
  return true;
}

// Turns windows of 3 taps into half as many of 4, on all axes or none.
bool pair_windows(WindowTiles& tiles) {
  for (int axis = 1; axis < tiles.axes; ++axis) {
    Slide& slide = tiles.slides[axis];
    if (slide.taps != 3 || slide.stride != 1 || slide.dilation != 1) return false;
    slide.taps = 4, slide.stride = slide.outputs_of_window = 2, tiles.taps = tiles.taps / 3 * 4;
  }
  return tiles.axes <= 3;
}

bool operands_fit(const Step& step, const WindowTiles& tiles, WindowMethod method) {
  const Operand &out = step[kOut], &x = step[kX], &weights = step[kWeights], &residual = step[kResidual];
  const i64 channels = x.shape[tiles.axes], columns = out.shape[tiles.axes], chunk = step.integer(kChunk);
  const bool adds = shares_axes(residual, out, out.rank) &&
                    (!residual || (residual.dtype == DType::f32 &&
                                   (residual.strides[tiles.axes] == (method != WindowMethod::mean) || columns == 1)));
  const bool copies_words = method == WindowMethod::copy && x.dtype == DType::i32 && x.is_dense() && channels > 1;
  if (out.dtype != x.dtype || (x.dtype != DType::f32 && !copies_words) || !adds ||
      !step[kBias].fits_densely(DType::f32, columns) ||
      std::uint64_t(step.integer(kActivation)) >= std::uint64_t(MapFunction::checked_index)) {
    return false;
  }
  switch (method) {
    using enum WindowMethod;
    case copy: return out.is_dense() && columns % tiles.taps == 0 && columns / tiles.taps == channels;
    case sum: return columns == channels && weights.fits_densely(DType::f32, tiles.taps, channels);
    case mean:
    case max: return columns == channels && !weights && !step[kBias];
    case product:
    case winograd:
      return weights && 0 < chunk && chunk <= lesser(channels, kMostChunkDepth / tiles.taps) &&
             channels <= weights.count() &&
             weights.fits_densely(DType::f32, ceil_div(columns, kPanel<float>), tiles.taps * channels, kPanel<float>,
                                  1);
    default: return false;
  }
}

}  // namespace

// out [B, ..., O] <- x [B, ..., C], weights?, bias? [O], residual? [B, ..., O]; method, activation, filler, chunk, and
// for each of the one to three axes between: taps, stride, dilation, and the padding before it. x and out may have any
// strides, but for sum, mean and max only those that window_folds.cpp has a way for.
//
//   copy      out is dense, and O is taps * C. A dense x may also hold the words of rounded pixels
//   sum, max  O is C. A sum may have weights [taps, C]
//   mean      a sum with no weights that is divided by the residual, which is the same in all columns
//   product   the weights are matmul's panels. Their depth runs over chunks of channels, then taps, then channels
//   winograd  the same for 3 adjacent taps on one or two axes, whose weights have been transformed into 4
void windows(const Step& step, Context& context) {
  const auto method = WindowMethod(step.integer(kMethod));
  WindowTiles tiles;
  if (!read_slides(step, tiles) || (method == WindowMethod::winograd && !pair_windows(tiles)) ||
      !operands_fit(step, tiles, method)) {
    return context.malformed();
  }
  switch (Convolver convolver(step, tiles, context); method) {
    case WindowMethod::copy: return convolver.copy();
    case WindowMethod::product: return convolver.multiply();
    case WindowMethod::winograd:
      return tiles.axes == 2 ? convolver.multiply_transformed<1>() : convolver.multiply_transformed<2>();
    default: return fold_windows(step, tiles, context);
  }
}

}  // namespace opserve::ISA
