// Where a batch's bags lie, and where their vectors go, for each output of a lookup.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/parallel.h"
#include "hashbag/store/batch.h"
#include "hashbag/store/table.h"

namespace hashbag {

/// The configurations of some tables, which may be a store's or stand alone.
class Configs {
 public:
  Configs(std::span<const Table> tables) : tables_(tables) {}
  Configs(const std::vector<Table>& tables) : tables_(tables) {}
  Configs(const std::vector<TableConfig>& configs) : configs_(configs) {}

  size_t size() const { return tables_.size() + configs_.size(); }
  const TableConfig& operator[](size_t t) const {
    return tables_.empty() ? configs_[t] : tables_[t].config();
  }

 private:
  std::span<const Table> tables_;
  std::span<const TableConfig> configs_;
};

/// Which key of a batch feeds each output. There is one output for each feature of each table, in order.
struct Wiring {
  struct Wire {
    uint32_t table;
    uint32_t key;
  };

  /// Wires `tables`, which are a store's from number `first_table` on. Throws std::invalid_argument for a
  /// feature that `keys` lacks or holds twice.
  Wiring(Configs tables, std::vector<std::string> keys, uint32_t first_table = 0);
  /// Wires only the `chosen` of a store's tables.
  Wiring(Configs tables, std::vector<std::string> keys, std::span<const uint32_t> chosen);

  std::vector<std::string> keys;
  std::vector<Wire> wires;

 private:
  void add(const TableConfig& config, uint32_t table,
           const std::unordered_map<std::string_view, uint32_t>& positions);
};

/// A matrix of floats with a gap between its rows.
struct Strided {
  const float* data = nullptr;
  size_t stride = 0;
};

/// One feature's read of one table.
struct Output {
  uint32_t table = 0;
  uint32_t dim = 0;
  uint32_t bag_count = 0;
  uint32_t id_count = 0;
  Bags bags{};
  bool mean = false;
  Format format = Format::kFp32;
  size_t offset = 0;    ///< Of its first vector among the values.
  size_t stride = 0;    ///< From one of its vectors to the next.
  size_t first_id = 0;  ///< Within the batch.
  const Id* ids = nullptr;
  const float* weights = nullptr;
  /// How many occurrences each id stands for, where a trainer has deduplicated them; null for one.
  const uint32_t* repeats = nullptr;

  /// Unseen ids read as their initial values, and a gradient is kept.
  bool trains = false;

  // The rest is a Lookup's.
  Row* rows = nullptr;
  bool found = false;                 ///< `rows` is filled in,
  uint64_t erasures = 0;              ///< as of this count of the table's.
  std::optional<uint64_t> version{};  ///< Of the table when it was pooled, if all rows were looked for then.
};

/// Some bags of one output: the unit of parallel work. Narrow outputs go together, so that threads do not
/// write to the same cache lines.
struct Tile {
  uint32_t first_output;
  uint32_t end_output;
  uint32_t first_bag;
  uint32_t end_bag;
};

/// Its outputs point into the batch.
class Layout {
 public:
  /// Pooled: a matrix of `samples()` rows in which the outputs lie side by side. Otherwise each id is a bag
  /// of its own, and one output follows another.
  Layout(Configs tables, const Wiring& wiring, const Batch& batch, bool pooled);

  /// Lays the vectors of `outputs` one after another, each output from the start of a cache line.
  explicit Layout(std::vector<Output> outputs);

  /// Each output's part of a gradient that has the shape of the pooled values.
  std::vector<Strided> split(Strided pooled) const;

  bool pooled() const { return pooled_; }
  /// Where the vectors and their gradients are; null for the host.
  Device* device() const { return device_; }
  uint32_t samples() const { return shape_ ? shape_->samples() : 0; }
  size_t width() const { return width_; }
  size_t floats() const { return floats_; }
  size_t batch_ids() const { return batch_ids_; }
  /// The ids of all outputs.
  size_t ids() const { return ids_; }
  size_t work() const { return work_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Tile>& tiles() const { return tiles_; }

  /// Calls `body(o, first_bag, end_bag)` in parallel, for all bags of all outputs.
  template <typename Body>
  void for_each_tile(size_t work, const Body& body) const {
    parallel_for(tiles_.size(), work, [&](size_t t, int) {
      const Tile& tile = tiles_[t];
      for (uint32_t o = tile.first_output; o < tile.end_output; ++o) body(o, tile.first_bag, tile.end_bag);
    });
  }

  /// Writes the gradient of each of the batch's per-id weights. `rows_of(o)` says where the rows that output
  /// `o` read are; its bounds are ignored.
  void weight_gradients(std::span<const Strided> gradients, const std::function<BagRange(uint32_t)>& rows_of,
                        float* out) const;

 protected:
  std::vector<Output> outputs_;
  Device* device_ = nullptr;

 private:
  void place_vectors();
  void cut_tiles();

  std::optional<BatchShape> shape_;
  bool pooled_ = false;
  size_t batch_ids_ = 0;
  size_t ids_ = 0;
  size_t width_ = 0;
  size_t floats_ = 0;
  size_t work_ = 0;
  std::vector<Tile> tiles_;
};

/// The cost of reading or writing one vector, in units of about one cache miss.
inline size_t vector_cost(uint32_t dim) { return 1 + dim / 32; }

}  // namespace hashbag
