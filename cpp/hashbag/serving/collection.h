// One collection of a serving file. Any number of threads may use it at once. It keeps the file mapped.
#pragma once

#include <memory>

#include "hashbag/serving/format.h"
#include "hashbag/store/layout.h"

namespace hashbag {

/// A lookup's vectors, and where each output lies among them.
struct FrozenLookup {
  Layout layout;
  Scratch<float> values;
};

class FrozenCollection {
 public:
  /// `memory` is what `tables` point into.
  FrozenCollection(CollectionConfig config, std::vector<FrozenRows> tables,
                   std::shared_ptr<const void> memory)
      : config_(std::move(config)), tables_(std::move(tables)), memory_(std::move(memory)) {}

  const CollectionConfig& config() const { return config_; }
  const FrozenRows& table(size_t t) const { return tables_.at(t); }

  /// Matches the keys of a batch to the tables' features, once for all such batches.
  Wiring wire(std::vector<std::string> keys) const { return {config_.tables, std::move(keys)}; }

  /// Takes a wiring of this collection's. As in the model, per-id weights count only if the collection is
  /// weighted. Throws std::invalid_argument for an unsound batch.
  FrozenLookup lookup(const Wiring& wiring, const Batch& batch, bool pooled = true) const;

  /// The ids that table `t` has rows for, in rising order. It reads the whole table.
  std::vector<Id> ids(size_t t) const;

  /// Writes each id's row to `out`; zeros for an id that has none.
  void read(size_t t, std::span<const Id> ids, float* out) const;

 private:
  CollectionConfig config_;
  std::vector<FrozenRows> tables_;
  std::shared_ptr<const void> memory_;
};

}  // namespace hashbag
