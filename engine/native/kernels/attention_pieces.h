// What attention's forward kernels share: how the work is cut into pieces, and what each fetches for the next.
#pragma once

#include "attention.h"
#include "rounded_rows.h"

namespace opserve::ISA {

// A piece takes up to this many queries through each block of keys and values while that is in cache.
constexpr i64 kPieceQueries = 256;
// In integers each piece rounds the keys and values anew, and its queries take half the room.
constexpr i64 kIntegerPieceQueries = 2 * kPieceQueries;
// Keys and values are fetched about this far ahead.
constexpr i64 kPrefetchedKeys = 2 * kKeyBlock;

// Each query of a strip is scored against all keys that any of them sees, so under a window a narrow one wastes less.
template <class T>
constexpr i64 kNarrowStrip = 2 * kLanes<T>;

enum Slot { kOut, kWeights, kStatistics, kFirstInput, kSegments = kFirstInput + 7 };

struct Piece {
  i64 index;
  Sequence sequence;
  Range queries;
};

// The first of these keys, to be fetched together. A short rest would leave no time to fetch what follows it.
INLINE Range first_run(Range keys) {
  return keys.size() < 2 * kPrefetchedKeys ? keys : Range{keys.begin, keys.begin + kPrefetchedKeys};
}

// How many scores the strips of these states have in a run of keys.
template <class State>
INLINE i64 scores_in(Range run, const State* state, const State* end) {
  i64 scores = 0;
  for (; state < end; ++state) scores += state->strip.queries.size() * greater<i64>(0, run.within(state->keys).size());
  return scores;
}

// Has the products of one run of keys fetch the next run, or else what ends this piece and begins the next.
// `out` starts at the piece's first query.
template <class T>
void prefetch_after(PrefetchQueue& prefetches, const Attention& a, Range run, Range seen, const Piece& piece,
                    const Piece& next, const Matrix<T>& out, i64 scores) {
  const bool last = run.end == seen.end;
  const Sequence owner = a.of_keys(last ? next.sequence : piece.sequence);
  const i64 guess = greater<i64>(0, next.queries.begin - a.left);  // of the next piece's first key
  const Range coming =
      first_run(last ? Range{guess, lesser(guess + seen.size(), owner.keys)} : Range{run.end, seen.end});
  prefetches.clear();
  if (last) prefetches.add(out, piece.queries.size(), a.value_depth);
  if (last) prefetches.add(a.part<T>(a.q, next.sequence).from(next.queries.begin), next.queries.size(), a.depth);
  prefetches.add(a.part<T>(a.k, owner).from(coming.begin), coming.size(), a.depth);
  prefetches.add(a.part<T>(a.v, owner).from(coming.begin), coming.size(), a.value_depth);
  prefetches.spread_over(scores * (a.depth + a.value_depth));
}

// How the queries of all heads are cut into pieces, which changes no bit.
template <class T>
class Pieces {
 public:
  // A piece stands for `together` heads, and names the first.
  Pieces(const Attention& a, Context& context, i64 together = 1) : a_(a), context_(context), together_(together) {
    const i64 heads = a.rows * ceil_div(a.heads, together), queries = lesser(a.longest, a.queries);
    // Fewer queries keep very wide heads in cache, and give every thread several pieces where heads are few.
    const i64 usual = a.rounding >= Rounding::int16 ? kIntegerPieceQueries : kPieceQueries;
    const i64 most = a.depth + a.value_depth > 256 ? usual / 4 : usual;
    const i64 wanted = greater(ceil_div(queries, most), ceil_div(4 * context.threads(), greater<i64>(heads, 1)));
    each = lesser(queries, round_up(ceil_div(queries, wanted), kPanel<T>));
    parts_ = ceil_div(queries, each), count = heads * parts_;
  }

  // The first piece from this index on.
  Piece from(i64 index) const {
    const i64 group = index / parts_, groups = ceil_div(a_.heads, together_);
    return first_of(index, group / groups, group % groups * together_, index % parts_);
  }

  INLINE Piece after(const Piece& piece) const {
    const auto& [index, sequence, queries] = piece;
    if (queries.begin > 0) return {index + 1, sequence, {queries.begin - each, queries.begin}};
    if (index + 1 == count) return {count, {}, {}};
    const bool is_last = sequence.head + together_ >= a_.heads;
    return first_of(index + 1, sequence.row + is_last, is_last ? 0 : sequence.head + together_, 0);
  }

  // Of an average piece.
  i64 work() const {
    const i64 keys = a_.segments ? a_.keys / greater<i64>(a_.rows, 1) : a_.keys;
    return together_ * a_.work(a_.segments ? lesser(each, keys) : each, keys);
  }

  i64 count, each;  // `each` is the most queries in one

 private:
  // Later queries come first: under a causal mask they are the long pieces. A short segment skips the parts that only
  // longer ones have.
  INLINE Piece first_of(i64 index, i64 row, i64 head, i64 part) const {
    const Sequence sequence = a_.segments ? segment(row, head) : a_.whole(row, head);
    const i64 needed = sequence.queries <= each ? 1 : ceil_div(sequence.queries, each);
    const i64 skipped = greater<i64>(parts_ - needed - part, 0), first = (parts_ - 1 - part - skipped) * each;
    return {index + skipped, sequence, {first, lesser(sequence.queries, first + each)}};
  }

  INLINE Sequence segment(i64 row, i64 head) const {
    const i64* bounds = a_.segments.as<i64>() + 2 * row;
    const i64 start = read(bounds), length = greater<i64>(read(bounds + 1), 0);
    if (start < 0 || length > a_.longest || start > a_.keys - length)
      return context_.malformed(), Sequence{row, head, 0, 0, 0};
    return {row, head, start, length, length};
  }

  const Attention& a_;
  Context& context_;
  const i64 together_;
  i64 parts_;
};

void attend_in_integers(const Operand& out, const RoundedRows* rounded, const Attention& attention, Context& context);

}  // namespace opserve::ISA
