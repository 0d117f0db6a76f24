// The kernels of resident tables, and what they keep on the device. As in kernels.h, pointers are to device
// memory and functions only queue work. Tables go by their numbers in the store.
#pragma once

#include "hashbag/core/hyperparameters.h"
#include "hashbag/cuda/kernels.h"

namespace hashbag::cuda {

inline constexpr uint32_t kNoTable = 0x7FFFFFFF;

/// A place in an index with linear probing, which is at most half full. It is free while its row is kNoRow.
struct alignas(16) Slot {
  Id id;
  Row row;
};

/// What the host tells the device of a table. Kernels read it from a fixed address, so that a captured graph
/// follows the table's growth.
struct TableView {
  MatrixView weights;
  InitialValues initial;
  int64_t hash_size;  ///< Zero for a table with an index.
  Slot* slots;
  uint64_t slot_count;
  uint64_t salt;
  // New ids take rows as in Table::add: the free ones from the last back, and then the unused ones.
  const Row* free;
  uint32_t free_count;
  Row first_unused;
  // Counts of new ids are since the index was sent.
  uint32_t room;
  uint32_t allowed;   ///< By max_rows.
  Id* new_ids;        ///< In the order of their rows.
  uint32_t* changed;  ///< A bit for each row.
};

/// What the device has done to a table since its index was sent.
struct Tally {
  uint32_t added;
  uint32_t steps;
};

/// One optimizer's state for one table, at a fixed address likewise.
struct StateView {
  MatrixView matrix;
  int64_t step;  ///< The latest.
};

/// An error that the device has found. It lies in host memory, where the host sees it without waiting.
struct Fault {
  // NOLINTNEXTLINE(performance-enum-size): one word, written last
  enum Kind : uint32_t { kNone, kLength, kOffset, kTotal, kIdsOfKey, kFull, kNoRoom };

  Kind kind;
  uint32_t key_list;
  uint32_t subject;  ///< A key or a table.
  uint32_t found;
  uint32_t expected;
};

/// Adds distinct ids that the index lacks. It skips free slots among `from`.
void fill_index(cudaStream_t stream, const TableView& table, const Slot* from, size_t count);

// Lookups.

/// A checked batch. A key that feeds several tables does so in as many layers, each with a place for every id
/// of the batch, so that the host knows all sizes without knowing the keys'.
struct BatchView {
  const uint32_t* offsets;  ///< Of all bags of all keys.
  uint32_t* sound;          ///< Otherwise the offsets mean nothing.
  const Id* ids;
  const float* weights;
  uint32_t id_count;
  uint32_t keys;
  uint32_t samples;
  uint32_t layers;
  bool pooled;
  bool by_position;
};

struct Lengths {
  const void* values;
  bool are_wide;
  bool are_offsets;
};

/// Writes `bags + 1` lengths for `scan`. One that is unsound saturates the sums from there on.
void read_lengths(cudaStream_t stream, Lengths given, uint32_t bags, uint32_t* lengths);

struct Wire {
  uint32_t table;
  uint32_t key;
};

/// What turns the host's PoolTasks into whole ones.
struct Description {
  PoolTask* tasks;
  const Wire* wires;
  uint32_t outputs;
  const uint32_t* key_starts;  ///< As the caller states them, or null.
  bool from_offsets;
  uint32_t key_list;
  Fault* fault;
};

/// Checks the batch, and gives each task its table and its bags.
void describe(cudaStream_t stream, BatchView batch, const TableView* tables, Description description);

/// Finds the rows of each layer. `readers` has a table or kNoTable for each key of each layer. It also copies
/// the ids and weights to those of `kept_ids` and `kept_weights` that are given.
void find_rows(cudaStream_t stream, BatchView batch, const TableView* tables, const uint32_t* readers,
               Row* rows, Id* kept_ids, float* kept_weights);

// Steps.

/// The kept gradient of one key of one layer.
struct Source {
  uint32_t table = kNoTable;
  bool mean = false;
  float scale = 1;
  const float* gradient = nullptr;
  size_t stride = 0;
};

/// A step's working memory. Its occurrences are all the places of all its batches' layers. Of those with one
/// table and id the first is their leader, and entries are in the order of their leaders.
struct PlanView {
  uint32_t occurrences;
  uint64_t salt;
  const TableView* tables;
  // Zeros at first.
  uint32_t* cancelled;
  uint32_t* added;   ///< By table.
  uint32_t* claims;  ///< Twice `occurrences`.
  // By occurrence.
  Entry* subjects;
  Share* shares;
  uint32_t* leaders;
  uint32_t* numbers;
  uint32_t* ranks;  ///< The leaders before it; one more, so that the last is the count of entries.
  // The same, stably sorted by leader.
  uint32_t* sorted_leaders;
  uint32_t* sorted_numbers;
  Share* sorted_shares;
  // By entry. Until `commit`, a new id's row is its rank among the step's new ids of its table.
  Entry* entries;
  uint32_t* starts;
};

/// Fills in the occurrences from `first` on.
void list_occurrences(cudaStream_t stream, const PlanView& plan, uint32_t first, BatchView batch,
                      const Source* sources);
/// Leaves `ranks` for `scan`, and `leaders` and `numbers` for `sort_pairs`.
void elect_leaders(cudaStream_t stream, const PlanView& plan);
void make_entries(cudaStream_t stream, const PlanView& plan);

/// One table's part in a step.
struct Order {
  StateView* state = nullptr;  ///< Null if it has none.
  Hyperparameters settings{};
  float clipped = 1;
};

struct Commit {
  const Order* orders;
  uint32_t tables;
  Algorithm algorithm;
  bool counts_steps;  ///< Otherwise the orders do.
  Tally* tallies;
  Target* targets;
  uint32_t* added_so_far;  ///< In host memory, by table.
  Fault* fault;
};

/// Inserts the new ids and writes the targets, or else, if the step is cancelled, leaves no entries.
void commit(cudaStream_t stream, const PlanView& plan, const Commit& step);

// CUB's. With a null `workspace` each only sets `bytes`.

/// An exclusive sum that saturates, in place.
void scan(cudaStream_t stream, void* workspace, size_t& bytes, uint32_t* values, uint32_t count);
void sort_pairs(cudaStream_t stream, void* workspace, size_t& bytes, const PlanView& plan);

}  // namespace hashbag::cuda
