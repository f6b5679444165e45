// The operands of attention's integer products, and the products themselves.
//
// Each query, key and value has a scale of its own, so no token's rounding depends on another, hidden or not. Integer
// sums are exact, so neither does it matter which keys share a word.
#pragma once

#include "attention_products.h"
#include "quantized.h"

namespace opserve::ISA {

// Queries and keys are rounded from whole pairs of vectors, and a word holds the same lane of the two.
constexpr int kPairDepth = 2 * kLanes<float>;

// Gives each row of x a row of `words`, and a scale. A row that is not finite has NaN for its scale. `depth` is a
// multiple of kPairDepth, and `scales` has room for whole vectors.
void round_keys(const Matrix<Word>& words, float* scales, const Matrix<float>& x, i64 rows, i64 depth);

// The same for up to a panel of queries, which then lie on the lanes. `room` holds them meanwhile.
void round_queries(Word* words, float* scales, Word* room, const Matrix<float>& x, i64 rows, i64 depth);

// How the weights and the values are held. A word has the same column of kKeys neighbouring keys.
template <int Keys>
struct ValueWords {
  static constexpr int kKeys = Keys, kBits = 32 / Keys;
  // A query's weights in one block add up to at most kMostTotal, so that no 32-bit sum can overflow.
  static constexpr float kMostValue = Keys == 2 ? 8191 : 127, kMostWeight = Keys == 2 ? 32760 : 254;
  static constexpr float kMostTotal = 262000;
};

// Gives each row of x a scale, and each `Keys` rows a row of `words`. `depth` is a multiple of the lanes.
//
// A hidden value's weight of 0 would still make a NaN. So a row that is not finite has a scale of 0, and its key's
// scale becomes NaN in its stead: hiding a key replaces its scores.
template <int Keys>
void round_values(const Matrix<Word>& words, float* scales, float* key_scales, const Matrix<float>& x, i64 rows,
                  i64 depth);

// scores [keys, width] = keys [keys, words] * queries [words, width], times their scales.
struct ScoreProduct {
  i64 keys, width, words;
  const Word *key_words, *query_words;
  const float *key_scales, *query_scales;
  float* scores;
  float* maxima;  // if given, each is raised to the largest score in its column
};

// sums [queries, columns] = weights [words, width], transposed, * values [words, columns], times the weights' scales.
struct ValueProduct {
  i64 queries, width, columns, words;  // `columns` fills whole vectors
  const Word *weights, *values;
  const float* scales;
  float* sums;
  const float* keep;     // if given, each row of `sums` is multiplied by its number here, and added
  const float* factors;  // if given, each row is multiplied by its number here, and goes to `out` in place of `sums`
  Matrix<float> out;
};

template <bool Vnni>
void multiply_scores(const ScoreProduct& product, PrefetchQueue& prefetches);
template <bool Vnni, int Keys>
void multiply_values(const ValueProduct& product, PrefetchQueue& prefetches);

}  // namespace opserve::ISA
