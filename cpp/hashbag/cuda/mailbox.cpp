#include "hashbag/cuda/mailbox.h"

#include <algorithm>
#include <cstring>

#include "hashbag/core/errors.h"
#include "hashbag/cuda/status.h"

namespace hashbag::cuda {

Mailbox::Mailbox(size_t tables) {
  const size_t bytes = sizeof(Fault) + tables * sizeof(uint32_t);
  void* memory = nullptr;
  must(cudaHostAlloc(&memory, bytes,
                     cudaHostAllocMapped));  // with unified addressing, at one address for both
  fault_ = static_cast<Fault*>(std::memset(memory, 0, bytes));
}

uint32_t Mailbox::key_list(const std::vector<std::string>& keys) {
  const auto number = static_cast<uint32_t>(std::ranges::find(key_lists_, keys) - key_lists_.begin());
  if (number == key_lists_.size()) key_lists_.push_back(keys);
  return number;
}

std::optional<Fault> Mailbox::take() {
  if (__atomic_load_n(&fault_->kind, __ATOMIC_ACQUIRE) == Fault::kNone) return std::nullopt;
  const Fault fault = *fault_;
  __atomic_store_n(&fault_->kind, Fault::kNone, __ATOMIC_RELEASE);
  return fault;
}

void Mailbox::raise(const Fault& fault, std::span<const Table> tables) const {
  if (fault.kind == Fault::kFull) tables[fault.subject].config().reject_full();
  if (fault.kind == Fault::kNoRoom) {
    reject<TableFullError>(
        "table \"", tables[fault.subject].config().name,
        "\": an earlier step was skipped, since its new ids did not fit in the room that was "
        "reserved on the GPU. Raise num_embeddings, or leave it out");
  }
  const std::vector<std::string>& keys = key_lists_[fault.key_list];
  const char* const when = " (found on the GPU, in an earlier lookup)";
  if (fault.kind == Fault::kTotal) {
    reject(keys.size() == 1 ? "feature " : "features ", quote_all(keys), ": lengths add up to ", fault.found,
           ", but there are ", fault.expected, " ids", when);
  }
  const std::string feature = "feature \"" + keys[fault.subject] + "\": ";
  if (fault.kind == Fault::kLength)
    reject(feature, "sample ", fault.found, " has a negative or impossible length", when);
  if (fault.kind == Fault::kOffset)
    reject(feature, "offsets fall, leap or do not start at 0, at sample ", fault.found, when);
  reject(feature, "lengths add up to ", fault.found, ", but it is said to have ", fault.expected, " ids",
         when);
}

}  // namespace hashbag::cuda
