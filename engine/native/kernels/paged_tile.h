// The layout of a paged KV cache, and the micro-kernel that attends over it.
//
// Keys lie on the vector lanes and queries are broadcast. So each score is one chain over the features, and each output
// one chain over the keys, and a query's result has the same bits however many rows its tile has.
#pragma once

#include "functions.h"
#include "halves.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;
// One head's part of a page holds its values [token][feature], and then its keys [feature][token]. So a vector that
// starts in the last value ends inside the page.
constexpr int kPageTokens = 16;
// A tile's scores for one partition take 6 KB, and so stay in L1 beside the keys that stream past.
constexpr int kPartitionKeys = 256;

INLINE F32 load_floats(const float* from) { return load(from); }
INLINE F32 load_floats(const Half* from) { return widen(from); }

// A range of keys, rows or partitions.
struct Span {
  i64 begin, end;

  INLINE bool is_empty() const { return begin >= end; }
  INLINE Span within(Span other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }
};

// One key head of one sequence.
template <class T>
struct HeadPages {
  char* data;
  i64 page_bytes;
  const i64* table;  // or none, if its pages follow one another
  i64 depth, value_depth;

  INLINE T* values(i64 page) const {
    return reinterpret_cast<T*>(data + (table ? read(table + page) : page) * page_bytes);
  }
  INLINE T* keys(i64 page) const { return values(page) + kPageTokens * value_depth; }
};

// Brings some pages of a head into the cache, a line at a time. The processor cannot guess where the next page lies,
// and without this a decoding step reads its keys at a quarter of memory's speed.
template <class T>
class Lookahead {
 public:
  Lookahead() = default;
  INLINE Lookahead(const HeadPages<T>& head, Span keys)
      : head_(head), page_(keys.begin / kPageTokens), end_page_(ceil_div(keys.end, kPageTokens)) {}

  // Where the next `bytes` lie, for the caller to prefetch among its arithmetic. After the last it gives `idle`.
  INLINE const char* take(i64 bytes, const void* idle) {
    if (next_ >= end_) {
      if (page_ == end_page_) return static_cast<const char*>(idle);
      next_ = reinterpret_cast<const char*>(head_.values(page_++));
      end_ = next_ + kPageTokens * (head_.depth + head_.value_depth) * sizeof(T);
    }
    return (next_ += bytes) - bytes;
  }

  void fetch_all() {
    while (take(0, nullptr)) {
      for (; next_ < end_; next_ += kCacheLine) __builtin_prefetch(next_);
    }
  }

 private:
  HeadPages<T> head_ = {};
  i64 page_ = 0, end_page_ = 0;
  const char *next_ = nullptr, *end_ = nullptr;
};

template <int Bytes>
INLINE void prefetch_and_advance(const char*& ahead) {
  UNROLL for (int at = 0; at < Bytes; at += kCacheLine) __builtin_prefetch(ahead + at);
  ahead += Bytes;
}

// A softmax over some keys, not yet divided by its sum: the sums of weighted values, in whole vectors, and then these.
struct Partial {
  float* sums;
  i64 width;

  INLINE static i64 floats(i64 width) { return width + kFloats; }
  INLINE Partial operator[](i64 row) const { return {sums + row * floats(width), width}; }
  INLINE float& maximum() const { return sums[width]; }
  INLINE float& total() const { return sums[width + 1]; }

  INLINE void clear() const {
    for (i64 at = 0; at < floats(width); at += kFloats) store(sums + at, F32{});
    maximum() = -kInfinity<float>;
  }

  INLINE void add(Partial next) const {
    const F32 old = splat(maximum()), added = splat(next.maximum()), top = max(old, added);
    const F32 keep = exp2(old - top), take = exp2(added - top);
    for (i64 at = 0; at < width; at += kFloats)
      store(sums + at, fma(load(sums + at), keep, load(next.sums + at) * take));
    total() = total() * keep[0] + next.total() * take[0], maximum() = top[0];
  }
};

// Up to kTileRows queries against one partition.
template <class T>
struct Tile {
  const HeadPages<T>& head;
  const float* queries;   // [row][feature], scaled
  i64 first_key;          // of the partition
  Span spans[kTileRows];  // within the partition. Neither end decreases from row to row.
  float* scores;          // [row][kPartitionKeys]
  Partial result;
  Lookahead<T>& lookahead;  // it fetches a byte for each that the tile reads
  float softcap;
};

// With few rows, more vectors keep the multipliers busy.
template <int Rows>
constexpr int kVectors = Rows <= 3 ? 4 : kPanelVectors;

