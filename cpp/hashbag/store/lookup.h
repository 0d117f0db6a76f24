// One lookup of a batch in a store's tables. It owns whatever its backward pass needs.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/store/layout.h"

namespace hashbag {

struct LookupOptions {
  /// Otherwise each id is a bag of its own.
  bool pooled = true;
  /// Unseen ids read as their initial values, not as zeros, in tables that are not frozen.
  bool training = false;
  /// Copy what a backward pass needs.
  bool for_backward = false;
};

class Lookup : public Layout {
 public:
  /// Reads no row yet. The batch must stay as it is until `run`; if `for_backward`, until each output's
  /// `find` is enough.
  Lookup(std::span<const Table> tables, const Wiring& wiring, const Batch& batch, LookupOptions options);

  /// Outputs whose ids are folded already, and are kept alive by `owner`.
  Lookup(std::vector<Output> outputs, std::shared_ptr<const void> owner);

  /// Finds one output's rows ahead of time, on the caller's thread. It reads only the index, so it may run
  /// while a step is applied. The table may change before it is pooled.
  void find(const Table& table, uint32_t o);

  /// Pools every output into host memory that `take_values` then gives, or else into the `floats()` values at
  /// `out`. Those are in the memory of the tables' device, which they must share, and so are the gradients.
  void run(std::span<const Table> tables, bool training, float* out = nullptr);

  /// See Layout for their order. Call once.
  Scratch<float> take_values() { return std::move(values_); }

  /// Writes the gradient of each of the batch's per-id weights. The tables must be as they were.
  void weight_gradients(std::span<const Table> tables, std::span<const Strided> gradients, float* out) const;

  /// Throws unless this lookup can take `gradients`.
  void check_gradients(std::span<const Strided> gradients) const;

  // The pieces of `run`, for an Agenda: `prepare` each output, then pool the range of each of its tiles.

  void set_trains(uint32_t o, bool trains) { outputs_[o].trains = trains; }
  void prepare(const Table& table, uint32_t o);
  BagRange find_range(const Table& table, uint32_t o, uint32_t first_bag, uint32_t end_bag) const;
  /// Finds and pools the outputs of tables that are cached or on a device, which the ranges cannot serve.
  void pool_indirect(std::span<const Table> tables, float* out) const;

  /// Where an output's rows are, if they have been found.
  static BagRange range(const Table& table, const Output& output, uint32_t first_bag, uint32_t end_bag);

 private:
  /// What of the batch an output copies as its rows are found, and where to.
  struct Copy {
    const Id* ids;
    const float* weights;
    size_t to;
  };

  void place_rows();

  bool for_backward_ = true;
  std::shared_ptr<const void> owner_;
  std::vector<Copy> copies_;
  std::vector<char> found_early_;
  Scratch<Id> kept_ids_;
  Scratch<float> kept_weights_;
  Scratch<Row> rows_;
  Scratch<float> values_;
};

/// Throws unless the table still has the version that a lookup read.
void require_unchanged(const Table& table, std::optional<uint64_t> version);

}  // namespace hashbag
