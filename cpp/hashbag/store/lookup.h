// One lookup of a batch in all tables of a store. It owns whatever its backward pass needs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "hashbag/cpu/kernels.h"
#include "hashbag/store/batch.h"
#include "hashbag/store/table.h"

namespace hashbag {

/// Which key of a batch feeds each output. There is one output for each feature of each table, in order.
struct Wiring {
  struct Wire {
    uint32_t table;
    uint32_t key;
  };

  /// Throws std::invalid_argument for a feature that `keys` lacks or holds twice.
  Wiring(std::span<const Table> tables, std::vector<std::string> keys);

  std::vector<std::string> keys;
  std::vector<Wire> wires;
};

struct LookupOptions {
  /// Otherwise each id is a bag of its own.
  bool pooled = true;
  /// Unseen ids read as their initial values, not as zeros, in tables that are not frozen.
  bool training = false;
  /// Copy what a backward pass needs.
  bool for_backward = false;
};

/// A matrix of floats with a gap between its rows.
struct Strided {
  const float* data = nullptr;
  size_t stride = 0;
};

class Lookup {
 public:
  /// One feature's read of one table.
  struct Output {
    uint32_t table = 0;
    uint32_t dim = 0;
    uint32_t bag_count = 0;
    uint32_t id_count = 0;
    Bags bags;
    bool mean = false;
    bool trains = false;
    size_t offset = 0;    ///< Of its first vector among the values.
    size_t stride = 0;    ///< From one of its vectors to the next.
    size_t first_id = 0;  ///< Within the batch.
    uint64_t erasures = 0;
    uint64_t version = 0;
    Id* ids = nullptr;  ///< Folded, for a hash_size table.
    Row* rows = nullptr;
    float* weights = nullptr;
  };

  /// Some bags of one output: the unit of parallel work. Narrow outputs go together, so that threads do not
  /// write to the same cache lines.
  struct Tile {
    uint32_t first_output;
    uint32_t end_output;
    uint32_t first_bag;
    uint32_t end_bag;
  };

  Lookup(std::span<const Table> tables, const Wiring& wiring, const Batch& batch, LookupOptions options);

  /// Pooled: a matrix of `samples()` rows in which the outputs lie side by side. Unpooled: one output after
  /// another. Call once.
  Scratch<float> take_values() { return std::move(values_); }

  /// Writes the gradient of each of the batch's per-id weights. The tables must be as they were.
  void weight_gradients(std::span<const Table> tables, std::span<const Strided> gradients, float* out) const;

  /// Each output's part of a gradient that has the shape of the pooled values.
  std::vector<Strided> split(Strided pooled) const;

  /// Throws unless this lookup can take `gradients`.
  void check_gradients(std::span<const Strided> gradients) const;

  uint32_t samples() const { return shape_.samples(); }
  size_t width() const { return width_; }
  size_t batch_ids() const { return batch_ids_; }
  size_t work() const { return work_; }
  const LookupOptions& options() const { return options_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Tile>& tiles() const { return tiles_; }

 private:
  void lay_out(std::span<const Table> tables, const Wiring& wiring, const Batch& batch);
  void cut_tiles();
  void run(const Table& table, const Batch& batch, const Output& output, const Tile& tile);
  static BagRange range(const Table& table, const Output& output, const Tile& tile);

  BatchShape shape_;
  LookupOptions options_;
  size_t batch_ids_;
  size_t width_ = 0;
  size_t work_ = 0;
  std::vector<Output> outputs_;
  std::vector<Tile> tiles_;
  Scratch<Id> ids_;
  Scratch<Row> rows_;
  Scratch<float> weights_;
  Scratch<float> values_;
};

/// The cost of reading or writing one vector, in units of about one cache miss.
inline size_t vector_cost(uint32_t dim) { return 1 + dim / 32; }

}  // namespace hashbag
