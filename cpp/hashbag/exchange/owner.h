// An owner's side of the exchange: it turns the trainers' messages into lookups and steps in its shards.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "hashbag/exchange/messages.h"
#include "hashbag/exchange/parcels.h"
#include "hashbag/exchange/placement.h"
#include "hashbag/store/agenda.h"

namespace hashbag {

class Owner {
 public:
  /// `shards` must outlive this. See Agenda for `schedule`.
  Owner(Store& shards, Ranks ranks, std::optional<ScheduleOptions> schedule);
  Owner(const Owner&) = delete;

  /// Takes requests, to be served now or later. A trainer's message may be empty.
  void receive(const SharedParcels& requests, bool training);

  struct Wish {
    Ticket ticket;
    bool for_backward;
  };
  /// Serves one request of each trainer. A trainer's reply to itself goes straight into its `replies`.
  SharedParcels serve(std::span<const Wish> wishes, bool training, SharedParcels replies);

  /// This rank's part of the squared norm of the gradients, which are averaged over the trainers.
  double squared_norm(const SharedParcels& gradients);

  /// Does all of a step that can fail. Returns how many rows each of the optimizer's tables would have here.
  std::vector<uint64_t> begin_step(const SharedParcels& gradients, Optimizer& optimizer);
  /// Applies or undoes it.
  void finish_step(bool apply);

  /// See Agenda.
  bool catch_up() { return !step_ && agenda_.catch_up(); }
  bool work() { return !step_ && agenda_.work(); }
  void settle(bool for_writing) { agenda_.settle(for_writing); }

 private:
  struct Request {
    std::shared_ptr<Job> job;
    uint64_t turn = 0;  ///< When it was served; 0 until then.
    /// What came for a norm, by backward pass and table.
    std::map<std::pair<uint32_t, uint32_t>, Contribution> kept{};
  };

  struct Asked {
    std::span<const uint32_t> tables;
    std::span<const Hyperparameters> settings;
  };

  Request& request(uint32_t trainer, Ticket ticket);
  void release(uint32_t trainer, Ticket ticket);
  Contribution read_gradient(Request& request, const Delivery& delivery, Reader& reader,
                             const SharedParcels& parcels);
  Asked take_gradients(const SharedParcels& gradients, bool keep);

  Store& shards_;
  Ranks ranks_;
  Agenda agenda_;
  std::vector<std::map<Ticket, Request>> requests_;  ///< By trainer.
  uint64_t turns_ = 0;
  std::optional<Step> step_;
  std::vector<uint32_t> stepped_;
};

}  // namespace hashbag
