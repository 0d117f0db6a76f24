// The gradients that backward passes have left with resident tables, and their grouping by id for a step.
#pragma once

#include "hashbag/cuda/found.h"
#include "hashbag/cuda/uploads.h"

namespace hashbag::cuda {

class KeptGradients {
 public:
  /// What one backward pass gave.
  struct Pass {
    struct Part {
      bool kept = false;
      Strided gradient{};
      float scale = 1;
    };

    std::shared_ptr<const ResidentLookup::Found> found;
    std::shared_ptr<const void> owner;
    bool borrowed;
    std::vector<Part> parts;  ///< By output.
  };

  /// As in TableGradient.
  struct OfTable {
    bool present = false;
    float scale = 1;
    Mirror::Load load{};
  };

  /// Says which tables take part, by their numbers.
  using Chosen = std::vector<bool>;

  explicit KeptGradients(size_t tables) : tables_(tables) {}

  const OfTable& operator[](size_t t) const { return tables_.at(t); }

  /// Throws with nothing changed.
  void add(Pass pass);
  void drop(size_t t);
  void scale(float scale);
  /// Keeps alive the memory of ours that a captured step reads.
  void pin(Pinned& pinned) const;

  /// Waits.
  bool overflowed(const Call& call, const Chosen& chosen) const;

  /// Queues all up to `make_entries`, in memory that `uploads` holds.
  PlanView plan(const Call& call, Uploads& uploads, const Chosen& chosen, const TableView* views) const;

 private:
  static bool takes_part(const Pass& pass, size_t o, const Chosen& chosen) {
    return pass.parts[o].kept && chosen[pass.found->readings[o].table];
  }

  std::vector<Pass> passes_;
  std::vector<OfTable> tables_;
};

}  // namespace hashbag::cuda
