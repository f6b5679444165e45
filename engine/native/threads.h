// The thread pool. The caller works too, so a pool of n threads starts n - 1.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "step.h"

namespace opserve {

class Threads {
 public:
  using Job = void (*)(void* closure, i64 task);

  explicit Threads(int count);
  ~Threads();

  int count() const { return count_; }

  // One run holds the pool at a time. Another does not wait for it, but computes on its own thread.
  bool try_hold() { return count_ > 1 && !held_.exchange(true); }
  void release() { held_ = false; }

  // For the holder: returns when every task has run.
  void run(i64 tasks, Job job, void* closure);

 private:
  // Each thread starts on its own range of the tasks, so it streams through memory and meets its rows again in the
  // next step. Then it helps with the others'.
  struct alignas(128) Share {
    std::atomic<i64> next;
    i64 end;
  };
  struct Sleepers {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> threads;
  };

  void serve(int thread);
  void work(int thread);
  void await_change(unsigned seen);

  const int count_;
  const pid_t owner_;
  std::vector<Share> shares_;
  std::unique_ptr<Sleepers> sleepers_;
  Job job_ = nullptr;
  void* closure_ = nullptr;
  alignas(128) std::atomic<unsigned> epoch_ = 0;  // odd while a job is open
  std::atomic<bool> held_ = false, closing_ = false;
  alignas(128) std::atomic<int> inside_ = 0;
  std::atomic<int> asleep_ = 0;
};

}  // namespace opserve
