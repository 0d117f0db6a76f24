// Lookups, backward passes and steps that run wholly on a GPU, from ids that are already there.
//
// It keeps a copy of some tables' indexes on the device, and works on the tables' own matrices. All arrays of
// a Batch, all vectors and all gradients are in device memory, and work is queued on the thread's stream (see
// device.h). Only the calls that say so wait for the device.
//
// Errors that only the device can see are a batch with unsound lengths, which reads as zeros and cancels the
// step that its gradient is part of, and a full table, which cancels the step. A cancelled step changes
// nothing, but its gradients are gone. The error is thrown, once, by the first `run`, `backward` or `step`
// after the device has found it, or by any call that waits.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "hashbag/store/optimizer.h"

namespace hashbag::cuda {

/// Where a lookup's vectors go. It owns whatever its backward pass needs.
class ResidentLookup {
 public:
  /// A matrix among the values, for one feature of one table.
  struct Output {
    uint32_t table;
    uint32_t key;
    uint32_t dim;
    uint32_t bag_count;  ///< Its rows.
    size_t offset;       ///< Of its first vector among the values.
    size_t stride;
  };

  /// Reads only the tables' configurations and the batch's sizes, and throws std::invalid_argument if those
  /// disagree. The batch must stay as it is until `Resident::run` has been called.
  ///
  /// The values lie as in Layout, except for an unpooled lookup without `ids_per_key` (on the host, one for
  /// each of the wiring's keys), which is `by_position`. A pooled lookup may be given them too, which
  /// tightens the bound on a step's new rows. The device checks them.
  ResidentLookup(std::span<const Table> tables, const Wiring& wiring, const Batch& batch,
                 LookupOptions options, std::optional<std::span<const int64_t>> ids_per_key = {});
  ~ResidentLookup();

  bool pooled() const { return options_.pooled; }
  /// Each output has a row for every id of the batch, and writes only those of its own key. Outputs of one
  /// dimension and different keys share a matrix, and so have the same offset. Gradients lie likewise.
  bool by_position() const { return !pooled() && key_starts_.empty(); }
  uint32_t samples() const { return samples_; }
  size_t width() const { return width_; }
  size_t floats() const { return floats_; }
  size_t batch_ids() const { return batch_.ids.size(); }
  const std::vector<Output>& outputs() const { return outputs_; }

  /// Each output's part of a gradient that has the shape of the pooled values.
  std::vector<Strided> split(Strided pooled) const;

  /// What it holds on the device.
  struct Found;

 private:
  friend class Resident;

  Batch batch_;
  LookupOptions options_;
  std::vector<std::string> keys_;
  std::vector<uint32_t> key_starts_;
  std::vector<Output> outputs_;
  std::vector<uint32_t> layers_;  ///< For each output, how many earlier ones read its key.
  uint32_t samples_ = 0;
  size_t width_ = 0;
  size_t floats_ = 0;
  std::shared_ptr<Found> found_;
};

/// Tables go by their numbers in the store. Its tables' gradients are kept here and not in the store. Calls
/// need the store to themselves, except that threads may `run` lookups at once.
class Resident {
 public:
  /// Whether the table's rows are on a GPU, and it is unsharded and neither admits nor evicts.
  static bool serves(const Table& table);

  /// For `tables`, which must be on one GPU. The store must outlive it. Before one of them moves, `pull` and
  /// destroy this.
  Resident(Store& store, const std::vector<uint32_t>& tables);
  ~Resident();

  bool holds(size_t t) const;

  /// Writes the `floats()` values of a lookup in tables that it holds. Call once for each lookup.
  void run(ResidentLookup& lookup, float* out);

  /// Keeps the gradient of each output for the next step; a null one for an output that no gradient reached.
  /// It copies them, unless `owner` is given, which keeps them alive: then they must not change until they
  /// are used up or dropped, and the step saves two passes over them. `owner` is released within a later
  /// call.
  void backward(const ResidentLookup& lookup, std::span<const Strided> gradients,
                const std::shared_ptr<const void>& owner = nullptr);

  /// Writes the gradient of each of the batch's per-id weights. The tables must be as they were.
  void weight_gradients(const ResidentLookup& lookup, std::span<const Strided> gradients, float* out);

  // Each of the following ignores the tables that it does not hold.

  bool has_gradient(size_t t) const;
  void drop_gradient(size_t t);
  void scale_gradients(float scale);
  /// Whether a kept gradient of these tables is infinite or NaN. Waits.
  bool overflowed(std::span<const uint32_t> tables);
  /// As in Store, with a scale for each table of the store. Waits.
  double squared_gradient_norm(std::span<const float> scales);

  /// As Optimizer::step, which serves the optimizer's other tables.
  ///
  /// It does not wait for a table that has no more rows than its `reserve`. Any other table grows, and the
  /// step waits if the ids since the last wait could have filled it.
  ///
  /// `run`, `backward` and `step` can be captured in a CUDA graph once they have run outside one, if the
  /// tables have a `reserve` or a `hash_size`. Replays count their steps on the device, from `settings`' on;
  /// the other settings stay as captured. The graph is good for as long as this and the optimizer exist.
  void step(Optimizer& optimizer, std::span<const Hyperparameters> settings);

  /// Whether any call has been captured, so that a graph may take steps which the host does not see.
  bool captured() const;
  /// The number of the optimizer's latest step here, replays included; zero for none. Waits.
  int64_t last_step(Optimizer& optimizer);

  /// Waits for the queued work, and throws what the device has found.
  void check();

  /// Brings the host's tables up to date. Call it before anything else reads or changes them or their
  /// optimizers' state, or makes an optimizer. It waits, unless no step can have run since the last time.
  void pull();

  /// Sends the device what has changed in the host's tables. The calls above do so themselves, but the replay
  /// of a graph cannot.
  void push();

  /// The device memory of a table's index, which Table::stats does not count.
  size_t index_bytes(size_t t) const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace hashbag::cuda
