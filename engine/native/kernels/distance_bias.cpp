// A bias for attention from each token's products with a table that has a row for each distance.
//
// A strip of tokens is multiplied by just the distances that it needs. Each token's results then lie one place further
// left than those of the token before it, so a row stride of one less reads them by position.
#include "loop.h"
#include "matrix.h"

namespace opserve::ISA {
namespace {

// A task has up to kSide queries and keys.
constexpr i64 kSide = 128, kStrip = 16;

enum Slot { kOut, kQ, kK, kForQ, kForK, kSegments };

struct Tokens {
  i64 first, count;
};

template <class T>
class Terms {
 public:
  Terms(i64 depth, i64 farthest, BumpAllocator& memory)
      : depth_(depth),
        farthest_(farthest),
        // Rows of a power of two would fall on few of the cache's sets.
        table_{memory.take<T>(depth * (2 * kSide + kStrip)), 2 * kSide + kStrip},
        products_{memory.take<T>(kStrip * (kSide + kStrip)), kSide + kStrip} {}

  // Calls body(first, count, terms) for each strip of `own`. Its terms have a row for each token of the strip and a
  // column for each of the `others`. Row d of `table`, which may be negative, is for another token d places later.
  template <class Body>
  INLINE void each_strip(Matrix<T> x, Matrix<T> table, Tokens own, Tokens others, const Body& body) const {
    lay_out(table, others.first - (own.first + own.count - 1), own.count + others.count - 1);
    for (i64 first = 0; first < own.count; first += kStrip) {
      const i64 count = lesser(kStrip, own.count - first);
      multiply<T>({.rows = count,
                   .columns = others.count + count - 1,
                   .depth = depth_,
                   .a = x.from(own.first + first),
                   .b = table_.from(0, own.count - first - count),
                   .c = products_});
      body(first, count, Matrix<T>{products_.data + count - 1, products_.row_stride - 1});
    }
  }

 private:
  // Gives each of `count` distances a column. Those beyond the table repeat its ends.
  void lay_out(Matrix<T> table, i64 least, i64 count) const {
    for (i64 done = 0; done < count;) {
      const i64 distance = least + done, row = greater(-farthest_, lesser(distance, farthest_));
      const i64 until = distance < -farthest_ ? -farthest_ : distance > farthest_ ? least + count : farthest_ + 1;
      const i64 run = lesser(until - distance, count - done);
      const Matrix<T> source = {table.at(row), row == distance ? table.row_stride : 0, table.column_stride};
      copy_matrix(table_.from(0, done), source.transposed(), depth_, run);
      done += run;
    }
  }

  const i64 depth_, farthest_;
  const Matrix<T> table_, products_;
};

template <class T>
void fill(const Step& step, Context& context) {
  const Operand &out = step[kOut], &segments = step[kSegments];
  const i64 heads = out.shape[1], longest = out.shape[2], sides = ceil_div(longest, kSide);
  const i64 tokens = step[kQ].shape[2], depth = step[kQ].shape[3], farthest = step[kForQ].shape[1] / 2;

  auto run = [&](const Terms<T>& terms, i64 tile) {
    const i64 row = tile / (sides * sides) / heads, head = tile / (sides * sides) % heads;
    const i64 start = segments ? read(segments.as<i64>() + 2 * row) : 0;
    const i64 length = segments ? read(segments.as<i64>() + 2 * row + 1) : longest;
    if (start < 0 || length < 0 || length > longest || start > tokens - length) return context.malformed();
    auto side = [&](i64 index) { return Tokens{index * kSide, lesser(kSide, length - index * kSide)}; };
    const Tokens queries = side(tile / sides % sides), keys = side(tile % sides);
    if (queries.count <= 0 || keys.count <= 0) return;

    auto part = [&](const Operand& x, i64 offset) {
      return Matrix<T>{x.as<T>() + offset + head * x.strides[1], x.strides[2], x.strides[3]};
    };
    auto sequence = [&](const Operand& x) { return part(x, segments ? start * x.strides[2] : row * x.strides[0]); };
    auto table = [&](const Operand& x, i64 sign) {
      return Matrix<T>{x.as<T>() + head * x.strides[0] + farthest * x.strides[1], sign * x.strides[1], x.strides[2]};
    };
    const Matrix<T> bias = part(out, row * out.strides[0]).from(queries.first, keys.first);
    terms.each_strip(sequence(step[kK]), table(step[kForK], -1), keys, queries, [&](i64 first, i64 count, auto by_key) {
      copy_matrix(bias.from(0, first), by_key.transposed(), queries.count, count);
    });
    terms.each_strip(sequence(step[kQ]), table(step[kForQ], 1), queries, keys, [&](i64 first, i64 count, auto added) {
      for (i64 query = 0; query < count; ++query) {
        T *to = bias.at(first + query), *from = added.at(query);
        sweep<T>(keys.count, [&](auto at) INLINED { at.put(to, at.get(to) + at.get(from)); });
      }
    });
  };

  BumpAllocator measured;
  Terms<T>(depth, farthest, measured);
  const i64 tiles = out.shape[0] * heads * sides * sides, each = ceil_div(tiles, 1 << 14);
  context.parallel(ceil_div(tiles, each), measured.bytes, [&](i64 task, char* scratch) {
    BumpAllocator memory(scratch);
    const Terms<T> terms(depth, farthest, memory);
    for (i64 tile = task * each; tile < lesser(tiles, (task + 1) * each) && !context.stopped(); ++tile) {
      run(terms, tile);
    }
  });
}

bool operands_fit(const Step& step) {
  const Operand &out = step[kOut], &q = step[kQ], &table = step[kForQ], &segments = step[kSegments];
  if (out.rank != 4 || q.rank != 4 || table.rank != 3 || !step[kK] || !step[kForK]) return false;
  const i64 rows = out.shape[0], heads = out.shape[1], longest = out.shape[2], depth = q.shape[3];
  auto is_sequence = [&](Slot slot) {
    return step[slot].fits(out.dtype, segments ? 1 : rows, heads, segments ? q.shape[2] : longest, depth);
  };
  auto is_table = [&](Slot slot) { return step[slot].fits(out.dtype, heads, table.shape[1] | 1, depth); };
  return out.fits_densely(out.dtype, rows, heads, longest, longest) && is_sequence(kQ) && is_sequence(kK) &&
         is_table(kForQ) && is_table(kForK) && (!segments || segments.fits_densely(DType::i64, rows, 2));
}

}  // namespace

// out [B, H, T, T] <- q, k [B, H, T, D], for_q, for_k [H, 2F + 1, D], segments?
// With segments [B, 2], as attention takes them, q and k are packed, and out is written only within each segment.
void distance_bias(const Step& step, Context& context) {
  if (!operands_fit(step)) return context.malformed();
  if (step[kOut].count()) with_float_type(step[kOut].dtype, context, [&]<class T>(T) { fill<T>(step, context); });
}

}  // namespace opserve::ISA
