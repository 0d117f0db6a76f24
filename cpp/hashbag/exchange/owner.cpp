#include "hashbag/exchange/owner.h"

#include <algorithm>

namespace hashbag {
namespace {

/// An output without the ids of the bags that no gradient reached.
struct Masked {
  Masked(const Output& whole, std::span<const uint8_t> mask, std::shared_ptr<const void> values)
      : output(whole), owner(std::move(values)), offsets(1) {
    for (uint32_t bag = 0; bag < whole.bag_count; ++bag) {
      for (uint32_t i = whole.bags.begin(bag); mask[bag] != 0 && i < whole.bags.begin(bag + 1); ++i) {
        ids.push_back(whole.ids[i]);
        rows.push_back(whole.rows[i]);
        if (whole.weights != nullptr) weights.push_back(whole.weights[i]);
        if (whole.repeats != nullptr) repeats.push_back(whole.repeats[i]);
      }
      offsets.push_back(static_cast<uint32_t>(ids.size()));
    }
    output.id_count = offsets.back();
    output.bags = {offsets.data()};
    output.ids = ids.data();
    output.rows = rows.data();
    output.weights = whole.weights != nullptr ? weights.data() : nullptr;
    output.repeats = whole.repeats != nullptr ? repeats.data() : nullptr;
  }

