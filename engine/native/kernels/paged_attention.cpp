// Attention for generation: appends each token's key and value to a paged cache, and attends over the cache. It is
// causal, or else over a source, whose keys and values were all written by one earlier step.
//
// A query's result has the same bits whatever shares its step. The softmax is taken over partitions at fixed positions,
// which are then combined in order: by the task that computes them all, or afterwards where threads shared them out.
#include <initializer_list>

#include "../checkpoint.h"
#include "paged_tile.h"
#include "rows.h"

namespace opserve::ISA {
namespace {

// The rows of one task. They use each partition while it is in L2.
constexpr int kTaskRows = 8 * kTileRows;

// Some consecutive tokens of one sequence: a row of the `chunks` operand.
struct Chunk {
  i64 token;  // the first, among those of the step
  i64 count;
  i64 position;  // of the first, in its sequence
  i64 table;     // where its block table starts in `pages`
};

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
        tokens_((q_ ? q_ : k_).shape[0]),
        key_heads_(step.integer(5)),
        group_(q_ ? q_.shape[1] / key_heads_ : 0),
        depth_((q_ ? q_ : k_).shape[2]),
        value_depth_((v_ ? v_ : out_).shape[2]),
        width_(round_up(value_depth_, kFloats)),
        scale_(step.real(1) * kLog2E),
        softcap_(step.real(2) * kLog2E),
        left_(step.integer(3)),
        source_(step.integer(4)) {}

  void run() {
    const i64 pages = source_ ? ceil_div(source_, kPageTokens) : 1;
    if (cache_.shape[1] != key_heads_ * pages * head_bytes()) return context_.malformed();
    if (!check_chunks()) return;
    if (k_) append();
    if (q_) attend();
  }

 private:
  INLINE i64 head_bytes() const { return kPageTokens * (depth_ + value_depth_) * sizeof(T); }
  INLINE i64 chunk_count() const { return chunks_.shape[0]; }
  INLINE Chunk chunk_at(i64 index) const { return read(chunks_.as<Chunk>() + index); }

  // The chunks must cover the tokens in order, and each of their pages must be in the cache.
  bool check_chunks() const {
    i64 tokens = 0;
    for (i64 index = 0; index < chunk_count(); ++index) {
      const Chunk chunk = chunk_at(index);
      if (chunk.table < 0 || chunk.table >= pages_.shape[0]) return context_.malformed(), false;
      const i64 room = source_ && k_ ? source_ : (pages_.shape[0] - chunk.table) * kPageTokens;
      const bool fits = chunk.token == tokens && chunk.count > 0 && chunk.count <= tokens_ - tokens &&
                        chunk.position >= 0 && chunk.position <= room - chunk.count;
      if (!fits) return context_.malformed(), false;
      if (source_ && !check_page(chunk.table)) return false;
      tokens += chunk.count;
    }
    if (tokens != tokens_) return context_.malformed(), false;
    for (i64 at = 0; !source_ && at < pages_.shape[0]; ++at) {
      if (!check_page(at)) return false;
    }
    return true;
  }

  INLINE bool check_page(i64 at) const {
    const i64 page = read(pages_.as<i64>() + at);
    if (page >= 0 && page < cache_.shape[0]) return true;
    return context_.refuse("page %lld is not in a cache of %lld pages", page, cache_.shape[0]), false;
  }

