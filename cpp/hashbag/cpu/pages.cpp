#include "hashbag/cpu/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

namespace hashbag {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kMaxBytes = PTRDIFF_MAX / 2;
constexpr size_t kLargestSmallPage = 65536;  // as on some Arm systems
constexpr size_t kHugePage = size_t{2} << 20;
/// Smaller blocks come from the heap: a huge page each would make a thousand tiny tables take gigabytes.
constexpr size_t kLeastMapped = kHugePage / 2;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

void* allocate_small(size_t bytes) {
  void* data = std::aligned_alloc(kCacheLine, bytes);
  if (data == nullptr) throw std::bad_alloc();
  return std::memset(data, 0, bytes);
}

/// Maps `bytes` at a huge-page boundary, by mapping more and trimming the ends.
void* map_aligned(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t head = round_up(address, kHugePage) - address;
  char* data = static_cast<char*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  munmap(data + bytes, kHugePage - head);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

}  // namespace

Pages::~Pages() {
  if (bytes_ >= kLeastMapped) {
    munmap(data_, bytes_);
  } else {
    std::free(data_);
  }
}

void Pages::reserve(size_t bytes) {
  if (bytes <= bytes_) return;
  // Spare mapped pages cost nothing until they are touched.
  const size_t spare = bytes_ < kLeastMapped ? bytes_ : bytes_ / 4;
  bytes = std::max(bytes, bytes_ + spare);
  // Whole huge pages only: an end that began as small pages would stay so once the block had grown past it.
  resize(bytes < kLeastMapped || bytes > kMaxBytes ? bytes : round_up(bytes, kHugePage));
}

Pages Pages::copy(size_t bytes) const {
  Pages result(bytes);
  if (bytes > 0) std::memcpy(result.data_, data_, bytes);
  return result;
}

void Pages::resize(size_t bytes) {
  if (bytes > kMaxBytes) throw std::bad_alloc();
  bytes = round_up(std::max(bytes, kCacheLine), kCacheLine);
  Pages larger;
  if (bytes < kLeastMapped) {
    larger.data_ = allocate_small(bytes);
  } else {
    bytes = round_up(bytes, kLargestSmallPage);
    larger.data_ = map_aligned(bytes);
  }
#ifdef __linux__
  if (bytes_ >= kLeastMapped) {
    // Moves the page tables onto the new, aligned range, which keeps huge pages whole. A failed call may
    // already have unmapped that range, so it is not unmapped again.
    if (mremap(data_, bytes_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, larger.data_) == MAP_FAILED) {
      larger.data_ = nullptr;
      throw std::bad_alloc();
    }
    data_ = nullptr;
    bytes_ = 0;
  }
#endif
  larger.bytes_ = bytes;
  if (bytes_ > 0) std::memcpy(larger.data_, data_, bytes_);
  *this = std::move(larger);
}

}  // namespace hashbag
