// One lookup in sharded tables, on the trainer's side: what to ask of each owner, how to merge their replies,
// and how to turn the outputs' gradient into the slots'. It depends on the batch alone, so any thread can
// make it early.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/exchange/messages.h"
#include "hashbag/exchange/parcels.h"
#include "hashbag/exchange/placement.h"
#include "hashbag/exchange/router.h"
#include "hashbag/store/gradients.h"

namespace hashbag {

class Route : public Layout {
 public:
  /// `tables` are this rank's shards, and must outlive it; only their configurations are read here.
  Route(std::span<const Table> tables, const Wiring& wiring, const Batch& batch, bool pooled,
        Exchange exchange, Ranks ranks);

  const std::vector<TableRoute>& tables() const { return routes_; }
  /// How many of a table's slots `rank` owns.
  uint32_t slots(const TableRoute& route, uint32_t rank) const;

  /// Writes the counted segments that `rank` owns, and their contents.
  void write_request(uint32_t rank, Writer& writer) const;
  /// A table's share of the requests and replies that travel.
  size_t remote_bytes(const TableRoute& route) const;

  /// Room for all owners' replies.
  SharedParcels new_replies() const { return std::make_shared<const Parcels>(reply_sizes_, ranks_.self); }

  /// Returns the outputs' values. `weight_gradients` needs the replies again.
  Scratch<float> merge(const Parcels& replies, bool training);

  /// Needs the rows exchange.
  void weight_gradients(const Parcels& replies, std::span<const Strided> gradients, float* out) const;

  /// Turns a packed gradient of the outputs into that of their sums: it divides the means', and zeroes what
  /// was not filled in a table that has some.
  void unpool_means(const PackedGradient& gradient) const;

  /// Writes the gradient of the slots that `rank` owns, from one that has passed `unpool_means`.
  void write_gradient(const TableRoute& route, uint32_t rank, const PackedGradient& gradient,
                      float* out) const;
  /// Writes for each of those slots whether a filled output reads it.
  void write_mask(const TableRoute& route, uint32_t rank, const PackedGradient& gradient, uint8_t* out) const;

  size_t first_output(const TableRoute& route) const {
    return static_cast<size_t>(route.outputs.data() - outputs_.data());
  }

 private:
  /// Where an output's bags and ids begin among its table's.
  struct Start {
    uint32_t route;
    uint32_t bag;
    uint32_t id;
  };

  void list_tables();
  void make_room();
  void address_slots();
  uint32_t shard_of(const TableRoute& route, uint32_t rank) const;
  Segment segment(const TableRoute& route, uint32_t rank) const;
  BagRange bags_of_slots(const TableRoute& route, uint32_t rank) const;
  BagRange sums_of(const Parcels& replies, uint32_t o) const;

  std::span<const Table> tables_;
  Ranks ranks_;
  std::vector<TableRoute> routes_;
  std::vector<Start> starts_;
  std::vector<size_t> reply_sizes_;
  Scratch<Id> ids_;
  Scratch<uint32_t> numbers_;
  Scratch<float> weights_;
};

}  // namespace hashbag
