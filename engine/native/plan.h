// Runs a bound plan: a table of steps over numbered slots of memory. Nothing here touches Python.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernel_set.h"
#include "memory.h"
#include "threads.h"

namespace opserve {

class Cancel {
 public:
  explicit Cancel(std::optional<double> timeout_seconds);
  void set() { set_ = true, resume(); }
  bool is_set() const { return set_ || (deadline_ && Clock::now() >= *deadline_); }

  // A paused run waits before its next step, and leaves its threads to other runs.
  void pause() { paused_ = true; }
  void resume() { paused_ = false, paused_.notify_all(); }
  bool is_paused() const { return paused_; }
  void wait_while_paused() const { paused_.wait(true); }

 private:
  using Clock = std::chrono::steady_clock;
  std::atomic<bool> set_ = false, paused_ = false;
  std::optional<Clock::time_point> deadline_;
};

// The names of those that this processor has, the fastest last.
std::vector<std::string> instruction_sets();

struct Runtime {
  Runtime(const std::string& isa, int threads);
  // GFLOP/s of float32 multiply-adds on all threads, with nothing else to do.
  double fma_ceiling();

  const KernelSet& kernels;
  const bool has_bfloat16;  // as instructions that are worth using
  bool has_vnni;            // tests turn it off, to compare the two ways
  Threads threads;
};

// A step could not use its data, such as an index that is out of range.
struct Refusal {
  i64 step;
  std::string reason;
};

class Plan {
 public:
  // Each step in `table` is: kernel, the counts of outputs, inputs and parameters, the operands, the parameters. An
  // operand is -1, or: slot, dtype, offset, rank, shape, strides. The first `given` slots are the caller's memory, the
  // next `results` are returned, and the rest are scratch. Of the caller's, the first `states` may be written too.
  // Throws unless every operand lies inside its slot.
  Plan(std::span<const i64> table, std::span<const i64> slot_bytes, i64 states, i64 given, i64 results);

  std::size_t states() const { return states_; }

  // The results, or nothing if cancelled. Throws a Refusal. `seconds`, if not empty, gets each step's time.
  std::optional<std::vector<Block>> run(Runtime& runtime, std::span<const std::span<char>> given, const Cancel* cancel,
                                        std::span<double> seconds) const;

 private:
  struct Placed {
    Operand operand;
    i64 slot, byte_offset;
  };
  struct Entry {
    i64 kernel;
    std::vector<Placed> operands;
    std::span<const i64> parameters;
    bool has_work;
  };

  std::vector<i64> table_, slot_bytes_;
  std::size_t states_, given_, results_;
  std::vector<Entry> steps_;
};

}  // namespace opserve