template <int Rows, class T>
INLINE void compute_scores(const Tile<T>& tile) {
  constexpr int vectors = kVectors<Rows>, keys = vectors * kFloats, kPaceFeatures = 16;
  const HeadPages<T>& head = tile.head;
  const i64 depth = head.depth, end = tile.spans[Rows - 1].end, last_page = (end - 1) / kPageTokens;
  const i64 first_page = tile.spans[0].begin / kPageTokens;
  for (i64 key = tile.spans[0].begin / keys * keys; key < end; key += keys) {
    const T* from[vectors];
    UNROLL for (int v = 0; v < vectors; ++v) {
      const i64 at = key + v * kFloats;
      from[v] = head.keys(greater(first_page, lesser(at / kPageTokens, last_page))) + at % kPageTokens;
    }
    F32 sums[Rows][vectors] = {};
    for (i64 feature = 0; feature < depth;) {
      const char* ahead = tile.lookahead.take(kPaceFeatures * keys * sizeof(T), tile.scores);
      for (const i64 stop = lesser(depth, feature + kPaceFeatures); feature < stop; ++feature) {
        prefetch_and_advance<keys * sizeof(T)>(ahead);
        F32 lanes[vectors];
        UNROLL for (int v = 0; v < vectors; ++v) lanes[v] = load_floats(from[v] + feature * kPageTokens);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const F32 query = splat(tile.queries[r * depth + feature]);
          UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = fma(query, lanes[v], sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* to = tile.scores + r * kPartitionKeys + (key - tile.first_key);
      UNROLL for (int v = 0; v < vectors; ++v) store(to + v * kFloats, sums[r][v]);
    }
  }
}

// Turns one row's scores, which are to base 2, into weights.
inline void weigh(float* scores, Span span, float softcap, Partial result) {
  const i64 begin = span.begin / kFloats * kFloats, end = round_up(span.end, kFloats);
  for (i64 at = begin; softcap && at < end; at += kFloats)
    store(scores + at, tanh(load(scores + at) / softcap) * softcap);
  const F32 hidden = splat(-kInfinity<float>);
  store(scores + begin, lane_numbers<float>() < int(span.begin - begin) ? hidden : load(scores + begin));
  float* last = scores + end - kFloats;
  store(last, lane_numbers<float>() < int(span.end - (end - kFloats)) ? load(last) : hidden);

  F32 top = hidden, total = {};
  for (i64 at = begin; at < end; at += kFloats) top = max(load(scores + at), top);
  top = max_across(top);
  for (i64 at = begin; at < end; at += kFloats) {
    const F32 weights = exp2(load(scores + at) - top);
    store(scores + at, weights), total += weights;
  }
  result.maximum() = top[0], result.total() = sum_across(total)[0];
}

template <int Rows, int Vectors, class T>
INLINE void sum_values(const Tile<T>& tile, i64 feature) {
  const HeadPages<T>& head = tile.head;
  const i64 depth = head.value_depth;
  constexpr int bytes = Vectors * kFloats * sizeof(T);
  F32 sums[Rows][Vectors] = {};
  // A key that only some rows see is left out of the others' sums, where even a weight of 0 could make a NaN.
  auto add_keys = [&](i64 key, i64 end, auto seen_by_all) INLINED {
    while (key < end) {
      const T* from = head.values(key / kPageTokens) + key % kPageTokens * depth + feature;
      const float* weights = tile.scores + (key - tile.first_key);
      const char* ahead = seen_by_all ? tile.lookahead.take(kPageTokens * bytes, tile.scores) : nullptr;
      for (const i64 stop = lesser(end, round_up(key + 1, kPageTokens)); key < stop; ++key, ++weights, from += depth) {
        if (seen_by_all) prefetch_and_advance<bytes>(ahead);
        F32 lanes[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) lanes[v] = load_floats(from + v * kFloats);
        UNROLL for (int r = 0; r < Rows; ++r) {
          if (!seen_by_all && (key < tile.spans[r].begin || key >= tile.spans[r].end)) continue;
          const F32 weight = splat(weights[r * kPartitionKeys]);
          UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(weight, lanes[v], sums[r][v]);
        }
      }
    }
  };
  const Span &first = tile.spans[0], &last = tile.spans[Rows - 1];
  add_keys(first.begin, last.begin, std::false_type());
  add_keys(last.begin, first.end, std::true_type());
  add_keys(greater(last.begin, first.end), last.end, std::false_type());
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(tile.result[r].sums + feature + v * kFloats, sums[r][v]);
  }
}

template <class T, int Rows = kTileRows>
void attend_tile(const Tile<T>& tile, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return attend_tile<T, Rows - 1>(tile, rows);
  }
  compute_scores<Rows>(tile);
  for (int r = 0; r < Rows; ++r) {
    const Span span = {tile.spans[r].begin - tile.first_key, tile.spans[r].end - tile.first_key};
    weigh(tile.scores + r * kPartitionKeys, span, tile.softcap, tile.result[r]);
  }
  constexpr int step = kVectors<Rows> * kFloats;
  i64 feature = 0;
  for (; feature + step <= tile.result.width; feature += step) sum_values<Rows, kVectors<Rows>>(tile, feature);
  for (; feature < tile.result.width; feature += kFloats) sum_values<Rows, 1>(tile, feature);
}

}  // namespace
}  // namespace opserve::ISA
