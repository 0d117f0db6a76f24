#include "hashbag/store/gradients.h"

#include "hashbag/core/errors.h"

namespace hashbag {

void TableGradient::add(Contribution contribution) {
  if (scale != 1.0F) {  // clipped before this backward pass: only what came before is scaled
    for (Contribution& earlier : contributions) earlier.scale *= scale;
    scale = 1.0F;
  }
  present = true;
  ids += contribution.output->id_count;
  if (contribution.output->id_count > 0) contributions.push_back(std::move(contribution));
}

void TableGradient::clear() {
  contributions.clear();
  ids = 0;
  scale = 1.0F;
  present = overflowed = false;
}

void TableGradient::bring_to(Device& device) {
  for (Contribution& part : contributions) {
    if (part.device != nullptr) continue;
    const auto values = upload(device, part.values, size_t{part.output->bag_count} * part.output->dim);
    part.owner = std::make_shared<std::pair<decltype(part.owner), decltype(values)>>(part.owner, values);
    part.values = values.get();
    part.device = &device;
  }
}

PackedGradient::PackedGradient(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)), slices_(layout_->outputs().size()), device_(layout_->device()) {
  const std::vector<Output>& outputs = layout_->outputs();
  for (size_t o = 0; o < outputs.size(); ++o) {
    if (o > 0 && outputs[o].table != outputs[o - 1].table) floats_ = whole_lines(floats_);
    slices_[o].start = floats_;
    floats_ += size_t{outputs[o].bag_count} * outputs[o].dim;
  }
  const size_t room = std::max<size_t>(floats_, 1);
  if (device_ != nullptr) on_device_ = device_->allocate(room * sizeof(float), false);
  values_ = device_ != nullptr ? reinterpret_cast<float*>(on_device_.get()) : on_host_.fit(room);
}

void PackedGradient::fill(std::span<const Table> tables, std::span<const Strided> gradients) {
  const std::vector<Output>& outputs = layout_->outputs();
  for (size_t o = 0; o < outputs.size(); ++o) {
    const Output& output = outputs[o];
    const Table& table = tables[output.table];
    slices_[o].filled =
        output.trains && !table.frozen() && (gradients[o].data != nullptr || output.bag_count == 0);
    if (slices_[o].filled) require_optimizer(table);
  }
  if (device_ != nullptr) {
    for (size_t o = 0; o < outputs.size(); ++o) {
      const Output& output = outputs[o];
      if (!slices_[o].filled || output.bag_count == 0) continue;
      if (tables[output.table].device() != device_)
        reject<std::runtime_error>("table \"", tables[output.table].config().name,
                                   "\" moved between a lookup and its backward pass");
      slices_[o].overflowed =
          !device_->pack(gradients[o].data, gradients[o].stride, output.dim, output.bag_count, values(o));
    }
    return;
  }
  layout_->for_each_tile(floats_ / 32, [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    if (!slices_[o].filled) return;
    const uint32_t dim = outputs[o].dim;
    const Strided from = gradients[o];
    float* to = values(o) + size_t{first_bag} * dim;
    if (!kernels().pack(from.data + first_bag * from.stride, from.stride, dim, end_bag - first_bag, to)) {
      __atomic_store_n(&slices_[o].overflowed, true, __ATOMIC_RELAXED);
    }
  });
}

void require_optimizer(const Table& table) {
  if (table.has_optimizer()) return;
  reject<std::runtime_error>(
      "table \"", table.config().name, "\" is being trained but has no optimizer: torch's optimizers ",
      "never change a table. Make one from hashbag.optim, or freeze the table with requires_grad_(False)");
}

void check_step_size(const Table& table, size_t ids) {
  if (ids > kMaxBatch) {
    reject("table \"", table.config().name, "\": one step can take at most ", kMaxBatch,
           " ids, but the gradients since the last would cover ", ids);
  }
}

void keep_gradients(std::span<const Table> tables, const std::shared_ptr<PackedGradient>& gradient,
                    std::span<TableGradient> kept) {
  const std::vector<Output>& outputs = gradient->layout().outputs();
  size_t table_ids = 0;
  size_t table_outputs = 0;
  for (size_t o = 0; o < outputs.size(); ++o) {
    const Output& output = outputs[o];
    if (o > 0 && output.table != outputs[o - 1].table) table_ids = table_outputs = 0;
    if (!gradient->filled(o)) continue;
    table_ids += output.id_count;
    check_step_size(tables[output.table], kept[output.table].ids + table_ids);
    std::vector<Contribution>& contributions = kept[output.table].contributions;
    const size_t needed = contributions.size() + ++table_outputs;
    if (needed > contributions.capacity()) contributions.reserve(2 * needed);
  }
  for (size_t o = 0; o < outputs.size(); ++o) {
    if (!gradient->filled(o)) continue;
    kept[outputs[o].table].add(PackedGradient::contribution(gradient, o));
    kept[outputs[o].table].overflowed |= gradient->overflowed(o);
  }
}

}  // namespace hashbag
