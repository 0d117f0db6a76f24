#include "hashbag/exchange/route.h"

#include <algorithm>

namespace hashbag {

Route::Route(std::span<const Table> tables, const Wiring& wiring, const Batch& batch, bool pooled,
             Exchange exchange, Ranks ranks)
    : Layout(tables, wiring, batch, pooled), tables_(tables), ranks_(ranks), reply_sizes_(ranks.count()) {
  list_tables();
  make_room();
  std::vector<Router> routers(static_cast<size_t>(num_threads()));
  parallel_for(routes_.size(), ids(), [&](size_t r, int worker) {
    routers[static_cast<size_t>(worker)].route(tables_[routes_[r].table].config(), exchange, routes_[r]);
  });
  address_slots();
  for (Output& output : outputs_) {  // the batch is the caller's
    output.ids = nullptr;
    output.weights = nullptr;
  }
}

void Route::list_tables() {
  starts_.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    if (routes_.empty() || routes_.back().table != output.table)
      routes_.push_back({.table = output.table, .outputs = {&output, 0}});
    TableRoute& route = routes_.back();
    if (size_t{route.id_count} + output.id_count > kMaxBatch ||
        size_t{route.bag_count} + output.bag_count > kMaxBatch) {
      reject("table \"", tables_[route.table].config().name, "\": a lookup in a sharded table takes at most ",
             kMaxBatch, " ids, and as many bags, over all of its features");
    }
    starts_.push_back({static_cast<uint32_t>(routes_.size() - 1), route.bag_count, route.id_count});
    route.outputs = {route.outputs.data(), route.outputs.size() + 1};
    route.id_count += output.id_count;
    route.bag_count += output.bag_count;
  }
}

void Route::make_room() {
  const bool weighted =
      std::ranges::any_of(outputs_, [](const Output& output) { return output.weights != nullptr; });
  const auto for_each_array = [&](const auto& body) {
    for (TableRoute& route : routes_) {
      const size_t shards = tables_[route.table].config().shards.count;
      body(route.first_slots, shards + 1);
      body(route.first_ids, shards + 1);
      body(route.starts, size_t{route.id_count} + 1);
      body(route.bags, route.id_count);
      body(route.merge_slots, route.id_count);
      body(route.merge_starts, size_t{route.bag_count} + 1);
    }
  };
  size_t numbers = 0;
  for_each_array([&](uint32_t* /*array*/, size_t size) { numbers += size; });
  uint32_t* next = numbers_.fit(numbers);
  for_each_array([&](uint32_t*& array, size_t size) { array = std::exchange(next, next + size); });

  ids_ = Scratch<Id>(ids());
  if (weighted) weights_ = Scratch<float>(2 * ids());
  size_t at = 0;
  for (TableRoute& route : routes_) {
    route.ids = ids_.data() + at;
    if (weighted) {
      route.weights = weights_.data() + 2 * at;
      route.member_weights = route.weights + route.id_count;
    }
    at += route.id_count;
  }
}

