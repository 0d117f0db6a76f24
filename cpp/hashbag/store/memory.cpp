#include "hashbag/store/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "hashbag/core/errors.h"

namespace hashbag {
namespace {

/// Smaller blocks stay on the heap, so that a thousand tiny tables do not take a thousand files.
constexpr size_t kLeastMapped = size_t{1} << 16;
constexpr size_t kMostSpare = size_t{256} << 20;
constexpr int kMostNodes = 1024;

[[noreturn]] void fail(int error, const std::string& doing) {
  throw std::system_error(error, std::generic_category(), doing);
}

/// What a node could give: its free memory, and the cached files that it would drop. Zero if it is missing.
size_t available_on(int node) {
  std::ifstream file("/sys/devices/system/node/node" + std::to_string(node) + "/meminfo");
  size_t kilobytes = 0;
  for (std::string word; file >> word;) {
    size_t value = 0;
    if ((word == "MemFree:" || word == "Active(file):" || word == "Inactive(file):") && file >> value)
      kilobytes += value;
  }
  return kilobytes * 1024;
}

}  // namespace

/// Pages that are bound to a node, or are those of a file.
class Block::Mapping {
 public:
  explicit Mapping(Memory memory) : memory_(std::move(memory)) {
    if (memory_.kind != Memory::Kind::kFile) return;
    std::string name = memory_.folder + "/.hashbag-XXXXXX";
    file_ = mkostemp(name.data(), O_CLOEXEC);
    if (file_ < 0) fail(errno, "cannot make a table's file in " + memory_.folder);
    unlink(name.c_str());
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    if (bytes_ > 0) munmap(data_, bytes_);
    if (file_ >= 0) close(file_);
  }

  std::byte* resize([[maybe_unused]] size_t bytes) {
#ifdef __linux__
    if (file_ >= 0) {
      // With its blocks taken now, writing to the mapping cannot meet a full disk, which would be a SIGBUS.
      int error = EINTR;
      while (error == EINTR)
        error = posix_fallocate(file_, static_cast<off_t>(bytes_), static_cast<off_t>(bytes - bytes_));
      if (error != 0) {
        std::ignore = ftruncate(file_, static_cast<off_t>(bytes_));
        fail(error,
             "cannot grow a table's file in " + memory_.folder + " to " + std::to_string(bytes) + " bytes");
      }
    } else if (bytes - bytes_ > available_on(memory_.node)) {
      fail(ENOMEM, "NUMA node " + std::to_string(memory_.node) + " has no room for " +
                       std::to_string(bytes - bytes_) + " more bytes");
    }
    // A mapping keeps its node and its advice as it grows.
    const bool first = bytes_ == 0;
    void* const data = first ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                    file_ >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANON, file_, 0)
                             : mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
    if (data == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<std::byte*>(data);
    bytes_ = bytes;
    if (first) madvise(data_, bytes_, file_ >= 0 ? MADV_RANDOM : MADV_HUGEPAGE);
    if (first && file_ < 0) bind();
    return data_;
#else
    reject("tables in NUMA nodes or files need Linux");
#endif
  }

 private:
#ifdef __linux__
  void bind() {
    constexpr int kBits = 8 * sizeof(unsigned long);
    std::array<unsigned long, kMostNodes / kBits> nodes{};
    nodes.at(static_cast<size_t>(memory_.node / kBits)) = 1UL << (memory_.node % kBits);
    if (syscall(SYS_mbind, data_, bytes_, MPOL_BIND, nodes.data(), kMostNodes + 1, 0) != 0)
      fail(errno, "cannot bind memory to NUMA node " + std::to_string(memory_.node));
  }
#endif

  Memory memory_;
  int file_ = -1;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

void Memory::check(const std::string& table) const {
  if ((kind == Kind::kDevice) != (device != nullptr))
    reject("table \"", table, "\": device memory needs a device");
  if (kind == Kind::kNuma && (node < 0 || node >= kMostNodes || available_on(node) == 0)) {
    std::string nodes = "none";
    std::ifstream("/sys/devices/system/node/has_memory") >> nodes;
    reject("table \"", table, "\": this machine has no NUMA node ", node,
           " with memory; those that have some are ", nodes);
  }
  try {
    std::error_code error;
    if (kind == Kind::kFile && !std::filesystem::create_directories(folder, error) && error)
      fail(error.value(), "cannot make the folder " + folder);
    if (kind == Kind::kFile || kind == Kind::kNuma) Block(*this).reserve(kLeastMapped);
  } catch (const std::system_error& error) {
    const std::string message = error.what();
    fail(error.code().value(), "table \"" + table + "\": " + message.substr(0, message.rfind(": ")));
  }
}

Block::Block(Memory memory) : memory_(std::move(memory)) {}
Block::Block(Block&&) noexcept = default;
Block& Block::operator=(Block&&) noexcept = default;
Block::~Block() = default;

void Block::enlarge(size_t bytes) {
  if (bytes > PTRDIFF_MAX / 2) throw std::bad_alloc();
  if (Device* device = memory_.device.get()) {
    bytes = std::max(bytes, bytes_ + bytes_ / 2);
    std::shared_ptr<std::byte> larger = device->allocate(bytes, true);
    if (bytes_ > 0) device->copy(larger.get(), data_, bytes_);
    on_device_ = std::move(larger);
    data_ = on_device_.get();
  } else if (memory_.kind == Memory::Kind::kHeap || bytes < kLeastMapped) {
    pages_.reserve(bytes);
    data_ = pages_.as<std::byte>();
    bytes = pages_.bytes();
  } else {
    bytes = std::max(bytes, bytes_ + std::min(bytes_ / 4, kMostSpare));
    bytes = (bytes + kLeastMapped - 1) / kLeastMapped * kLeastMapped;
    if (mapping_) {
      data_ = mapping_->resize(bytes);
    } else {
      auto mapping = std::make_unique<Mapping>(memory_);
      std::byte* const mapped = mapping->resize(bytes);
      if (bytes_ > 0) std::memcpy(mapped, data_, bytes_);
      data_ = mapped;
      mapping_ = std::move(mapping);
      pages_ = {};
    }
  }
  bytes_ = bytes;
}

}  // namespace hashbag
