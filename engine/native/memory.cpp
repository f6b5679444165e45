#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

namespace opserve {
namespace {

constexpr std::size_t kAlignment = 64, kHugePage = 2 << 20;
// What the pool keeps for later calls. Smaller blocks are left to malloc, which does not return them to the system.
constexpr std::size_t kPoolBytes = 512 << 20, kPoolBlocks = 256, kSmallestPooled = 32 << 10;
// Without this, the pool would creep up to the sum of every size's busiest moment.
constexpr std::chrono::seconds kLongestIdle{20};

#ifdef OPSERVE_SANITIZE
constexpr bool kExact = true;  // so that the sanitizer sees every overrun and every use after release
#else
constexpr bool kExact = false;
#endif

// Four sizes to each doubling, so that calls of similar lengths share blocks. Pages never touched cost nothing.
std::size_t capacity_for(std::size_t size) {
  if (kExact || size < kSmallestPooled) return size;
  const std::size_t unit = std::max(std::bit_floor(size) / 4, size >= kHugePage ? kHugePage : 1);
  return (size + unit - 1) / unit * unit;
}

char* allocate(std::size_t capacity) {
  if (kExact || capacity < kHugePage) {
    void* data;
    if (posix_memalign(&data, kAlignment, std::max<std::size_t>(capacity, 1))) throw std::bad_alloc();
    return static_cast<char*>(data);
  }
  // Huge pages need an aligned address: map more, and give back both ends.
  void* mapped = mmap(nullptr, capacity + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  munmap(data + capacity, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, capacity, MADV_HUGEPAGE);
#endif
  return data;
}

void release(char* data, std::size_t capacity) {
  if (kExact || capacity < kHugePage) return std::free(data);
  munmap(data, capacity);
}

class Pool {
 public:
  // The most recently used block of this capacity, which is the likeliest to be in cache.
  char* take(std::size_t capacity) {
    std::lock_guard lock(mutex_);
    auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](Idle idle) { return idle.capacity == capacity; });
    if (found == idle_.rend()) return nullptr;
    char* data = found->data;
    idle_.erase(std::next(found).base());
    bytes -= capacity;
    return data;
  }

  void give(char* data, std::size_t capacity) {
    std::lock_guard lock(mutex_);
    const auto now = std::chrono::steady_clock::now();
    while (!idle_.empty() &&
           (bytes + capacity > kPoolBytes || idle_.size() == kPoolBlocks || now - idle_.front().since > kLongestIdle)) {
      release(idle_.front().data, idle_.front().capacity);
      bytes -= idle_.front().capacity;
      idle_.erase(idle_.begin());
    }
    idle_.push_back({data, capacity, now});
    bytes += capacity;
  }

  static bool keeps(std::size_t capacity) { return !kExact && capacity >= kSmallestPooled && capacity <= kPoolBytes; }

  std::atomic<std::size_t> bytes = 0;

 private:
  struct Idle {
    char* data;
    std::size_t capacity;
    std::chrono::steady_clock::time_point since;
  };
  std::mutex mutex_;
  std::vector<Idle> idle_;  // oldest first
};

Pool& pool = *new Pool;  // never destroyed: arrays may outlive this module's statics
std::atomic<bool> poisoned = false;

}  // namespace

Block::Block(std::size_t size) : size_(size) {
  const std::size_t capacity = capacity_for(size);
  if (Pool::keeps(capacity)) data_ = pool.take(capacity);
  if (!data_) data_ = allocate(capacity);
  if (poisoned) std::memset(data_, 0xff, size);
}

Block::~Block() {
  if (!data_) return;
  const std::size_t capacity = capacity_for(size_);
  Pool::keeps(capacity) ? pool.give(data_, capacity) : release(data_, capacity);
}

std::size_t pooled_bytes() { return pool.bytes; }

void poison_memory(bool on) { poisoned = on; }

}  // namespace opserve