  // A source takes one page of the cache, in which each head has as many parts as it would otherwise have pages.
  INLINE HeadPages<T> pages_of(const Chunk& chunk, i64 head) const {
    char* data = cache_.data + head * (cache_.shape[1] / key_heads_);
    const i64* table = pages_.as<i64>() + chunk.table;
    if (source_) return {data + read(table) * cache_.strides[0], head_bytes(), nullptr, depth_, value_depth_};
    return {data, cache_.strides[0], table, depth_, value_depth_};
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
        store_row(reinterpret_cast<char*>(stride == 1 ? to + done : halves), DType::f16, 1, clamped, run);
        for (i64 at = 0; stride > 1 && at < run; ++at) to[(done + at) * stride] = halves[at];
      }
    }
  }

  void append() const {
    const i64 tokens = tokens_, tasks = lesser<i64>(tokens, greater<i64>(context_.threads(), tokens / kPageTokens));
    context_.parallel(tasks, 0, [&](i64 task, char*) {
      const i64 begin = task * tokens / tasks, end = (task + 1) * tokens / tasks;
      auto each_head = [&](const auto& body) INLINED {
        i64 index = find(chunk_count(), begin, [&](i64 at) { return chunk_at(at).token; });
        for (i64 token = begin; token < end; ++token) {
          if (token == chunk_at(index).token + chunk_at(index).count) ++index;
          const Chunk chunk = chunk_at(index);
          const i64 position = chunk.position + token - chunk.token;
          const bool starts_page = token == begin || token == chunk.token || position % kPageTokens == 0;
          for (i64 head = 0; head < key_heads_; ++head) body(pages_of(chunk, head), head, token, position, starts_page);
        }
      };
      // A key is written across its page, which is in main memory. Stores would wait for those lines a few at a time.
      each_head([&](const HeadPages<T>& pages, i64, i64, i64 position, bool starts_page) INLINED {
        if (starts_page) Lookahead<T>(pages, {position, position + 1}).fetch_all();
      });
      each_head([&](const HeadPages<T>& pages, i64 head, i64 token, i64 position, bool) INLINED {
        const i64 page = position / kPageTokens, slot = position % kPageTokens;
        hold(pages.keys(page) + slot, kPageTokens, features(k_, token, head), depth_);
        hold(pages.values(page) + slot * value_depth_, 1, features(v_, token, head), value_depth_);
      });
    });
  }

  // The heads that share a key head are rows of one tile: a chunk's row r is head r % group of its token r / group.
  // These are the keys that any of some rows sees.
  INLINE Span keys_of(const Chunk& chunk, Span rows) const {
    if (source_) return {0, source_};
    const i64 begin = left_ < 0 ? 0 : greater<i64>(0, chunk.position + rows.begin / group_ - left_);
    return {begin, chunk.position + (rows.end - 1) / group_ + 1};
  }

  INLINE static Span keys_in(i64 partition) { return {partition * kPartitionKeys, (partition + 1) * kPartitionKeys}; }

  INLINE Span partitions_of(const Chunk& chunk, Span rows) const {
    const Span keys = keys_of(chunk, rows);
    return {keys.begin / kPartitionKeys, ceil_div(keys.end, kPartitionKeys)};
  }

  struct Scratch {
    INLINE Scratch(const PagedAttention& attention, BumpAllocator& memory, float* partials)
        : queries(memory.take<float>(kTaskRows * attention.depth_)),
          scores(memory.take<float>(kTileRows * kPartitionKeys)),
          partition{memory.take<float>(kTileRows * Partial::floats(attention.width_)), attention.width_},
          whole{memory.take<float>(kTaskRows * Partial::floats(attention.width_)), attention.width_},
          shared{partials, attention.width_} {}

    float *queries, *scores;
    Partial partition, whole;
    Partial shared;  // by all threads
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

  // How a chunk's work is dealt out, for each key head: by rows, or else by partitions.
  struct Share {
    i64 first_task;
    i64 first_partial;  // in shared memory, or -1 if it is by rows
  };

  // Some rows of one key head, against some partitions.
  struct Task {
    Chunk chunk;
    i64 head;
    Span rows, partitions;
    i64 first_partial;  // where its results go, or -1 if they are whole
  };

  Task task_at(const Share* shares, i64 number) const {
    const i64 index = find(chunk_count(), number, [&](i64 at) { return shares[at].first_task; });
    const Share share = shares[index];
    const Chunk chunk = chunk_at(index);
    const i64 each = (shares[index + 1].first_task - share.first_task) / key_heads_, own = number - share.first_task;
    const i64 head = own / each, piece = own % each;
    if (share.first_partial < 0) {
      const Span rows = {piece * kTaskRows, lesser((piece + 1) * kTaskRows, chunk.count * group_)};
      return {chunk, head, rows, partitions_of(chunk, rows), -1};
    }
    const i64 partition = partitions_of(chunk, {0, group_}).begin + piece;
    return {chunk, head, {0, group_}, {partition, partition + 1}, share.first_partial + own * group_};
  }

  INLINE Lookahead<T> lookahead_to(const Task& task, i64 partition) const {
    return {pages_of(task.chunk, task.head), keys_of(task.chunk, task.rows).within(keys_in(partition))};
  }

  // Adds a partition to the result of each row that sees a key of it.
  void attend_partition(const Task& task, i64 partition, Lookahead<T> lookahead, const Scratch& scratch) const {
    const HeadPages<T> pages = pages_of(task.chunk, task.head);
    const Span keys = keys_in(partition);
    auto seen_by = [&](i64 row) INLINED { return keys_of(task.chunk, {row, row + 1}).within(keys); };
    Span rows = task.rows;
    while (seen_by(rows.begin).is_empty()) ++rows.begin;
    while (seen_by(rows.end - 1).is_empty()) --rows.end;
    for (i64 row = rows.begin, tiles = ceil_div(rows.end - row, kTileRows); tiles > 0; --tiles) {
      const i64 count = ceil_div(rows.end - row, tiles), own = row - task.rows.begin;
      const Partial result = task.first_partial < 0 ? scratch.partition : scratch.shared[task.first_partial + own];
      Tile<T> tile = {pages,   scratch.queries + own * depth_, keys.begin, {}, scratch.scores, result, lookahead,
                      softcap_};
      for (int r = 0; r < count; ++r) tile.spans[r] = seen_by(row + r);
      attend_tile(tile, count);
      for (int r = 0; task.first_partial < 0 && r < count; ++r) scratch.whole[own + r].add(result[r]);
      row += count;
    }
    lookahead.fetch_all();
  }

  void run_task(const Task& task, Lookahead<T> after_task, const Scratch& scratch) const {
    const Span rows = task.rows, partitions = task.partitions;
    const i64 whole_rows = task.first_partial < 0 ? rows.end - rows.begin : 0;
    load_queries(scratch.queries, task.chunk, task.head, rows);
    for (i64 row = 0; row < whole_rows; ++row) scratch.whole[row].clear();
    for (i64 partition = partitions.begin; partition < partitions.end; ++partition) {
      if (partition > partitions.begin && context_.stopped()) return;
      const bool is_last = partition + 1 == partitions.end;
      attend_partition(task, partition, is_last ? after_task : lookahead_to(task, partition + 1), scratch);
    }
    for (i64 row = 0; row < whole_rows; ++row) write(task.chunk, task.head, rows.begin + row, scratch.whole[row]);
  }

  // A few long sequences would leave threads idle, unless each is shared out. That takes memory, while there is `room`
  // for more partial results. Gives how many it takes.
  i64 deal(Share* shares, i64 room) const {
    i64 tasks = 0, used = 0;
    for (i64 index = 0; index < chunk_count(); ++index) {
      const Chunk chunk = chunk_at(index);
      const i64 rows = chunk.count * group_;
      const Span partitions = partitions_of(chunk, {0, rows});
      const i64 parts = partitions.end - partitions.begin, partials = key_heads_ * parts * rows;
      const bool splits = chunk.count == 1 && rows <= kTaskRows && parts > 1 && partials <= room - used;
      shares[index] = {tasks, splits ? used : -1};
      tasks += key_heads_ * (splits ? parts : ceil_div(rows, kTaskRows));
      if (splits) used += partials;
    }
    shares[chunk_count()] = {tasks, -1};
    return used;
  }

  // Adds up the partitions of a chunk that was shared out.
  void combine(const Share* shares, i64 index, const Scratch& scratch) const {
    const i64 parts = (shares[index + 1].first_task - shares[index].first_task) / key_heads_;
    for (i64 head = 0; head < key_heads_; ++head) {
      const Partial first = scratch.shared[shares[index].first_partial + head * parts * group_];
      for (i64 row = 0; row < group_; ++row) scratch.whole[row].clear();
      for (i64 part = 0; part < parts; ++part) {
        for (i64 row = 0; row < group_; ++row) scratch.whole[row].add(first[part * group_ + row]);
      }
      for (i64 row = 0; row < group_; ++row) write(chunk_at(index), head, row, scratch.whole[row]);
    }
  }

  void attend() const {
    BumpAllocator memory(shared_.data);
    Share* shares = memory.take<Share>(chunk_count() + 1);
    float* partials = memory.take<float>(0);
    if (memory.bytes > shared_.count()) return context_.malformed();
    const i64 room = (shared_.count() - memory.bytes) / (Partial::floats(width_) * sizeof(float));
    const bool is_split = deal(shares, context_.threads() > 1 ? room : 0) > 0;

    auto parallel = [&](i64 count, const auto& body) INLINED {
      BumpAllocator measured;
      Scratch{*this, measured, partials};
      context_.parallel(count, measured.bytes, [&](i64 index, char* bytes) {
        const FlushTinyResults flush;
        BumpAllocator own(bytes);
        body(index, Scratch(*this, own, partials));
      });
    };
    const i64 tasks = shares[chunk_count()].first_task;
    parallel(tasks, [&](i64 number, const Scratch& scratch) {
      auto is_ours = [&](i64 other) {
        return context_.first_taker(other, tasks) == context_.first_taker(number, tasks);
      };
      auto start_of = [&](const Task& task) { return lookahead_to(task, task.partitions.begin); };
      const Task task = task_at(shares, number);
      if (number == 0 || !is_ours(number - 1)) start_of(task).fetch_all();
      run_task(task, is_ours(number + 1) ? start_of(task_at(shares, number + 1)) : Lookahead<T>(), scratch);
    });
    parallel(is_split ? chunk_count() : 0, [&](i64 index, const Scratch& scratch) {
      if (shares[index].first_partial >= 0) combine(shares, index, scratch);
    });
  }

  Context& context_;
  const Operand &out_, &cache_, &shared_, &q_, &k_, &v_, &chunks_, &pages_;
  const i64 tokens_, key_heads_, group_, depth_, value_depth_, width_;
  const float scale_, softcap_;
  const i64 left_, source_;
};

