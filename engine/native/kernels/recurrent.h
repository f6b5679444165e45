// What the recurrent kernels share: the sequences of a call, and where those of a generation keep what they carry.
//
// A state is kept only where a page of 16 tokens ends. For the tokens since then a layer keeps notes, which are small.
// So a step writes over nothing that it started from, and may go on from any token whose page has both.
#pragma once

#include "../checkpoint.h"
#include "simd.h"

namespace opserve::ISA {

// Some consecutive tokens of one sequence.
struct Stretch {
  i64 token;  // the first, among those of the call
  i64 count;
  i64 position;  // of the first, in its sequence
  i64 table;     // where its block tables start
};

class Stretches {
 public:
  static constexpr int kPage = 16;

  // Whole sequences of equal length, or else the five operands that end a generation's step: the states and the notes
  // [pages, this layer's bytes] among the outputs, and chunks [C, 4] and the two block tables [P] among the inputs.
  INLINE Stretches(i64 batch, i64 length, const Operand* caches, const Operand* tables)
      : batch_(batch), length_(length), caches_(caches), tables_(tables) {}

  INLINE bool is_paged() const { return bool(tables_[0]); }
  INLINE i64 count() const { return is_paged() ? tables_[0].shape[0] : batch_; }
  INLINE Stretch operator[](i64 index) const {
    return is_paged() ? read(tables_[0].as<Stretch>() + index) : Stretch{index * length_, length_, 0, 0};
  }

  // The state after a page, and the notes on its tokens. Null if they are not kept.
  INLINE char* state(const Stretch& stretch, i64 page) const { return kept(0, stretch, page); }
  INLINE char* notes(const Stretch& stretch, i64 page) const { return kept(1, stretch, page); }

  // The chunks must cover the tokens in order, and each must have what it goes on from.
  bool check(Context& context, i64 state_bytes, i64 notes_bytes) const {
    if (!is_paged()) return true;
    if (!operands_fit(state_bytes, notes_bytes)) return context.malformed(), false;
    const i64 entries = tables_[1].shape[0];
    for (int kind = 0; kind < 2; ++kind) {
      for (i64 at = 0; at < entries; ++at) {
        const i64 page = read(tables_[1 + kind].as<i64>() + at), pages = caches_[kind].shape[0];
        if (page >= pages) return context.refuse("page %lld is not in a cache of %lld pages", page, pages), false;
      }
    }
    i64 tokens = 0;
    for (i64 index = 0; index < count(); ++index) {
      const Stretch each = (*this)[index];
      const bool fits = each.token == tokens && each.count > 0 && each.count <= batch_ * length_ - tokens &&
                        each.table >= 0 && each.table < entries && each.position >= 0 &&
                        each.position <= (entries - each.table) * kPage - each.count &&
                        (each.position < kPage || state(each, each.position / kPage - 1)) &&
                        (each.position % kPage == 0 || notes(each, each.position / kPage));
      if (!fits) return context.malformed(), false;
      tokens += each.count;
    }
    return tokens == batch_ * length_ || (context.malformed(), false);
  }

 private:
  INLINE char* kept(int kind, const Stretch& stretch, i64 page) const {
    const i64 number = is_paged() && page >= 0 ? read(tables_[1 + kind].as<i64>() + stretch.table + page) : -1;
    return number < 0 ? nullptr : caches_[kind].data + number * caches_[kind].strides[0];
  }

  bool operands_fit(i64 state_bytes, i64 notes_bytes) const {
    auto holds = [](const Operand& cache, i64 bytes) {
      return cache.rank == 2 && cache.dtype == DType::u8 && cache.shape[1] >= bytes && cache.strides[1] == 1;
    };
    const Operand &chunks = tables_[0], &first = tables_[1], &second = tables_[2];
    return holds(caches_[0], state_bytes) && holds(caches_[1], notes_bytes) && chunks.rank == 2 &&
           chunks.fits_densely(DType::i64, chunks.shape[0], 4) && first.rank == 1 && second &&
           first.fits_densely(DType::i64, first.shape[0]) && second.fits_densely(DType::i64, first.shape[0]);
  }

  const i64 batch_, length_;
  const Operand *caches_, *tables_;
};

INLINE bool has_adjacent_features(const Operand& x) { return x.shape[x.rank - 1] < 2 || x.strides[x.rank - 1] == 1; }

}  // namespace opserve::ISA
