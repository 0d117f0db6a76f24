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

PackedGradient::PackedGradient(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)), slices_(layout_->outputs().size()) {
  const std::vector<Output>& outputs = layout_->outputs();
  for (size_t o = 0; o < outputs.size(); ++o) {
    if (o > 0 && outputs[o].table != outputs[o - 1].table) floats_ = whole_lines(floats_);
    slices_[o].start = floats_;
    floats_ += size_t{outputs[o].bag_count} * outputs[o].dim;
  }
  values_ = Scratch<float>(floats_);
}

void PackedGradient::fill(std::span<const Table> tables, std::span<const Strided> gradients) {
  const std::vector<Output>& outputs = layout_->outputs();
  for (size_t o = 0; o < outputs.size(); ++o) {
    const Output& output = outputs[o];
    const Table& table = tables[output.table];
    slices_[o].filled =
        output.trains && !table.frozen() && (gradients[o].data != nullptr || output.bag_count == 0);
    if (slices_[o].filled && !table.has_optimizer()) {
      reject<std::runtime_error>(
          "table \"", table.config().name, "\" is being trained but has no optimizer: torch's optimizers ",
          "never change a table. Make one from hashbag.optim, or freeze the table with ",
          "requires_grad_(False)");
    }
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
