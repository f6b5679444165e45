#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

// The vectors that every processor has are fast enough here.
#define ISA baseline
#include "kernels/functions.h"

namespace opserve {
namespace {

using namespace ISA;
using Row = std::span<const float>;

constexpr float kHidden = -kInfinity<float>;
// Rows are scanned in blocks, most of which one look rules out.
constexpr i64 kBlock = 64;

struct Candidate {
  float logit, weight;
  i64 token;
};

bool likelier(const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
}

// Calls body(logits) for each vector of a block. Lanes past the row's end are -Inf.
template <class Body>
INLINE void each_vector(Row logits, i64 block, const Body& body) {
  const float* first = logits.data() + block * kBlock;
  const i64 count = logits.size() - block * kBlock;
  if (count < kBlock) return sweep<float>(count, [&](auto at) INLINED { body(at.trim(at.get(first), kHidden)); });
  UNROLL for (i64 at = 0; at < kBlock; at += kLanes<float>) body(load(first + at));
}

class Distribution {
 public:
  Distribution(Row logits, double temperature)
      : logits_(logits), maxima_(ceil_div(logits.size(), kBlock)), factor_(std::min(kLog2E / temperature, 1e30)) {
    I32 is_unordered = {};
    for (i64 block = 0; block < blocks(); ++block) {
      F32 top = splat(kHidden);
      each_vector(logits, block, [&](F32 x) INLINED { top = max(top, x), is_unordered |= x != x; });
      top_ = std::max(top_, maxima_[block] = max_across(top)[0]);
    }
    if (sum_across(is_unordered)[0] || top_ == -kHidden)
      throw std::domain_error("the logits hold a NaN or an infinity");
    if (top_ == kHidden) throw std::domain_error("no token is allowed");
  }

  i64 first_likeliest() const {
    const i64 block = std::ranges::find(maxima_, top_) - maxima_.begin();
    return std::find(logits_.begin() + block * kBlock, logits_.end(), top_) - logits_.begin();
  }

  // A weight is a probability over the largest.
  float weight_of(float logit) const { return weights_of(splat(logit))[0]; }
  float logit_of(double weight) const { return top_ + std::log2(weight) / factor_; }

  // Each block's weight.
  std::vector<float> totals() const {
    std::vector<float> totals(blocks());
    for (i64 block = 0; block < blocks(); ++block) {
      F32 sum = {};
      if (maxima_[block] > kHidden) each_vector(logits_, block, [&](F32 x) INLINED { sum += weights_of(x); });
      totals[block] = sum_across(sum)[0];
    }
    return totals;
  }

  double total() const {
    const std::vector<float> parts = totals();
    return std::accumulate(parts.begin(), parts.end(), 0.0);
  }
  double log_sum() const { return top_ + std::log(total()); }

  // The possible tokens of some blocks whose logits are at least `least`.
  std::vector<Candidate> candidates(float least, i64 first_block, i64 end_block) const {
    least = std::max(least, std::numeric_limits<float>::lowest());
    std::vector<Candidate> found;
    for (i64 block = first_block; block < end_block; ++block) {
      if (maxima_[block] < least) continue;
      for (i64 token = block * kBlock; token < std::min<i64>(logits_.size(), (block + 1) * kBlock); ++token) {
        if (logits_[token] >= least) found.push_back({logits_[token], weight_of(logits_[token]), token});
      }
    }
    return found;
  }
  std::vector<Candidate> candidates(float least) const { return candidates(least, 0, blocks()); }

  // In no order.
  std::vector<Candidate> likeliest(i64 count) const {
    float least = kHidden;
    if (count <= blocks()) {  // that many blocks each have a logit as large as this
      std::vector<float> maxima = maxima_;
      std::ranges::nth_element(maxima, maxima.begin() + count - 1, std::greater());
      least = maxima[count - 1];
    }
    std::vector<Candidate> found = candidates(least);
    if (count >= i64(found.size())) return found;
    std::ranges::nth_element(found, found.begin() + count, likelier);
    found.resize(count);
    return found;
  }

 private:
  i64 blocks() const { return maxima_.size(); }
  INLINE F32 weights_of(F32 logits) const { return exp2((logits - top_) * factor_); }