bool operands_fit(const Step& step) {
  const Operand &out = step[0], &cache = step[1], &shared = step[2], &q = step[3], &k = step[4], &v = step[5];
  const Operand &chunks = step[6], &pages = step[7];
  const i64 source = step.integer(4), key_heads = step.integer(5);
  if (source < 0 || key_heads < 1 || !k != !v || (source ? !q == !k : !q || !k)) return false;
  for (const Operand* x : {&q, &k, &v, q ? &out : &v}) {
    if (*x && (x->rank != 3 || x->dtype != DType::f32 || x->count() == 0 || (x->strides[2] != 1 && x->shape[2] > 1)))
      return false;
  }
  const i64 tokens = (q ? q : k).shape[0], depth = (q ? q : k).shape[2], value_depth = (v ? v : out).shape[2];
  if (q && !(out && out.fits_densely(DType::f32, tokens, q.shape[1], value_depth) && q.shape[1] % key_heads == 0))
    return false;
  if (k && !(k.fits(DType::f32, tokens, key_heads, depth) && v.fits(DType::f32, tokens, key_heads, value_depth)))
    return false;
  return cache.rank == 2 && cache.dtype == DType::u8 && cache.strides[1] == 1 && shared.rank == 1 &&
         shared.fits_densely(DType::u8, shared.shape[0]) && chunks.rank == 2 &&
         chunks.fits_densely(DType::i64, chunks.shape[0], 4) && pages.rank == 1 &&
         pages.fits_densely(DType::i64, pages.shape[0]);
}

}  // namespace

// out [T, H, Dv], cache [pages, this layer's bytes], shared [bytes] <- q [T, H, D], k [T, Hk, D], v [T, Hk, Dv],
// chunks [C, 4], pages [P]; whether the cache holds float16, scale, softcap, left, the source's keys or 0, Hk
// A step over a source is given either k and v, which it writes, or q.
// `shared` is scratch memory for all threads: 16 bytes for each chunk and 128 more, and the rest as it is of use.
void paged_attention(const Step& step, Context& context) {
  if (step[0].rank == 3 && step[0].shape[0] == 0) return;  // no token of the step wants this layer's result
  if (!operands_fit(step)) return context.malformed();
  step.integer(0) ? PagedAttention<Half>(step, context).run() : PagedAttention<float>(step, context).run();
}

}  // namespace opserve::ISA
