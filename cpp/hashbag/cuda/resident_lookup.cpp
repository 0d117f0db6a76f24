// Resident lookups: their layout, their run and their backward pass.
#include <algorithm>
#include <map>

#include "hashbag/core/errors.h"
#include "hashbag/cuda/resident_state.h"

namespace hashbag::cuda {
namespace {

std::vector<uint32_t> starts_of(std::span<const int64_t> counts, std::span<const std::string> keys,
                                size_t ids) {
  std::vector<uint32_t> starts{0};
  for (const int64_t count : counts) {
    if (count < 0 || static_cast<size_t>(count) > ids - starts.back()) break;
    starts.push_back(starts.back() + static_cast<uint32_t>(count));
  }
  if (counts.size() != keys.size() || starts.size() != keys.size() + 1 || starts.back() != ids) {
    reject("features ", quote_all(keys), ": each needs a count of its ids, and those must add up to the ",
           ids, " ids that there are");
  }
  return starts;
}

const ResidentLookup::Found& for_backward(const std::shared_ptr<ResidentLookup::Found>& found,
                                          size_t gradients) {
  if (!found) reject("this lookup has not run, or was not made for a backward pass");
  if (gradients != found->readings.size())
    reject("there are ", gradients, " gradients for ", found->readings.size(), " outputs");
  return *found;
}

}  // namespace

ResidentLookup::ResidentLookup(std::span<const Table> tables, const Wiring& wiring, const Batch& batch,
                               LookupOptions options, std::optional<std::span<const int64_t>> ids_per_key)
    : batch_(batch), options_(options), keys_(wiring.keys), samples_(count_samples(batch, keys_)) {
  if (ids_per_key) key_starts_ = starts_of(*ids_per_key, keys_, batch_ids());
  for (const Wiring::Wire& wire : wiring.wires) width_ += tables[wire.table].dim();
  std::vector<uint32_t> readers(keys_.size());
  std::map<std::pair<uint32_t, uint32_t>, size_t> shared;  // by layer and dimension
  for (const Wiring::Wire& wire : wiring.wires) {
    const uint32_t dim = tables[wire.table].dim();
    Output output{wire.table, wire.key, dim, samples_, floats_, pooled() ? width_ : dim};
    layers_.push_back(readers[wire.key]++);
    if (by_position()) {
      output.bag_count = static_cast<uint32_t>(batch_ids());
      output.offset = shared.try_emplace({layers_.back(), dim}, floats_).first->second;
    } else if (!pooled()) {
      output.bag_count = key_starts_[wire.key + 1] - key_starts_[wire.key];
    }
    if (output.offset == floats_) floats_ += pooled() ? dim : whole_lines(size_t{output.bag_count} * dim);
    outputs_.push_back(output);
  }
  if (pooled()) floats_ = samples_ * width_;
}

ResidentLookup::~ResidentLookup() = default;

std::vector<Strided> ResidentLookup::split(Strided pooled) const {
  std::vector<Strided> parts;
  parts.reserve(outputs_.size());
  for (const Output& output : outputs_)
    parts.push_back({samples_ > 0 && pooled.data ? pooled.data + output.offset : nullptr, pooled.stride});
  return parts;
}

void Resident::run(ResidentLookup& lookup, float* out) {
  State& s = *state_;
  const Call call(s.gpu, &s.pinned);
  s.begin(call);
  Uploads kept(call), passing(call);
  const Batch& given = lookup.batch_;
  const bool keeps = lookup.options_.for_backward;
  const auto ids = static_cast<uint32_t>(given.ids.size()), keys = static_cast<uint32_t>(lookup.keys_.size());
  const uint32_t bags = keys * lookup.samples_;
  auto* const offsets = kept.add_unset<uint32_t>(size_t{bags} + 1);
  const BatchView batch{.offsets = offsets,
                        .sound = kept.add_unset<uint32_t>(1),
                        .ids = given.ids.data(),
                        .weights = lookup.pooled() && given.weights ? given.weights->data() : nullptr,
                        .id_count = ids,
                        .keys = keys,
                        .samples = lookup.samples_,
                        .layers = lookup.layers_.empty() ? 0 : std::ranges::max(lookup.layers_) + 1,
                        .pooled = lookup.pooled(),
                        .by_position = lookup.by_position()};
  Row* const rows = kept.add_unset<Row>(size_t{batch.layers} * ids);
  Id* const kept_ids = keeps ? kept.add_unset<Id>(ids) : nullptr;
  float* const kept_weights = keeps && batch.weights ? kept.add_unset<float>(ids) : nullptr;

  auto found = std::make_shared<ResidentLookup::Found>();
  found->batch = batch;
  if (keeps) {
    found->batch.ids = kept_ids;
    found->batch.weights = kept_weights;
  }
  std::vector<PoolTask> tasks;
  std::vector<Wire> wires;
  std::vector<uint32_t> readers(size_t{batch.layers} * keys, kNoTable);
  const std::vector<uint32_t>& starts = lookup.key_starts_;
  for (const ResidentLookup::Output& output : lookup.outputs_) {
    const Table& table = s.store.table(output.table);
    if (!holds(output.table)) reject("table \"", table.config().name, "\" is not resident on this GPU");
    const uint32_t layer = lookup.layers_[tasks.size()];
    const uint32_t known = starts.empty() ? 0 : starts[output.key + 1] - starts[output.key];
    const auto& reading = found->readings.emplace_back(ResidentLookup::Found::Reading{
        .table = output.table,
        .layer = layer,
        .place = size_t{layer} * keys + output.key,
        .mean = lookup.pooled() && table.config().pooling == Pooling::kMean,
        .trains = lookup.options_.training && !table.frozen(),
        .version = table.version(),
        .load = starts.empty() ? Mirror::Load{ids, ids / keys} : Mirror::Load{known, known}});
    const uint32_t first = lookup.pooled() || starts.empty() ? 0 : starts[output.key];
    tasks.push_back({.first_bag = first,
                     .end_bag = first + output.bag_count,
                     .origin = first,
                     .mean = reading.mean,
                     .reads_initial = reading.trains,
                     .ids = found->batch.ids,
                     .rows = rows + size_t{layer} * ids,
                     .weights = found->batch.weights,
                     .out = output.bag_count > 0 ? out + output.offset : nullptr,
                     .stride = output.stride});
    wires.push_back({output.table, output.key});
    readers[reading.place] = output.table;
    found->tasks.most_bags = std::max(found->tasks.most_bags, output.bag_count);
    found->tasks.widest = std::max(found->tasks.widest, output.dim);
  }
  const Description description{kept.add(tasks),     passing.add(wires), static_cast<uint32_t>(tasks.size()),
                                passing.add(starts), given.is_offsets,   s.mailbox->key_list(lookup.keys_),
                                s.mailbox->fault()};
  const uint32_t* const tables_of_keys = passing.add(readers);
  found->tasks.tasks = description.tasks;
  found->tasks.count = description.outputs;

  const Lengths lengths = std::visit(
      [&](auto values) {
        return Lengths{values.data(), sizeof(values[0]) == sizeof(int64_t), given.is_offsets};
      },
      given.lengths);
  read_lengths(call.stream(), lengths, bags, offsets);
  with_workspace(call, scan, offsets, bags + 1);
  describe(call.stream(), batch, s.views.get(), description);
  find_rows(call.stream(), batch, s.views.get(), tables_of_keys, rows, kept_ids, kept_weights);
  pool(call.stream(), found->tasks);
  found->memory = kept.release();
  if (keeps) lookup.found_ = std::move(found);
}

void Resident::backward(const ResidentLookup& lookup, std::span<const Strided> gradients,
                        const std::shared_ptr<const void>& owner) {
  State& s = *state_;
  const Call call(s.gpu, &s.pinned);
  s.begin(call);
  const ResidentLookup::Found& found = for_backward(lookup.found_, gradients.size());
  KeptGradients::Pass pass{lookup.found_, owner, owner != nullptr, {}};
  for (size_t o = 0; o < gradients.size(); ++o) {
    const Table& table = s.store.table(found.readings[o].table);
    const bool reached = gradients[o].data != nullptr || lookup.outputs_[o].bag_count == 0;
    pass.parts.push_back({found.readings[o].trains && !table.frozen() && reached, gradients[o]});
    if (pass.parts[o].kept) require_optimizer(table);
  }
  if (std::ranges::none_of(pass.parts, &KeptGradients::Pass::Part::kept)) return;
  if (!pass.borrowed) {
    const Buffer<float> copy = call.allocate<float>(lookup.floats());
    std::vector<Flow> flows(gradients.size());
    for (size_t o = 0; o < flows.size(); ++o) {
      const ResidentLookup::Output& output = lookup.outputs_[o];
      if (!pass.parts[o].kept || output.bag_count == 0) continue;
      flows[o] = {gradients[o].data, gradients[o].stride, copy.get() + output.offset, output.stride};
      pass.parts[o].gradient = {flows[o].to, output.stride};
    }
    pack(call.stream(), found.tasks, call.upload(flows).get(), nullptr);
    pass.owner = copy;
  }
  if (call.capturing()) s.pinned.push_back(lookup.found_);
  s.kept.add(std::move(pass));
}

void Resident::weight_gradients(const ResidentLookup& lookup, std::span<const Strided> gradients,
                                float* out) {
  State& s = *state_;
  const Call call(s.gpu, &s.pinned);
  const ResidentLookup::Found& found = for_backward(lookup.found_, gradients.size());
  for (const auto& reading : found.readings) require_unchanged(s.store.table(reading.table), reading.version);
  if (call.capturing()) s.pinned.push_back(lookup.found_);
  call.clear(out, lookup.batch_ids() * sizeof(float));
  for (uint32_t layer = 0; layer < found.batch.layers; ++layer) {
    std::vector<Flow> flows(gradients.size());
    for (size_t o = 0; o < flows.size(); ++o) {
      if (found.readings[o].layer == layer) flows[o] = {gradients[o].data, gradients[o].stride, out};
    }
    add_weight_gradients(call.stream(), found.tasks, call.upload(flows).get());
  }
}

}  // namespace hashbag::cuda
