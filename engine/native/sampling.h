// Chooses a token from one row of logits. Time is linear in the vocabulary, which is never sorted.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "step.h"

namespace opserve {

// These apply in this order, as in transformers.
struct Sampling {
  double temperature;  // 0 takes the first of the likeliest tokens
  i64 top_k;           // 0 for no limit
  double top_p, min_p;
};

// All that a sample's randomness depends on.
struct Draw {
  std::uint64_t seed, position;
};

// Both functions throw std::domain_error if a logit is NaN or +Inf, or if none is above -Inf.

// `allowed` has a bit for each token; those past its end are not.
i64 sample(std::span<const float> logits, std::optional<std::span<const std::int32_t>> allowed,
           const Sampling& sampling, Draw draw);

// The logarithm of the softmax's denominator, and the `count` likeliest tokens in order.
std::pair<double, std::vector<i64>> log_sum_and_likeliest(std::span<const float> logits, i64 count);

}  // namespace opserve
