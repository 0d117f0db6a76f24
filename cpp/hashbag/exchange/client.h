// A trainer's side of the exchange: it asks owners for lookups, and keeps gradients until a step sends them.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "hashbag/exchange/route.h"
#include "hashbag/store/optimizer.h"

namespace hashbag {

/// The tickets that the owners hold but nothing here needs any more. Any thread may add to them.
struct Releases {
  std::mutex mutex;
  std::vector<Ticket> tickets;
};

/// A route, and what the owners know of it. They keep their part for as long as this lives.
class Order : public Route {
 public:
  using Route::Route;
  Order(const Order&) = delete;
  ~Order();

  Ticket ticket() const { return ticket_; }

 private:
  friend class Client;

  Ticket ticket_ = 0;
  std::vector<bool> frozen_;            ///< By table of the route, as the owners were told.
  std::shared_ptr<Releases> releases_;  ///< Set once they have been told.
};

class Client {
 public:
  /// `shards` is this rank's store, and must outlive this. It says which tables are frozen or have an
  /// optimizer.
  Client(const Store& shards, Ranks ranks, Exchange exchange);

  /// Any thread may call this at any time.
  std::shared_ptr<Order> route(const Wiring& wiring, const Batch& batch, bool pooled, bool needs_rows) const;

  /// The requests that a lookup sends: its own, unless the owners have that already, and that of a later one.
  struct Dispatch {
    std::shared_ptr<Order> order;
    std::shared_ptr<Order> next;
    SharedParcels now{};
    SharedParcels ahead{};
    size_t releases = 0;
  };
  Dispatch dispatch(std::shared_ptr<Order> order, std::shared_ptr<Order> next);
  /// Call once it is certain that the requests will be sent.
  void confirm(const Dispatch& dispatch);

  /// Keeps a gradient, as Store::backward does.
  void backward(const std::shared_ptr<const Order>& order, std::span<const Strided> gradients);
  bool has_gradient(std::span<const uint32_t> tables) const;
  bool overflowed(std::span<const uint32_t> tables) const;
  void drop_gradients(std::span<const uint32_t> tables);
  void scale_gradients(std::span<const uint32_t> tables, float scale);

  /// The gradients of `tables`, with settings for each. Of a norm's settings only `gradient_scale` counts.
  SharedParcels pack_gradients(std::span<const uint32_t> tables, std::span<const Hyperparameters> settings);
  /// Call once it is certain that they will be sent. The owners keep what they are sent for a norm.
  void confirm_gradients(std::span<const uint32_t> tables, bool kept);

  /// What this trainer's lookups in a table have made travel, in either direction.
  uint64_t bytes(uint32_t table) const { return bytes_.at(table); }

 private:
  /// One backward pass.
  struct Pass {
    std::shared_ptr<const Order> order;
    std::shared_ptr<const PackedGradient> gradient;
    uint32_t number;
  };

  /// Its share of one table's gradient.
  struct Share {
    std::shared_ptr<const Pass> pass;
    const TableRoute* route;
    Delivery::Kind kind;
    bool overflowed;
    float scale = 1.0F;
  };

  SharedParcels pack_request(Order& order, std::span<const Ticket> releases);
  std::vector<bool> frozen(const Order& order) const;

  const Store& shards_;
  Ranks ranks_;
  Exchange exchange_;
  std::shared_ptr<Releases> releases_ = std::make_shared<Releases>();
  Ticket tickets_ = 0;
  uint32_t passes_ = 0;
  std::vector<std::vector<Share>> shares_;  ///< By table.
  std::vector<uint64_t> bytes_;
};

}  // namespace hashbag