// Turns each of `merge_slots` into where its vector will lie among all the replies, in floats.
void Route::address_slots() {
  std::vector<size_t> places;  // by table and shard, within the owner's reply
  std::vector<size_t> first_places;
  for (const TableRoute& route : routes_) {
    const Shards shards = tables_[route.table].config().shards;
    first_places.push_back(places.size());
    for (uint32_t rank = shards.first_rank; rank < shards.first_rank + shards.count; ++rank) {
      places.push_back(reply_sizes_[rank]);
      reply_sizes_[rank] +=
          whole_lines(size_t{slots(route, rank)} * route.outputs.front().dim) * sizeof(float);
    }
  }
  const std::vector<size_t> replies = Parcels::offsets(reply_sizes_, ranks_.self);
  if (const size_t bytes = replies[ranks_.self] + reply_sizes_[ranks_.self];
      bytes / sizeof(float) > UINT32_MAX)
    reject("a lookup in sharded tables can fetch at most 16 GiB of vectors, but this one needs ", bytes,
           " bytes");

  std::vector<Scratch<uint32_t>> spares(static_cast<size_t>(num_threads()));
  parallel_for(routes_.size(), ids() / 8, [&](size_t r, int worker) {
    const TableRoute& route = routes_[r];
    const Shards shards = tables_[route.table].config().shards;
    const uint32_t dim = route.outputs.front().dim;
    const uint32_t all = route.first_slots[shards.count];
    uint32_t* const addresses = spares[static_cast<size_t>(worker)].fit(all);
    for (uint32_t s = 0; s < shards.count; ++s) {
      auto address = static_cast<uint32_t>((replies[shards.first_rank + s] + places[first_places[r] + s]) /
                                           sizeof(float));
      for (uint32_t slot = route.first_slots[s], end = route.first_slots[s + 1]; slot < end;
           ++slot, address += dim)
        addresses[slot] = address;
    }
    std::transform(route.merge_slots, route.merge_slots + (route.by_rows ? route.id_count : all),
                   route.merge_slots, [=](uint32_t slot) { return addresses[slot]; });
  });
}

uint32_t Route::shard_of(const TableRoute& route, uint32_t rank) const {
  return tables_[route.table].config().shards.of_rank(rank);
}

uint32_t Route::slots(const TableRoute& route, uint32_t rank) const {
  const uint32_t s = shard_of(route, rank);
  return s < tables_[route.table].config().shards.count ? route.first_slots[s + 1] - route.first_slots[s] : 0;
}

void Route::write_request(uint32_t rank, Writer& writer) const {
  std::vector<Segment> segments;
  for (const TableRoute& route : routes_) {
    if (slots(route, rank) > 0) segments.push_back(segment(route, rank));
  }
  writer.put_counted<Segment>(segments);
  for (const Segment& sent : segments) {
    const TableRoute& route = routes_[sent.table - routes_.front().table];
    const uint32_t s = shard_of(route, rank);
    const uint32_t first = route.first_ids[s];
    writer.put(route.ids + first, sent.ids);
    if (uint32_t* offsets = sent.has_offsets ? writer.reserve<uint32_t>(size_t{sent.bags} + 1) : nullptr) {
      const uint32_t* starts = route.starts + route.first_slots[s];
      std::transform(starts, starts + sent.bags + 1, offsets, [=](uint32_t start) { return start - first; });
    }
    if (sent.has_weights) writer.put(route.member_weights + first, sent.ids);
    if (uint32_t* repeats = sent.has_repeats ? writer.reserve<uint32_t>(sent.ids) : nullptr) {
      const uint32_t* starts = route.starts + route.first_slots[s];
      std::transform(starts + 1, starts + sent.ids + 1, starts, repeats, std::minus());
    }
  }
}

Segment Route::segment(const TableRoute& route, uint32_t rank) const {
  const uint32_t s = shard_of(route, rank);
  const uint32_t bags = slots(route, rank);
  const uint32_t ids = route.first_ids[s + 1] - route.first_ids[s];
  return {.table = route.table,
          .bags = bags,
          .ids = ids,
          .has_offsets = ids != bags && route.common_length == 0,
          .has_weights = !route.by_rows && route.weights != nullptr,
          .has_repeats = route.by_rows && tables_[route.table].config().counts_occurrences(),
          .frozen = tables_[route.table].frozen()};
}

size_t Route::remote_bytes(const TableRoute& route) const {
  size_t bytes = 0;
  for (uint32_t rank = 0; rank < ranks_.count(); ++rank) {
    if (rank == ranks_.self || slots(route, rank) == 0) continue;
    const Segment sent = segment(route, rank);
    bytes +=
        sent.ids * (sizeof(Id) + sent.has_weights * sizeof(float) + sent.has_repeats * sizeof(uint32_t)) +
        sent.bags * (sent.has_offsets * sizeof(uint32_t) + route.outputs.front().dim * sizeof(float));
  }
  return bytes;
}

