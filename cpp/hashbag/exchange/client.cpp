#include "hashbag/exchange/client.h"

#include <algorithm>

namespace hashbag {

Order::~Order() {
  if (!releases_) return;
  const std::scoped_lock lock(releases_->mutex);
  try {
    releases_->tickets.push_back(ticket_);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the owners merely keep its request
  }
}

Client::Client(const Store& shards, Ranks ranks, Exchange exchange)
    : shards_(shards),
      ranks_(ranks),
      exchange_(exchange),
      shares_(shards.tables().size()),
      bytes_(shares_.size()) {}

std::shared_ptr<Order> Client::route(const Wiring& wiring, const Batch& batch, bool pooled,
                                     bool needs_rows) const {
  return std::make_shared<Order>(shards_.tables(), wiring, batch, pooled,
                                 needs_rows ? Exchange::kRows : exchange_, ranks_);
}

std::vector<bool> Client::frozen(const Order& order) const {
  std::vector<bool> flags;
  flags.reserve(order.tables().size());
  for (const TableRoute& route : order.tables()) flags.push_back(shards_.table(route.table).frozen());
  return flags;
}

Client::Dispatch Client::dispatch(std::shared_ptr<Order> order, std::shared_ptr<Order> next) {
  std::vector<Ticket> releases;
  {
    const std::scoped_lock lock(releases_->mutex);
    releases = releases_->tickets;
  }
  Dispatch result{std::move(order), std::move(next)};
  if (!result.order->releases_ || result.order->frozen_ != frozen(*result.order))
    result.now = pack_request(*result.order, releases);
  if (result.next && !result.next->releases_)
    result.ahead = pack_request(*result.next, result.now ? std::span<const Ticket>() : releases);
  if (result.now || result.ahead) result.releases = releases.size();
  return result;
}

SharedParcels Client::pack_request(Order& order, std::span<const Ticket> releases) {
  if (order.ticket_ == 0) order.ticket_ = ++tickets_;
  return pack(ranks_.count(), ranks_.self, [&](uint32_t rank, Writer& writer) {
    writer.put_counted(releases);
    writer.put(order.ticket_);
    order.write_request(rank, writer);
  });
}

void Client::confirm(const Dispatch& dispatch) {
  for (Order* told : {dispatch.order.get(), dispatch.ahead ? dispatch.next.get() : nullptr}) {
    if (told == nullptr) continue;
    told->releases_ = releases_;
    told->frozen_ = frozen(*told);
  }
  for (const TableRoute& route : dispatch.order->tables())
    bytes_[route.table] += dispatch.order->remote_bytes(route);
  const std::scoped_lock lock(releases_->mutex);
  std::vector<Ticket>& tickets = releases_->tickets;
  tickets.erase(tickets.begin(), tickets.begin() + static_cast<ptrdiff_t>(dispatch.releases));
}

void Client::backward(const std::shared_ptr<const Order>& order, std::span<const Strided> gradients) {
  const auto gradient = std::make_shared<PackedGradient>(order);
  gradient->fill(shards_.tables(), gradients);
  order->unpool_means(*gradient);
  const auto pass = std::make_shared<const Pass>(Pass{order, gradient, ++passes_});
  for (const TableRoute& route : order->tables()) {
    size_t filled = 0;
    bool overflowed = false;
    for (size_t o = order->first_output(route), end = o + route.outputs.size(); o < end; ++o) {
      filled += gradient->filled(o) ? 1 : 0;
      overflowed |= gradient->overflowed(o);
    }
    const auto kind = filled == route.outputs.size() ? Delivery::Kind::kWhole : Delivery::Kind::kMasked;
    if (filled > 0) shares_[route.table].push_back({pass, &route, kind, overflowed});
  }
}

bool Client::has_gradient(std::span<const uint32_t> tables) const {
  return std::ranges::any_of(tables, [&](uint32_t t) { return !shares_.at(t).empty(); });
}

bool Client::overflowed(std::span<const uint32_t> tables) const {
  return std::ranges::any_of(
      tables, [&](uint32_t t) { return std::ranges::any_of(shares_.at(t), &Share::overflowed); });
}

void Client::drop_gradients(std::span<const uint32_t> tables) {
  for (const uint32_t t : tables) shares_.at(t).clear();
}

void Client::scale_gradients(std::span<const uint32_t> tables, float scale) {
  for (const uint32_t t : tables) {
    for (Share& share : shares_.at(t)) share.scale *= scale;
  }
}

SharedParcels Client::pack_gradients(std::span<const uint32_t> tables,
                                     std::span<const Hyperparameters> settings) {
  if (settings.size() != tables.size())
    reject("there are ", settings.size(), " parameter groups for ", tables.size(), " tables");
  std::vector<const Share*> shares;
  std::vector<uint32_t> reached;
  for (size_t i = 0; i < tables.size(); ++i) {
    const Table& table = shards_.table(tables[i]);
    settings[i].validate(table.config().name);
    size_t ids = 0;
    for (const Share& share : shares_[tables[i]]) ids += shares.emplace_back(&share)->route->id_count;
    check_step_size(table, ids);
    if (!shares_[tables[i]].empty()) reached.push_back(tables[i]);
  }

  struct Destination {
    const Share* share;
    uint32_t rank;
    uint8_t* mask;
    float* vectors;
  };
  std::vector<Destination> destinations;
  size_t work = 0;
  SharedParcels parcels = pack(ranks_.count(), ranks_.self, [&](uint32_t rank, Writer& writer) {
    const auto slots = [=](const Share* share) { return share->pass->order->slots(*share->route, rank); };
    writer.put_counted(ranks_.self == 0 ? tables : tables.first(0));
    writer.put_counted(ranks_.self == 0 ? settings : settings.first(0));
    writer.put_counted<uint32_t>(reached);
    writer.put<uint64_t>(static_cast<uint64_t>(std::ranges::count_if(shares, slots)));
    for (const Share* share : shares) {
      if (slots(share) == 0) continue;
      writer.put(Delivery{share->pass->order->ticket(), share->pass->number, share->route->table,
                          share->scale, share->kind});
    }
    for (const Share* share : shares) {
      if (slots(share) == 0 || share->kind == Delivery::Kind::kKept) continue;
      const uint32_t dim = share->route->outputs.front().dim;
      uint8_t* mask =
          share->kind == Delivery::Kind::kMasked ? writer.reserve<uint8_t>(slots(share)) : nullptr;
      auto* vectors = writer.reserve<float>(size_t{slots(share)} * dim, kLineBytes);
      if (vectors == nullptr) continue;
      destinations.push_back({share, rank, mask, vectors});
      work += slots(share) * vector_cost(dim);
    }
  });
  // A table's owners one after another, while its gradient is in cache.
  std::ranges::stable_sort(destinations, {}, [](const Destination& to) { return to.share->route->table; });
  parallel_for(destinations.size(), work, [&](size_t d, int) {
    const auto [share, rank, mask, vectors] = destinations[d];
    const Pass& pass = *share->pass;
    if (mask != nullptr) pass.order->write_mask(*share->route, rank, *pass.gradient, mask);
    pass.order->write_gradient(*share->route, rank, *pass.gradient, vectors);
  });
  return parcels;
}

void Client::confirm_gradients(std::span<const uint32_t> tables, bool kept) {
  for (const uint32_t t : tables) {
    for (Share& share : shares_.at(t)) {
      for (uint32_t rank = 0; share.kind != Delivery::Kind::kKept && rank < ranks_.count(); ++rank) {
        if (rank != ranks_.self)
          bytes_[t] += share.pass->order->slots(*share.route, rank) * sizeof(float) * shards_.table(t).dim();
      }
      if (kept) share.kind = Delivery::Kind::kKept;
    }
  }
}

}  // namespace hashbag
