// Causal attention for generation: appends each token's key and value to a paged cache, and attends over the cache.
//
// A query's result has the same bits whatever shares its step. Keys lie on the vector lanes and queries are broadcast,
// so each score is one chain over the features, and each output one chain over the keys, however many rows a tile has.
// The softmax is taken over partitions at fixed positions, which are then combined in order: by the task that computes
// them all, or afterwards where threads have shared them out.
#include <initializer_list>

#include "../checkpoint.h"
#include "functions.h"
#include "halves.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

constexpr int kFloats = kLanes<float>;
// One head's part of a page holds its values [token][feature], and then its keys [feature][token]. So a vector that
// starts in the last value ends inside the page.
constexpr int kPageTokens = 16;
// A tile's scores for one partition take 6 KB, and so stay in L1 beside the keys that stream past.
constexpr int kPartitionKeys = 256;
// The rows of one task. They use each partition while it is in L2.
constexpr int kTaskRows = 8 * kTileRows;

INLINE F32 load_floats(const float* from) { return load(from); }
INLINE F32 load_floats(const Half* from) { return widen(from); }

// Some consecutive tokens of one sequence: a row of the `chunks` operand.
struct Chunk {
  i64 token;  // the first, among those of the step
  i64 count;
  i64 position;  // of the first, in its sequence
  i64 table;     // where its block table starts in `pages`
};

// The keys that a query sees.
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
  const i64* table;
  i64 depth, value_depth;

  INLINE T* values(i64 page) const { return reinterpret_cast<T*>(data + read(table + page) * page_bytes); }
  INLINE T* keys(i64 page) const { return values(page) + kPageTokens * value_depth; }
};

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
  i64 pages_to_prefetch;  // those of the sequence, if the keys come from main memory
  float softcap;
};

// With few rows, more vectors keep the multipliers busy.
template <int Rows>
constexpr int kVectors = Rows <= 3 ? 4 : kPanelVectors;

template <int Rows, class T>
INLINE void compute_scores(const Tile<T>& tile) {
  constexpr int vectors = kVectors<Rows>, keys = vectors * kFloats;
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
    for (i64 feature = 0; feature < depth; ++feature) {
      F32 lanes[vectors];
      UNROLL for (int v = 0; v < vectors; ++v) lanes[v] = load_floats(from[v] + feature * kPageTokens);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const F32 query = splat(tile.queries[r * depth + feature]);
        UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = fma(query, lanes[v], sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* to = tile.scores + r * kPartitionKeys + (key - tile.first_key);
      UNROLL for (int v = 0; v < vectors; ++v) store(to + v * kFloats, sums[r][v]);
    }
  }
}

