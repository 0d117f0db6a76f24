#include "hashbag/store/gradients.h"

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

/// The caller's gradient is copied, since it may share memory with a parameter's, which gradient scaling
/// rewrites. The copy also makes each table's slice contiguous, which keeps it in cache during the update.
struct Copy {
  std::shared_ptr<const Lookup> lookup;
  Scratch<float> values;
};

void check_can_train(const Table& table, size_t ids) {
  const std::string& name = table.config().name;
  if (!table.has_optimizer()) {
    reject<std::runtime_error>("table \"", name,
                               "\" is being trained but has no optimizer: torch's optimizers ",
                               "never change a table. Make one from hashbag.optim, or freeze the table with ",
                               "requires_grad_(False)");
  }
  if (ids > kMaxBatch) {
    reject("table \"", name, "\": one step can take at most ", kMaxBatch,
           " ids, but the gradients since the last ", "would cover ", ids);
  }
}

}  // namespace

void TableGradient::clear() {
  contributions.clear();
  ids = 0;
  scale = 1.0F;
  present = overflowed = false;
}

void keep_gradients(std::span<const Table> tables, const std::shared_ptr<const Lookup>& lookup,
                    std::span<const Strided> gradients, std::span<TableGradient> kept) {
  lookup->check_gradients(gradients);
  const std::vector<Lookup::Output>& outputs = lookup->outputs();
  std::vector<char> trains(outputs.size());
  for (size_t o = 0; o < outputs.size(); ++o) {
    trains[o] = static_cast<char>(outputs[o].trains && !tables[outputs[o].table].frozen() &&
                                  (gradients[o].data != nullptr || outputs[o].bag_count == 0));
  }

  std::vector<size_t> starts(outputs.size());
  size_t floats = 0;
  size_t table_ids = 0;
  size_t table_outputs = 0;
  for (size_t o = 0; o < outputs.size(); ++o) {
    const Lookup::Output& output = outputs[o];
    if (o > 0 && output.table != outputs[o - 1].table) table_ids = table_outputs = 0;
    if (!trains[o]) continue;
    table_ids += output.id_count;
    check_can_train(tables[output.table], kept[output.table].ids + table_ids);
    std::vector<Contribution>& contributions = kept[output.table].contributions;
    const size_t needed = contributions.size() + ++table_outputs;
    if (needed > contributions.capacity()) contributions.reserve(2 * needed);
    starts[o] = floats;
    floats += whole_lines(size_t{output.bag_count} * output.dim);
  }

  const auto copy = std::make_shared<Copy>(Copy{lookup, Scratch<float>(floats)});
  const std::vector<Lookup::Tile>& tiles = lookup->tiles();
  parallel_for(tiles.size(), floats / 32, [&](size_t t, int) {
    const auto [first_output, end_output, first_bag, end_bag] = tiles[t];
    for (uint32_t o = first_output; o < end_output; ++o) {
      if (!trains[o]) continue;
      const uint32_t dim = outputs[o].dim;
      const Strided from = gradients[o];
      float* to = &copy->values[starts[o] + size_t{first_bag} * dim];
      if (!kernels().pack(from.data + first_bag * from.stride, from.stride, dim, end_bag - first_bag, to)) {
        __atomic_store_n(&kept[outputs[o].table].overflowed, true, __ATOMIC_RELAXED);
      }
    }
  });

  for (size_t o = 0; o < outputs.size(); ++o) {
    if (!trains[o]) continue;
    TableGradient& gradient = kept[outputs[o].table];
    if (gradient.scale != 1.0F) {  // clipped before this backward pass: only what came before is scaled
      for (Contribution& earlier : gradient.contributions) earlier.scale *= gradient.scale;
      gradient.scale = 1.0F;
    }
    gradient.present = true;
    gradient.ids += outputs[o].id_count;
    if (outputs[o].id_count > 0)
      gradient.contributions.push_back({copy, &outputs[o], &copy->values[starts[o]]});
  }
}

}  // namespace hashbag
