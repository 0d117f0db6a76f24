// The device's copy of one table's index, and what keeps it and the host's in step.
#pragma once

#include "hashbag/cuda/gpu.h"
#include "hashbag/cuda/resident_kernels.h"
#include "hashbag/store/table.h"

namespace hashbag::cuda {

class Mirror {
 public:
  /// The table's places in the arrays that kernels take.
  struct Places {
    TableView* view;
    Tally* tally;
    uint32_t* added_so_far;
  };

  /// How many ids a step has for the table.
  struct Load {
    uint64_t most = 0;
    uint64_t likely = 0;
  };

  Mirror(Table& table, Places places) : table_(table), places_(places) {}

  /// Whether the host has changed anything that the device was told.
  bool stale() const;
  void push(const Call& call);
  /// `tally` is the device's, with no step under way.
  void pull(const Call& call, Tally tally);

  /// Makes such room as it can without waiting. Returns whether the step must wait and call `fit`.
  bool prepare(const Call& call, Load load);
  /// Makes room for `more` new ids after those of `tally`.
  void fit(const Call& call, Tally tally, uint32_t more, Load load);
  void note_step(Load load);
  void distrust_reserve() { outgrown_ = true; }

  bool has_stepped() const { return has_stepped_; }
  StateView* view_of(const Matrix& state) const;
  size_t bytes() const;

 private:
  struct State {
    std::weak_ptr<Matrix> matrix;
    Buffer<StateView> view;
    const void* sent = nullptr;
  };

  /// The device's arrays, and the view of them that it was sent.
  struct Arrays {
    TableView view{};
    size_t capacity = 0;
    Buffer<Slot> slots;
    Buffer<Row> free;
    Buffer<Id> new_ids;
    Buffer<uint32_t> changed;
  };

  bool index_is_stale() const;
  void send_index(const Call& call);
  Arrays resized(const Call& call, const Arrays& old) const;
  void send_view(const Call& call, Arrays arrays);
  void send_states(const Call& call, size_t capacity);
  void grow(const Call& call, uint64_t room);
  /// For room that the step does not need, and so goes without if memory is short.
  void grow_ahead(const Call& call, uint64_t room);
  uint64_t slack(Load load) const;

  Table& table_;
  Places places_;
  Arrays arrays_;
  std::vector<State> states_;
  // The host's index, when it last matched.
  uint64_t erasures_ = UINT64_MAX;
  uint64_t index_edits_ = 0;
  size_t size_sent_ = 0;
  Tally pulled_{};
  uint64_t most_added_ = 0;
  bool has_stepped_ = false;
  bool outgrown_ = false;
  bool cramped_ = false;
};

}  // namespace hashbag::cuda
