// What the device tells the host without the host waiting: its errors, and how its tables have grown.
#pragma once

#include <optional>

#include "hashbag/cuda/gpu.h"
#include "hashbag/cuda/resident_kernels.h"
#include "hashbag/store/table.h"

namespace hashbag::cuda {

/// Pinned memory that kernels write. Make and destroy it within a Call, when no queued work refers to it.
class Mailbox {
 public:
  explicit Mailbox(size_t tables);
  Mailbox(const Mailbox&) = delete;
  ~Mailbox() { cudaFreeHost(fault_); }

  Fault* fault() const { return fault_; }
  /// Each table's Tally::added, as of some step that has ended.
  uint32_t* added_so_far() const { return reinterpret_cast<uint32_t*>(fault_ + 1); }

  /// The number by which a Fault names a batch's keys.
  uint32_t key_list(const std::vector<std::string>& keys);

  std::optional<Fault> take();
  [[noreturn]] void raise(const Fault& fault, std::span<const Table> tables) const;

 private:
  Fault* fault_;
  std::vector<std::vector<std::string>> key_lists_;
};

}  // namespace hashbag::cuda