BagRange Route::sums_of(const Parcels& replies, uint32_t o) const {
  const Output& output = outputs_[o];
  const Start start = starts_[o];
  const TableRoute& route = routes_[start.route];
  return {.table = reinterpret_cast<const float*>(replies.remote().data()),
          .pitch = 1,
          .dim = output.dim,
          .bags = route.by_rows ? output.bags : Bags{route.merge_starts + start.bag},
          .first_bag = 0,
          .end_bag = output.bag_count,
          .mean_over = output.mean ? &output.bags : nullptr,
          .rows = route.merge_slots + (route.by_rows ? start.id : 0),
          .weights = route.by_rows && route.weights != nullptr ? route.weights + start.id : nullptr};
}

Scratch<float> Route::merge(const Parcels& replies, bool training) {
  for (Output& output : outputs_) output.trains = training && !tables_[output.table].frozen();
  Scratch<float> values(floats());
  for_each_tile(work(), [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    BagRange range = sums_of(replies, o);
    range.first_bag = first_bag;
    range.end_bag = end_bag;
    kernels().pool(range, &values[outputs_[o].offset], outputs_[o].stride);
  });
  return values;
}

void Route::weight_gradients(const Parcels& replies, std::span<const Strided> gradients, float* out) const {
  if (!std::ranges::all_of(routes_, &TableRoute::by_rows))
    reject("the gradient of per-id weights needs the rows exchange");
  Layout::weight_gradients(gradients, [&](uint32_t o) { return sums_of(replies, o); }, out);
}

void Route::unpool_means(const PackedGradient& gradient) const {
  for_each_tile(floats() / 64, [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    const Output& output = outputs_[o];
    const size_t dim = output.dim;
    float* values = gradient.values(o) + first_bag * dim;
    if (!gradient.filled(o)) {
      if (routes_[starts_[o].route].outputs.size() > 1)
        std::fill_n(values, (end_bag - first_bag) * dim, 0.0F);
      return;
    }
    for (uint32_t bag = first_bag; output.mean && bag < end_bag; ++bag, values += dim) {
      const float share = 1.0F / static_cast<float>(std::max(output.bags.length_of(bag), 1U));
      for (size_t column = 0; column < dim; ++column) values[column] *= share;
    }
  });
}

BagRange Route::bags_of_slots(const TableRoute& route, uint32_t rank) const {
  const uint32_t dim = route.outputs.front().dim;
  const uint32_t first = route.first_slots[shard_of(route, rank)];
  return {.table = nullptr,
          .pitch = dim,
          .dim = dim,
          .bags = route.by_rows ? Bags{route.starts + first} : Bags{},
          .first_bag = 0,
          .end_bag = slots(route, rank),
          .rows = route.bags + (route.by_rows ? 0 : first),
          .weights = route.by_rows ? route.member_weights : nullptr};
}

// A slot's gradient is a pooled lookup too: in the table of the bags' gradients.
void Route::write_gradient(const TableRoute& route, uint32_t rank, const PackedGradient& gradient,
                           float* out) const {
  BagRange range = bags_of_slots(route, rank);
  range.table = gradient.values(first_output(route));
  kernels().pool(range, out, range.dim);
}

void Route::write_mask(const TableRoute& route, uint32_t rank, const PackedGradient& gradient,
                       uint8_t* out) const {
  std::vector<bool> reached;  // by bag
  for (size_t k = 0; k < route.outputs.size(); ++k)
    reached.resize(reached.size() + route.outputs[k].bag_count, gradient.filled(first_output(route) + k));
  const BagRange range = bags_of_slots(route, rank);
  for (uint32_t slot = 0; slot < range.end_bag; ++slot) {
    out[slot] = std::any_of(range.rows + range.bags.begin(slot), range.rows + range.bags.begin(slot + 1),
                            [&](uint32_t bag) { return reached[bag]; });
  }
}

}  // namespace hashbag
