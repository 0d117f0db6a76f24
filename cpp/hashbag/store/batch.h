// A batch of jagged ids as the caller gives it, and the check that turns it into bags.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "hashbag/core/types.h"
#include "hashbag/cpu/scratch.h"

namespace hashbag {

/// Feature-major, as in TorchRec: all bags of the first key, then all of the second. It owns nothing.
struct Batch {
  std::span<const Id> ids;
  /// One length a bag or, if `is_offsets`, each bag's start followed by the end of the last.
  std::variant<std::span<const int32_t>, std::span<const int64_t>> lengths;
  bool is_offsets = false;
  /// One an id.
  std::optional<std::span<const float>> weights{};
  /// The number of samples, if the caller states it.
  std::optional<int64_t> samples{};
};

/// A batch in memory of its own.
class BatchCopy {
 public:
  explicit BatchCopy(const Batch& batch);

  const Batch& batch() const { return batch_; }

 private:
  Batch batch_;
  Scratch<Id> ids_;
  Scratch<std::byte> lengths_;
  Scratch<float> weights_;
};

/// Tensors can be edited without a trace, so only their content shows that a lookup is of a prefetched batch.
bool same_content(const Batch& a, const Batch& b);

/// Reads only the batch's sizes. Throws std::invalid_argument if they disagree.
uint32_t count_samples(const Batch& batch, std::span<const std::string> keys);

/// Where each key's ids and bags lie in a batch that is known to be sound.
class BatchShape {
 public:
  struct Key {
    size_t first_id = 0;
    uint32_t ids = 0;
    Bags bags;
  };

  /// Throws std::invalid_argument, naming the feature at fault.
  BatchShape(const Batch& batch, std::span<const std::string> keys);

  uint32_t samples() const { return samples_; }
  const Key& key(size_t k) const { return keys_[k]; }

 private:
  template <typename Length>
  void measure(size_t ids, std::span<const std::string> names, const Length& length);

  uint32_t samples_ = 0;
  std::vector<Key> keys_;
  Scratch<uint32_t> offsets_;
};

}  // namespace hashbag