  Output output;
  std::shared_ptr<const void> owner;
  std::vector<uint32_t> offsets;
  std::vector<Id> ids;
  std::vector<Row> rows;
  std::vector<float> weights;
  std::vector<uint32_t> repeats;
};

}  // namespace

Owner::Owner(Store& shards, Ranks ranks, std::optional<ScheduleOptions> schedule)
    : shards_(shards), ranks_(ranks), agenda_(shards, schedule), requests_(ranks.trainers) {}

Owner::Request& Owner::request(uint32_t trainer, Ticket ticket) {
  const auto at = requests_.at(trainer).find(ticket);
  if (at == requests_[trainer].end())
    reject<std::runtime_error>("rank ", trainer, " names a lookup that it never sent");
  return at->second;
}

void Owner::release(uint32_t trainer, Ticket ticket) {
  if (const auto gone = requests_[trainer].extract(ticket)) agenda_.release(*gone.mapped().job);
}

void Owner::receive(const SharedParcels& requests, bool training) {
  for (uint32_t trainer = 0; trainer < ranks_.trainers; ++trainer) {
    if (requests->of(trainer).empty()) continue;
    Reader reader(requests->of(trainer));
    for (const Ticket ticket : reader.take_counted<Ticket>()) release(trainer, ticket);
    const Ticket ticket = reader.take<Ticket>();
    release(trainer, ticket);  // it comes again if a table was frozen or thawed meanwhile
    std::vector<Output> outputs;
    for (const Segment& segment : reader.take_counted<Segment>()) {
      Output& output = outputs.emplace_back(Output{.table = segment.table,
                                                   .dim = shards_.table(segment.table).dim(),
                                                   .bag_count = segment.bags,
                                                   .id_count = segment.ids,
                                                   .format = shards_.table(segment.table).config().format,
                                                   .ids = reader.take<Id>(segment.ids).data(),
                                                   .trains = segment.frozen == 0});
      output.bags = segment.has_offsets ? Bags{reader.take<uint32_t>(size_t{segment.bags} + 1).data()}
                                        : Bags{nullptr, segment.ids / segment.bags};
      if (segment.has_weights) output.weights = reader.take<float>(segment.ids).data();
      if (segment.has_repeats) output.repeats = reader.take<uint32_t>(segment.ids).data();
    }
    const auto job = std::make_shared<Job>(std::move(outputs), requests);
    requests_[trainer][ticket] = {job};
    agenda_.expect(job, training);
  }
}

SharedParcels Owner::serve(std::span<const Wish> wishes, bool training, SharedParcels replies) {
  std::vector<size_t> sizes(ranks_.count());
  for (uint32_t trainer = 0; trainer < wishes.size(); ++trainer)
    sizes[trainer] = request(trainer, wishes[trainer].ticket).job->lookup()->floats() * sizeof(float);
  auto parcels = std::make_shared<const Parcels>(std::move(sizes), ranks_.self, std::move(replies));
  std::vector<Agenda::Serving> servings;
  for (uint32_t trainer = 0; trainer < wishes.size(); ++trainer) {
    Request& served = request(trainer, wishes[trainer].ticket);
    if (served.turn != 0) reject<std::runtime_error>("rank ", trainer, " asks for one lookup twice");
    served.turn = ++turns_;
    servings.push_back({served.job.get(), wishes[trainer].for_backward,
                        reinterpret_cast<float*>(parcels->of(trainer).data())});
  }
  agenda_.serve(servings, training);
  return parcels;
}

Contribution Owner::read_gradient(Request& request, const Delivery& delivery, Reader& reader,
                                  const SharedParcels& parcels) {
  if (delivery.kind == Delivery::Kind::kKept) return request.kept.at({delivery.pass, delivery.table});
  Job& job = *request.job;
  const auto o = job.output_of(delivery.table);
  if (!o) reject<std::runtime_error>("a gradient came for a table that its lookup did not read");
  const Output& output = job.output(*o);
  const bool masked = delivery.kind == Delivery::Kind::kMasked;
  const std::span<const uint8_t> mask = reader.take<uint8_t>(masked ? output.bag_count : 0);
  const float* values = reader.take<float>(size_t{output.bag_count} * output.dim, kLineBytes).data();
  if (const auto planned = masked ? std::nullopt : job.meet_expectation(*o, values)) return *planned;

  const auto both =
      std::make_shared<std::pair<SharedParcels, std::shared_ptr<const Lookup>>>(parcels, job.lookup());
  if (!masked) return {both, &output, values};
  const auto reached = std::make_shared<const Masked>(output, mask, both);
  return {reached, &reached->output, values};
}

// The order of a gradient's parts decides the order of summation, so it must not depend
// on when a request was sent.
Owner::Asked Owner::take_gradients(const SharedParcels& gradients, bool keep) {
  std::vector<std::pair<uint64_t, Contribution>> parts;
  Asked asked;
  for (uint32_t trainer = 0; trainer < ranks_.trainers; ++trainer) {
    Reader reader(gradients->of(trainer));
    const Asked given{reader.take_counted<uint32_t>(), reader.take_counted<Hyperparameters>()};
    if (trainer == 0) asked = given;
    // So that all owners' clocks advance, also where no id came.
    for (const uint32_t t : reader.take_counted<uint32_t>()) shards_.gradient(t).present = true;
    for (const Delivery& delivery : reader.take_counted<Delivery>()) {
      Request& from = request(trainer, delivery.ticket);
      Contribution part = read_gradient(from, delivery, reader, gradients);
      if (keep) from.kept.insert_or_assign({delivery.pass, delivery.table}, part);
      part.scale = delivery.scale / static_cast<float>(ranks_.trainers);
      parts.emplace_back(from.turn, std::move(part));
      agenda_.note_gradient(*from.job, delivery.table);
    }
  }
  std::ranges::stable_sort(parts, {}, [](const auto& part) { return part.first; });
  for (auto& [turn, part] : parts) shards_.gradient(part.output->table).add(std::move(part));

  // Plans that were made early count on a scale of 1.
  for (const uint32_t t : asked.tables) {
    TableGradient& gradient = shards_.gradient(t);
    check_step_size(shards_.table(t), gradient.ids);
    std::vector<Contribution>& all = gradient.contributions;
    if (all.empty() ||
        std::ranges::adjacent_find(all, std::not_equal_to(), &Contribution::scale) != all.end())
      continue;
    gradient.scale = all.front().scale;
    for (Contribution& part : all) part.scale = 1.0F;
  }
  return asked;
}

double Owner::squared_norm(const SharedParcels& gradients) {
  const auto [tables, settings] = take_gradients(gradients, true);
  std::vector<float> scales(shards_.tables().size());
  for (size_t i = 0; i < tables.size(); ++i)
    scales.at(tables[i]) = static_cast<float>(settings[i].gradient_scale);
  agenda_.plan(tables);
  const double squares = shards_.squared_gradient_norm(scales);
  for (const uint32_t t : tables) shards_.gradient(t).clear();
  return squares;
}

std::vector<uint64_t> Owner::begin_step(const SharedParcels& gradients, Optimizer& optimizer) {
  stepped_ = optimizer.tables();
  step_.emplace(agenda_.begin_step(optimizer, take_gradients(gradients, false).settings));
  std::vector<uint64_t> rows;
  rows.reserve(stepped_.size());
  for (const uint32_t t : stepped_) rows.push_back(shards_.table(t).size());
  return rows;
}

void Owner::finish_step(bool apply) {
  if (apply && step_) agenda_.finish_step(std::move(*step_), stepped_);
  step_.reset();
  for (const uint32_t t : stepped_) shards_.drop_gradient(t);
  if (!apply) return;
  std::vector<bool> used_up(shards_.tables().size());
  for (const uint32_t t : stepped_) used_up[t] = true;
  for (auto& by_ticket : requests_) {
    for (auto& [ticket, held] : by_ticket)
      std::erase_if(held.kept, [&](const auto& entry) { return used_up[entry.first.second]; });
  }
}

}  // namespace hashbag