// Turns one row's scores, which are to base 2, into weights.
void weigh(float* scores, Span span, float softcap, Partial result) {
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
  F32 sums[Rows][Vectors] = {};
  // A key that only some rows see is left out of the others' sums, where even a weight of 0 could make a NaN.
  auto add_keys = [&](i64 key, i64 end, auto seen_by_all) INLINED {
    while (key < end) {
      const T* from = head.values(key / kPageTokens) + key % kPageTokens * depth + feature;
      const float* weights = tile.scores + (key - tile.first_key);
      for (const i64 stop = lesser(end, round_up(key + 1, kPageTokens)); key < stop; ++key, ++weights, from += depth) {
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

template <class T>
class PagedAttention {
 public:
  PagedAttention(const Step& step, Context& context)
      : context_(context),
        out_(step[0]),
        cache_(step[1]),
        shared_(step[2]),
        q_(step[3]),
        k_(step[4]),
        v_(step[5]),
        chunks_(step[6]),
        pages_(step[7]),
        key_heads_(k_.shape[1]),
        group_(q_.shape[1] / key_heads_),
        depth_(q_.shape[2]),
        value_depth_(v_.shape[2]),
        width_(round_up(value_depth_, kFloats)),
        scale_(step.real(1) * kLog2E),
        softcap_(step.real(2) * kLog2E),
        left_(step.integer(3)) {}

  void run() {
    const i64 head_bytes = kPageTokens * (depth_ + value_depth_) * sizeof(T);
    if (cache_.shape[1] != key_heads_ * head_bytes) return context_.malformed();
    if (!check_chunks()) return;
    append();
    attend();
  }

 private:
  INLINE i64 chunk_count() const { return chunks_.shape[0]; }
  INLINE Chunk chunk_at(i64 index) const { return read(chunks_.as<Chunk>() + index); }

  // The chunks must cover the tokens in order, and each of their pages must be in the cache.
  bool check_chunks() const {
    i64 tokens = 0;
    for (i64 index = 0; index < chunk_count(); ++index) {
      const Chunk chunk = chunk_at(index);
      const bool fits = chunk.token == tokens && chunk.count > 0 && chunk.count <= q_.shape[0] - tokens &&
                        chunk.table >= 0 && chunk.table < pages_.shape[0] && chunk.position >= 0 &&
                        chunk.position <= (pages_.shape[0] - chunk.table) * kPageTokens - chunk.count;
      if (!fits) return context_.malformed(), false;
      tokens += chunk.count;
    }
    if (tokens != q_.shape[0]) return context_.malformed(), false;
    for (i64 at = 0; at < pages_.shape[0]; ++at) {
      const i64 page = read(pages_.as<i64>() + at);
      if (page >= 0 && page < cache_.shape[0]) continue;
      return context_.refuse("page %lld is not in a cache of %lld pages", page, cache_.shape[0]), false;
    }
    return true;
  }

  INLINE HeadPages<T> pages_of(const Chunk& chunk, i64 head) const {
    char* data = cache_.data + head * (cache_.shape[1] / key_heads_);
    return {data, cache_.strides[0], pages_.as<i64>() + chunk.table, depth_, value_depth_};
  }

  INLINE static const float* features(const Operand& x, i64 token, i64 head) {
    return x.as<float>() + token * x.strides[0] + head * x.strides[1];
  }

  // The last index below `count` whose start(index) is at most `at`.
  template <class Start>
  INLINE static i64 find(i64 count, i64 at, const Start& start) {
    i64 low = 0;
    for (i64 high = count; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (start(middle) <= at ? low : high) = middle;
    }
    return low;
  }

  static void hold(T* to, i64 stride, const float* from, i64 count) {
    if constexpr (std::is_same_v<T, float>) {
      for (i64 at = 0; at < count; ++at) to[at * stride] = read(from + at);
    } else {
      constexpr int kRun = 64;
      for (i64 done = 0; done < count; done += kRun) {
        const i64 run = lesser<i64>(kRun, count - done);
        float clamped[kRun];  // to float16's range, as one infinity would make every later token NaN
        Half halves[kRun];
        sweep<float>(run, [&](auto at) INLINED {
          at.put(clamped, min(splat(65504.f), max(splat(-65504.f), at.get(from + done))));
        });
        store_row(reinterpret_cast<char*>(halves), DType::f16, 1, clamped, run);
        for (i64 at = 0; at < run; ++at) to[(done + at) * stride] = halves[at];
      }
    }
  }

  void append() const {
    // A key's features go to as many places, so each costs several times what a copied one does.
    context_.parallel_ranges(q_.shape[0], key_heads_ * (4 * depth_ + value_depth_), [&](i64 begin, i64 end) {
      i64 index = find(chunk_count(), begin, [&](i64 at) { return chunk_at(at).token; });
      for (i64 token = begin; token < end; ++token) {
        if (token == chunk_at(index).token + chunk_at(index).count) ++index;
        const Chunk chunk = chunk_at(index);
        const i64 position = chunk.position + token - chunk.token;
        const i64 page = position / kPageTokens, slot = position % kPageTokens;
        for (i64 head = 0; head < key_heads_; ++head) {
          const HeadPages<T> pages = pages_of(chunk, head);
          hold(pages.keys(page) + slot, kPageTokens, features(k_, token, head), depth_);
          hold(pages.values(page) + slot * value_depth_, 1, features(v_, token, head), value_depth_);
        }
      }
    });
  }

  // The heads that share a key head are rows of one tile: a chunk's row r is head r % group of its token r / group.
  INLINE Span keys_of(const Chunk& chunk, i64 row) const {
    const i64 position = chunk.position + row / group_;
    return {left_ < 0 ? 0 : greater<i64>(0, position - left_), position + 1};
  }

  INLINE Span partitions_of(const Chunk& chunk, Span rows) const {
    return {keys_of(chunk, rows.begin).begin / kPartitionKeys,
            ceil_div(keys_of(chunk, rows.end - 1).end, kPartitionKeys)};
  }

  struct Scratch {
    INLINE Scratch(const PagedAttention& attention, BumpAllocator& memory)
        : queries(memory.take<float>(kTaskRows * attention.depth_)),
          scores(memory.take<float>(kTileRows * kPartitionKeys)),
          partition{memory.take<float>(kTileRows * Partial::floats(attention.width_)), attention.width_},
          whole{memory.take<float>(kTaskRows * Partial::floats(attention.width_)), attention.width_} {}

    float *queries, *scores;
    Partial partition, whole;
  };

  void load_queries(float* to, const Chunk& chunk, i64 head, Span rows) const {
    for (i64 row = rows.begin; row < rows.end; ++row, to += depth_) {
      const float* from = features(q_, chunk.token + row / group_, head * group_ + row % group_);
      sweep<float>(depth_, [&](auto at) INLINED { at.put(to, at.get(from) * scale_); });
    }
  }

  void write(const Chunk& chunk, i64 head, i64 row, Partial whole) const {
    float* to =
        out_.as<float>() + (((chunk.token + row / group_) * key_heads_ + head) * group_ + row % group_) * value_depth_;
    const F32 factor = splat(1 / whole.total());
    sweep<float>(value_depth_, [&](auto at) INLINED { at.put(to, at.get(whole.sums) * factor); });
  }

  // Calls take(row - rows.begin, its result) for each row that sees a key of the partition.
  template <class Take>
  INLINE void attend_partition(const Chunk& chunk, const HeadPages<T>& pages, Span rows, i64 partition,
                               const Scratch& scratch, const Take& take) const {
    const Span keys = {partition * kPartitionKeys, (partition + 1) * kPartitionKeys};
    Span seeing = rows;
    while (keys_of(chunk, seeing.begin).within(keys).is_empty()) ++seeing.begin;
    while (keys_of(chunk, seeing.end - 1).within(keys).is_empty()) --seeing.end;
    for (i64 row = seeing.begin; row < seeing.end; row += kTileRows) {
      const int count = lesser<i64>(kTileRows, seeing.end - row);
      const float* queries = scratch.queries + (row - rows.begin) * depth_;
      Tile<T> tile = {pages, queries, keys.begin, {}, scratch.scores, scratch.partition, 0, softcap_};
      for (int r = 0; r < count; ++r) tile.spans[r] = keys_of(chunk, row + r).within(keys);
      attend_tile(tile, count);
      for (int r = 0; r < count; ++r) take(row + r - rows.begin, scratch.partition[r]);
    }
  }

  // How a chunk's work is dealt out, for each key head: by rows, or else by partitions.
  struct Share {
    i64 first_task;
    i64 first_partial;  // in shared memory, or -1 if it is by rows
  };

  void attend() const {
    BumpAllocator memory(shared_.data);
    Share* shares = memory.take<Share>(chunk_count() + 1);
    const Partial partials = {memory.take<float>(0), width_};
    if (memory.bytes > shared_.count()) return context_.malformed();

    // A few long sequences would leave threads idle, unless each is shared out. That takes memory, while there is any.
    i64 room = (shared_.count() - memory.bytes) / (Partial::floats(width_) * sizeof(float));
    if (context_.threads() == 1) room = 0;
    i64 tasks = 0, used = 0;
    for (i64 index = 0; index < chunk_count(); ++index) {
      const Chunk chunk = chunk_at(index);
      const i64 rows = chunk.count * group_;
      const Span partitions = partitions_of(chunk, {0, rows});
      const i64 parts = partitions.end - partitions.begin;
      const bool splits =
          chunk.count == 1 && rows <= kTaskRows && parts > 1 && key_heads_ * parts * rows <= room - used;
      shares[index] = {tasks, splits ? used : -1};
      tasks += key_heads_ * (splits ? parts : ceil_div(rows, kTaskRows));
      if (splits) used += key_heads_ * parts * rows;
    }
    shares[chunk_count()] = {tasks, -1};

    BumpAllocator measured;
    Scratch{*this, measured};
    context_.parallel(tasks, measured.bytes, [&](i64 task, char* bytes) {
      const FlushTinyResults flush;
      BumpAllocator own(bytes);
      const Scratch scratch(*this, own);
      const i64 index = find(chunk_count(), task, [&](i64 at) { return shares[at].first_task; });
      const Share share = shares[index];
      const Chunk chunk = chunk_at(index);
      const i64 each = (shares[index + 1].first_task - share.first_task) / key_heads_;
      const i64 head = (task - share.first_task) / each, piece = (task - share.first_task) % each;
      if (share.first_partial < 0) return attend_rows(chunk, head, piece * kTaskRows, scratch);
      const Span rows = {0, group_};
      const Partial to = partials[share.first_partial + (task - share.first_task) * group_];
      load_queries(scratch.queries, chunk, head, rows);
      attend_partition(chunk, pages_of(chunk, head), rows, partitions_of(chunk, rows).begin + piece, scratch,
                       [&](i64 row, Partial result) INLINED {
                         __builtin_memcpy(to[row].sums, result.sums, Partial::floats(width_) * sizeof(float));
                       });
    });
    if (!used) return;

    const i64 worth_threads = used * width_ > 4 * kCheckpointElements ? chunk_count() : 1;
    context_.parallel(worth_threads, measured.bytes, [&](i64 task, char* bytes) {
      const FlushTinyResults flush;
      BumpAllocator own(bytes);
      const Partial whole = Scratch(*this, own).whole;
      for (i64 index = task; index < chunk_count(); index += worth_threads) {
        if (shares[index].first_partial < 0) continue;
        const i64 parts = (shares[index + 1].first_task - shares[index].first_task) / key_heads_;
        for (i64 head = 0; head < key_heads_; ++head) {
          const Partial first = partials[shares[index].first_partial + head * parts * group_];
          for (i64 row = 0; row < group_; ++row) {
            whole.clear();
            for (i64 part = 0; part < parts; ++part) whole.add(first[part * group_ + row]);
            write(chunk_at(index), head, row, whole);
          }
        }
      }
    });
  }

  void attend_rows(const Chunk& chunk, i64 head, i64 first, const Scratch& scratch) const {
    const Span rows = {first, lesser(first + kTaskRows, chunk.count * group_)};
    const Span partitions = partitions_of(chunk, rows);
    const HeadPages<T> pages = pages_of(chunk, head);
    load_queries(scratch.queries, chunk, head, rows);
    for (i64 row = rows.begin; row < rows.end; ++row) scratch.whole[row - first].clear();
    for (i64 partition = partitions.begin; partition < partitions.end; ++partition) {
      if (partition > partitions.begin && context_.stopped()) return;
      attend_partition(chunk, pages, rows, partition, scratch,
                       [&](i64 row, Partial result) INLINED { scratch.whole[row].add(result); });
    }
    for (i64 row = rows.begin; row < rows.end; ++row) write(chunk, head, row, scratch.whole[row - first]);
  }

  Context& context_;
  const Operand &out_, &cache_, &shared_, &q_, &k_, &v_, &chunks_, &pages_;
  const i64 key_heads_, group_, depth_, value_depth_, width_;
  const float scale_, softcap_;
  const i64 left_;
};

bool operands_fit(const Step& step) {
  const Operand &out = step[0], &cache = step[1], &shared = step[2], &q = step[3], &k = step[4], &v = step[5];
  const Operand &chunks = step[6], &pages = step[7];
  for (const Operand* x : {&q, &k, &v}) {
    if (x->rank != 3 || x->dtype != DType::f32 || x->count() == 0 || (x->strides[2] != 1 && x->shape[2] > 1))
      return false;
  }
  const i64 tokens = q.shape[0], heads = q.shape[1], key_heads = k.shape[1];
  return out && out.fits_densely(DType::f32, tokens, heads, v.shape[2]) && heads % key_heads == 0 &&
         k.fits(DType::f32, tokens, key_heads, q.shape[2]) && v.fits(DType::f32, tokens, key_heads, v.shape[2]) &&
         cache.rank == 2 && cache.dtype == DType::u8 && cache.strides[1] == 1 && shared.rank == 1 &&
         shared.fits_densely(DType::u8, shared.shape[0]) && chunks.rank == 2 &&
         chunks.fits_densely(DType::i64, chunks.shape[0], 4) && pages.rank == 1 &&
         pages.fits_densely(DType::i64, pages.shape[0]);
}

}  // namespace

// out [T, H, Dv], cache [pages, this layer's bytes], shared [bytes] <- q [T, H, D], k [T, Hk, D], v [T, Hk, Dv],
// chunks [C, 4], pages [P]; whether the cache holds float16, scale, softcap, left
// `shared` is scratch memory for all threads: 16 bytes for each chunk and 128 more, and the rest as it is of use.
void paged_attention(const Step& step, Context& context) {
  if (!operands_fit(step)) return context.malformed();
  step.integer(0) ? PagedAttention<Half>(step, context).run() : PagedAttention<float>(step, context).run();
}

}  // namespace opserve::ISA
