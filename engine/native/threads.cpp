#include "threads.h"

#include <unistd.h>

#include <chrono>

namespace opserve {
namespace {

using namespace std::chrono_literals;

// Waking a thread takes tens of microseconds, so it spins between the steps of a run. Between runs it soon sleeps, or
// it would starve the HTTP loop. But while runs follow each other closely it lingers, yielding to any other thread.
constexpr auto kSpinInRun = 500us, kSpinIdle = 15us, kLinger = 400us;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Threads::Threads(int count) : count_(count), owner_(getpid()), shares_(count), sleepers_(new Sleepers) {
  for (int thread = 1; thread < count; ++thread) sleepers_->threads.emplace_back(&Threads::serve, this, thread);
}

Threads::~Threads() {
  if (getpid() != owner_) {  // a fork has none of the threads to wait for
    sleepers_.release();
    return;
  }
  {
    std::lock_guard lock(sleepers_->mutex);
    closing_ = true;
    epoch_ += 2;
  }
  sleepers_->wake.notify_all();
  for (std::thread& thread : sleepers_->threads) thread.join();
}

void Threads::run(i64 tasks, Job job, void* closure) {
  job_ = job;
  closure_ = closure;
  for (i64 thread = 0; thread < count_; ++thread) {
    shares_[thread].next.store(ceil_div(thread * tasks, count_), std::memory_order_relaxed);
    shares_[thread].end = ceil_div((thread + 1) * tasks, count_);
  }
  ++epoch_;
  if (asleep_ && getpid() == owner_) {
    std::unique_lock(sleepers_->mutex).unlock();  // after this, a thread that saw the old epoch is really waiting
    sleepers_->wake.notify_all();
  }
  work(0);
  ++epoch_;
  for (int spins = 0; inside_; ++spins) spins < 2000 ? relax() : std::this_thread::yield();
}

void Threads::work(int thread) {
  for (int turn = 0; turn < count_; ++turn) {
    Share& share = shares_[(thread + turn) % count_];
    for (i64 task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) job_(closure_, task);
  }
}

void Threads::serve(int thread) {
  for (unsigned seen = 0; !closing_; await_change(seen)) {
    if ((seen = epoch_) % 2 == 0) {
      if (closing_) return;
      continue;
    }
    // The job stays valid while anyone is inside, so enter first and then check that it is still open.
    ++inside_;
    if (epoch_ == seen) work(thread);
    --inside_;
  }
}

void Threads::await_change(unsigned seen) {
  thread_local bool lingers = false;
  auto waited = [start = std::chrono::steady_clock::now()] { return std::chrono::steady_clock::now() - start; };
  bool was_idle = false;
  while (epoch_ == seen) {
    relax();
    if (waited() < (held_ ? kSpinInRun : kSpinIdle)) continue;
    was_idle = true;
    if (lingers && waited() < kLinger) {
      std::this_thread::yield();
      continue;
    }
    std::unique_lock lock(sleepers_->mutex);
    ++asleep_;
    sleepers_->wake.wait(lock, [&] { return epoch_ != seen; });
    --asleep_;
  }
  if (was_idle) lingers = waited() < kLinger;
}

}  // namespace opserve
