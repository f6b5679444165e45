#include "plan.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdio>
#include <stdexcept>

namespace opserve {

namespace baseline {
extern const KernelSet kernels;
}
namespace avx2 {
extern const KernelSet kernels;
}
namespace avx512 {
extern const KernelSet kernels;
}
namespace dotprod {
extern const KernelSet kernels;
}

namespace {

using Clock = std::chrono::steady_clock;

std::vector<std::pair<std::string, const KernelSet*>> available_sets() {
  std::vector<std::pair<std::string, const KernelSet*>> sets = {{"baseline", &baseline::kernels}};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (HAS("avx2") && HAS("fma")) sets.emplace_back("avx2", &avx2::kernels);
  if (HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl")) {
    sets.emplace_back("avx512", &avx512::kernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.emplace_back("dotprod", &dotprod::kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.emplace_back("dotprod", &dotprod::kernels);  // every Mac has it
#endif
  return sets;
}

// Intel's processors have the instruction too, but multiply more slowly with it than in float32.
bool processor_has_bfloat16() {
#ifdef __x86_64__
  return HAS("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool processor_has_vnni(const std::string& isa) {
#ifdef __x86_64__
  unsigned features = 0, unused;  // not every compiler has a name for AVX-VNNI
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return isa == "avx512" ? HAS("avx512vnni") : isa == "avx2" && features >> 4 & 1;
#else
  return isa == "dotprod";
#endif
}

const KernelSet& kernels_for(const std::string& isa) {
  for (auto [name, kernels] : available_sets()) {
    if (name == isa) return *kernels;
  }
  throw std::invalid_argument("this processor lacks the instruction set");
}

#define AS_ONE(name) +1
constexpr i64 kKernelCount = 0 VECTOR_KERNELS(AS_ONE) INDEXING_KERNELS(AS_ONE);

Kernel* kernel_at(const KernelSet& set, i64 index) {
#define FROM_SET(name) set.name,
  Kernel* const kernels[] = {VECTOR_KERNELS(FROM_SET) INDEXING_KERNELS(AS_ENUMERATOR)};
  return kernels[index];
}

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the plan is malformed");
}

i64 multiply_add(i64 a, i64 b, i64 c) {
  i64 result;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result) || result >> 60 > 0) {
    throw std::overflow_error("a tensor is too large");
  }
  return result;
}

// Whether every element lies within `bytes`. Also proves that no product of sizes overflows.
bool lies_within(const Operand& operand, i64 offset, i64 bytes) {
  i64 lowest = offset, highest = offset, count = 1;
  for (int axis = 0; axis < operand.rank; ++axis) {
    require(operand.shape[axis] >= 0);
    count = multiply_add(count, std::max<i64>(operand.shape[axis], 1), 0);
  }
  if (operand.count() == 0) return true;
  for (int axis = 0; axis < operand.rank; ++axis) {
    i64& end = operand.strides[axis] < 0 ? lowest : highest;
    end = multiply_add(operand.shape[axis] - 1, operand.strides[axis], end);
  }
  return lowest >= 0 && highest < bytes / size_of(operand.dtype);
}

class Run final : public Context {
 public:
  Run(Runtime& runtime, const Cancel* cancel) : runtime_(runtime), threads_(runtime.threads), cancel_(cancel) {}
  ~Run() { release_pool(); }

  int threads() const override { return threads_.count(); }

  bool has_bfloat16(DType dtype) const override {
    return dtype == DType::f32 && (runtime_.has_bfloat16 || runtime_.kernels.imitates_bfloat16);
  }

  bool has_vnni() const override { return runtime_.has_vnni; }

  bool stopped() override {
    if (cancel_ && cancel_->is_set()) end(State::cancelled);
    return state_ != State::running;
  }

  void refuse(const char* format, long long a, long long b) override {
    if (end(State::refused)) std::snprintf(reason_, sizeof reason_, format, a, b);
  }

  void give_way_if_paused() {
    if (cancel_ && cancel_->is_paused() && !stopped()) release_pool(), cancel_->wait_while_paused();
  }

  // Whether to go on after `step`.
  bool check(i64 step) {
    if (state_ == State::refused) throw Refusal{step, reason_};
    if (state_ == State::out_of_memory) throw std::bad_alloc();
    return state_ == State::running;
  }

 private:
  enum class State { running, cancelled, refused, out_of_memory };

  void release_pool() {
    if (std::exchange(holds_pool_, false)) threads_.release();
  }

  bool end(State why) {
    State running = State::running;
    return state_.compare_exchange_strong(running, why);
  }

  void run_tasks(i64 tasks, i64 scratch_bytes, const void* closure, Task task) override {
    i64 first = 0;
    auto guarded = [&](i64 index) {
      thread_local Block scratch;
      if (stopped()) return;
      try {
        if (i64(scratch.size()) < scratch_bytes) scratch = Block(scratch_bytes);
        task(closure, first + index, scratch.data());
      } catch (const std::bad_alloc&) {
        end(State::out_of_memory);
      }
    };
    if (tasks > 1 && (holds_pool_ = holds_pool_ || threads_.try_hold())) {
      // The pool hands out all that it is given, and even skipping a billion tasks takes many seconds.
      constexpr i64 kTasksAtOnce = 1 << 16;
      for (; first < tasks && state_ == State::running; first += kTasksAtOnce) {
        threads_.run(
            lesser(kTasksAtOnce, tasks - first),
            [](void* body, i64 index) { (*static_cast<decltype(guarded)*>(body))(index); }, &guarded);
      }
      return;
    }
    for (i64 index = 0; index < tasks && state_ == State::running; ++index) guarded(index);
  }

  const Runtime& runtime_;
  Threads& threads_;
  const Cancel* cancel_;
  bool holds_pool_ = false;
  std::atomic<State> state_ = State::running;
  char reason_[160] = "";
};

}  // namespace

i64 Operand::count() const {
  i64 count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool Operand::is_dense() const {
  i64 expected = 1;
  for (int axis = rank - 1; axis >= 0; expected *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != expected) return count() == 0;
  }
  return true;
}

Cancel::Cancel(std::optional<double> timeout_seconds) {
  if (!timeout_seconds || !(*timeout_seconds < 1e9)) return;
  const std::chrono::duration<double> timeout(std::max(*timeout_seconds, 0.0));
  deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (auto [name, kernels] : available_sets()) names.push_back(name);
  return names;
}

Runtime::Runtime(const std::string& isa, int count)
    : kernels(kernels_for(isa)),
      has_bfloat16(isa == "avx512" && processor_has_bfloat16()),
      has_vnni(processor_has_vnni(isa)),
      threads((require(count > 0), count)) {}

double Runtime::fma_ceiling() {
  std::atomic<i64> operations = 0;
  const auto start = Clock::now();
  Run(*this, nullptr).parallel(64 * threads.count(), 0, [&](i64, char*) { operations += kernels.spin_fma(1 << 17); });
  return operations / std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

Plan::Plan(std::span<const i64> table, std::span<const i64> slot_bytes, i64 states, i64 given, i64 results)
    : table_(table.begin(), table.end()),
      slot_bytes_(slot_bytes.begin(), slot_bytes.end()),
      states_(states),
      given_(given),
      results_(results) {
  require(states >= 0 && given >= states && results >= 0 && given_ + results_ <= slot_bytes_.size());
  require(std::all_of(slot_bytes.begin(), slot_bytes.end(), [](i64 bytes) { return bytes >= 0; }));
  std::span<const i64> rest = table_;
  auto take = [&](i64 count) {
    require(count >= 0 && count <= i64(rest.size()));
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  auto below = [&](i64 limit, i64 lowest = 0) {
    const i64 word = take(1)[0];
    require(lowest <= word && word < limit);
    return word;
  };
  while (!rest.empty()) {
    Entry& entry = steps_.emplace_back(Entry{below(kKernelCount), {}, {}, false});
    const i64 outputs = below(kMaxOperands), inputs = below(kMaxOperands + 1 - outputs), parameters = take(1)[0];
    entry.operands.reserve(outputs + inputs);
    for (i64 index = 0; index < outputs + inputs; ++index) {
      Placed& placed =
          entry.operands.emplace_back(Placed{{nullptr, {}, -1, nullptr, nullptr}, below(slot_bytes_.size(), -1), 0});
      if (placed.slot < 0) continue;
      Operand& operand = placed.operand;
      operand.dtype = DType(below(i64(DType::count)));
      const i64 offset = take(1)[0];
      operand.rank = below(kMaxRank + 1);
      operand.shape = take(operand.rank).data();
      operand.strides = take(operand.rank).data();
      require(lies_within(operand, offset, slot_bytes_[placed.slot]));
      require(index >= outputs || placed.slot < states || placed.slot >= given);
      if (operand.count() == 0) continue;
      placed.byte_offset = offset * size_of(operand.dtype);
      entry.has_work |= index < outputs;
    }
    entry.parameters = take(parameters);
  }
}

std::optional<std::vector<Block>> Plan::run(Runtime& runtime, std::span<const std::span<char>> given,
                                            const Cancel* cancel, std::span<double> seconds) const {
  require(given.size() == given_ && (seconds.empty() || seconds.size() == steps_.size()));
  std::vector<Block> blocks;
  std::vector<char*> slots;
  blocks.reserve(slot_bytes_.size() - given_);
  slots.reserve(slot_bytes_.size());
  for (std::size_t slot = 0; slot < slot_bytes_.size(); ++slot) {
    require(slot >= given_ || i64(given[slot].size()) == slot_bytes_[slot]);
    slots.push_back(slot < given_ ? given[slot].data() : blocks.emplace_back(slot_bytes_[slot]).data());
  }

  Run run(runtime, cancel);
  for (std::size_t index = 0; index < steps_.size(); ++index) {
    const Entry& entry = steps_[index];
    Step step;
    std::fill_n(step.operands, kMaxOperands, Operand{nullptr, {}, -1, nullptr, nullptr});
    for (Operand* operand = step.operands; const Placed& placed : entry.operands) {
      *operand = placed.operand;
      operand++->data = placed.slot < 0 ? nullptr : slots[placed.slot] + placed.byte_offset;
    }
    step.parameters = entry.parameters.data();
    step.parameter_count = entry.parameters.size();
    run.give_way_if_paused();
    const auto start = seconds.empty() ? Clock::time_point() : Clock::now();
    if (!run.stopped() && entry.has_work) kernel_at(runtime.kernels, entry.kernel)(step, run);
    if (!run.check(index)) return std::nullopt;
    if (!seconds.empty()) seconds[index] = std::chrono::duration<double>(Clock::now() - start).count();
  }
  blocks.resize(results_);
  return blocks;
}

}  // namespace opserve
