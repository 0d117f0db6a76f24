// What a Resident holds.
#pragma once

#include "hashbag/cuda/kept.h"
#include "hashbag/cuda/mailbox.h"

namespace hashbag::cuda {

struct Resident::State {
  State(Store& of, Gpu& on) : store(of), gpu(on), mirrors(of.tables().size()), kept(mirrors.size()) {}

  /// Throws the device's error, if it has found one.
  void raise_fault();
  /// How a call that may be captured begins.
  void begin(const Call& call);
  void push(const Call& call);
  /// Returns the tables that had a gradient, and leaves it with them.
  std::vector<uint32_t> step(Optimizer& optimizer, std::span<const Hyperparameters> settings);
  /// Also for the replays of graphs, whose streams are unknown.
  void wait(const Call& call) const;

  Store& store;
  Gpu& gpu;
  // By table of the store.
  std::vector<std::unique_ptr<Mirror>> mirrors;
  Buffer<TableView> views;
  Buffer<Tally> tallies;
  KeptGradients kept;
  std::unique_ptr<Mailbox> mailbox;
  Pinned pinned;
  bool captured = false;
};

}  // namespace hashbag::cuda
