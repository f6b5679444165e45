// Memory that outlives a call. Fresh pages cost a fault each, which for a large tensor is more than most kernels take.
#pragma once

#include <cstddef>
#include <utility>

namespace opserve {

// Uninitialised bytes, aligned for any vector. They go back to the process's pool with their last owner.
class Block {
 public:
  Block() = default;
  explicit Block(std::size_t size);  // throws std::bad_alloc
  Block(Block&& other) noexcept { *this = std::move(other); }
  Block& operator=(Block&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Block();

  char* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

std::size_t pooled_bytes();
// For tests: fills every block with 0xff, a NaN in each floating dtype, before it is handed out.
void poison_memory(bool on);

}  // namespace opserve
