#include "hashbag/cpu/scratch.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <new>

namespace hashbag {
namespace {

constexpr size_t kMaxIdleBytes = size_t{2} << 30;
constexpr size_t kMaxIdleBlocks = 256;
/// A block is freed once this many requests have passed it by: some tens of steps.
constexpr uint64_t kMaxIdleRequests = 1024;

class Recycler {
 public:
  /// The most recently used block that fits without wasting much, or an empty one.
  Pages take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    ++requests_;
    while (count_ > 0 && requests_ - idle_[0].since > kMaxIdleRequests) remove(0);
    for (size_t i = count_; i-- > 0;) {
      const size_t size = idle_[i].block.bytes();
      if (size >= bytes && size <= bytes * 5 / 2 + 64) return remove(i);
    }
    return {};
  }

  void keep(Pages block) {
    if (block.bytes() > kMaxIdleBytes) return;
    const std::scoped_lock lock(mutex_);
    while (count_ == kMaxIdleBlocks || bytes_ + block.bytes() > kMaxIdleBytes) remove(0);
    bytes_ += block.bytes();
    idle_[count_++] = {std::move(block), requests_};
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    while (count_ > 0) remove(count_ - 1);
  }

 private:
  struct Idle {
    Pages block;
    uint64_t since = 0;
  };

  Pages remove(size_t i) {
    Pages block = std::move(idle_[i].block);
    std::move(idle_.begin() + i + 1, idle_.begin() + count_, idle_.begin() + i);
    --count_;
    bytes_ -= block.bytes();
    return block;
  }

  std::mutex mutex_;
  std::array<Idle, kMaxIdleBlocks> idle_;  // oldest first
  size_t count_ = 0;
  size_t bytes_ = 0;
  uint64_t requests_ = 0;
};

/// Never destroyed: an output tensor may outlive this library's static objects.
Recycler& recycler() {
  alignas(Recycler) static std::byte storage[sizeof(Recycler)];
  static auto* const instance = new (storage) Recycler;
  return *instance;
}

}  // namespace

Pages detail::take_block(size_t bytes) {
  Pages block = recycler().take(bytes);
  if (block.bytes() > 0) return block;
  try {
    return Pages(bytes + bytes / 8);  // so that the next batch fits, too, if it has a few more ids
  } catch (const std::bad_alloc&) {
    release_scratch();
    return Pages(bytes);
  }
}

void detail::give_back(Pages block) noexcept { recycler().keep(std::move(block)); }

void release_scratch() noexcept { recycler().clear(); }

}  // namespace hashbag