  Row logits_;
  std::vector<float> maxima_;
  float top_ = kHidden, factor_;
};

double total_weight(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Keeps the fewest of the likeliest that together weigh `mass`, by halving.
void keep_nucleus(std::vector<Candidate>& candidates, double mass) {
  auto begin = candidates.begin(), end = candidates.end();  // the last one to keep is among these
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, likelier);
    const double weight = total_weight({begin, middle});
    weight >= mass ? end = middle : (mass -= weight, begin = middle);
  }
  candidates.erase(end, candidates.end());
}

// SplitMix64's finalizer.
std::uint64_t mixed(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Each runner takes an exponentially distributed time at the rate of its weight, so its chance of being first is its
// share of the weights. This is the Gumbel-max trick: a runner's luck depends only on the noise and its number, so two
// models with the same noise usually have the same winner.
class Race {
 public:
  explicit Race(std::uint64_t noise) : noise_(noise) {}

  void enter(i64 runner, double weight) {
    const double uniform = ((mixed(noise_ + runner * 0x9e3779b97f4a7c15) >> 12) + 0.5) * 0x1p-52;
    if (!(uniform < weight * best_time_)) return;  // which is less than the logarithm below
    const double time = -std::log1p(-uniform) / weight;
    if (time < best_time_) best_time_ = time, winner = runner;
  }

  i64 winner = 0;

 private:
  std::uint64_t noise_;
  double best_time_ = std::numeric_limits<double>::max();
};

i64 winner_of(std::span<const Candidate> candidates, std::uint64_t noise) {
  Race race(noise);
  for (const Candidate& candidate : candidates) race.enter(candidate.token, candidate.weight);
  return race.winner;
}

std::vector<float> masked(Row logits, std::span<const std::int32_t> allowed) {
  std::vector<float> kept(logits.size(), kHidden);
  for (std::size_t token = 0; token < std::min(logits.size(), 32 * allowed.size()); ++token) {
    if (allowed[token / 32] >> token % 32 & 1) kept[token] = logits[token];
  }
  return kept;
}

}  // namespace

i64 sample(Row logits, std::optional<std::span<const std::int32_t>> allowed, const Sampling& sampling, Draw draw) {
  if (allowed) return sample(masked(logits, *allowed), std::nullopt, sampling, draw);
  const FlushTinyResults flush;
  const Distribution distribution(logits, sampling.temperature);
  if (!(sampling.temperature > 0)) return distribution.first_likeliest();

  const std::uint64_t noise = mixed(mixed(draw.seed) + draw.position);
  const double min_p = std::min(sampling.min_p, 1.0), top_p = std::clamp(sampling.top_p, 0.0, 1.0);
  std::vector<Candidate> candidates;
  double total = 0;
  if (sampling.top_k > 0 && sampling.top_k < i64(logits.size())) {
    total = total_weight(candidates = distribution.likeliest(sampling.top_k));
  } else if (top_p < 1) {
    // Tokens that each weigh less than this cannot together make up what the nucleus leaves out.
    total = distribution.total();
    const double negligible = (1 - top_p) * total / logits.size();
    candidates = distribution.candidates(distribution.logit_of(std::max(negligible, min_p) / 2));
  } else if (min_p > 0) {
    candidates = distribution.candidates(distribution.logit_of(min_p / 2));
  } else {
    // The blocks race first, and then the winner's tokens.
    const std::vector<float> totals = distribution.totals();
    Race blocks(mixed(noise));
    for (std::size_t block = 0; block < totals.size(); ++block) blocks.enter(block, totals[block]);
    candidates = distribution.candidates(kHidden, blocks.winner, blocks.winner + 1);
  }
  if (top_p < 1) keep_nucleus(candidates, top_p * total);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < min_p; });
  return winner_of(candidates, noise);
}

std::pair<double, std::vector<i64>> log_sum_and_likeliest(Row logits, i64 count) {
  const FlushTinyResults flush;
  const Distribution distribution(logits, 1);
  std::vector<Candidate> likeliest = count > 0 ? distribution.likeliest(count) : std::vector<Candidate>();
  std::ranges::sort(likeliest, likelier);
  std::vector<i64> tokens;
  for (const Candidate& candidate : likeliest) tokens.push_back(candidate.token);
  return {distribution.log_sum(), tokens};
}

}  // namespace opserve
