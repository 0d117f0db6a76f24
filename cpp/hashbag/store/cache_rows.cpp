// Moves rows between the cache's slots and their tables' matrices.
#include <algorithm>
#include <array>

#include "hashbag/cpu/parallel.h"
#include "hashbag/store/cache.h"

namespace hashbag {

MatrixView Cache::view(uint32_t tenant, const Matrix& matrix) const {
  size_t offset = 0;
  for (const Column& column : tenants_[tenant].states) {
    if (column.state.lock().get() == &matrix) offset = column.offset;
  }
  return {arena_.data() + offset, matrix.width(), matrix.format(), unit_ / value_bytes(matrix.format())};
}

void Cache::transfer(Tenant& tenant, std::span<const Row> rows, bool inwards) {
  // Small pieces on the host, so that threads wait for a disk together. A device wants few, large ones.
  constexpr size_t kMostRows = 8192;
  const SerialIf serial(device() != nullptr);
  const size_t slot_bytes = sizes_[tenant.size].units * unit_;
  const size_t piece =
      std::clamp<size_t>((device() != nullptr ? 1 << 24 : 1 << 15) / slot_bytes, 1, kMostRows);
  std::byte* const staging = staging_.fit(static_cast<size_t>(num_threads()) * piece * slot_bytes);
  const auto number = static_cast<uint32_t>(&tenant - tenants_.data());
  parallel_for((rows.size() + piece - 1) / piece, 8 * rows.size(), [&](size_t p, int worker) {
    const std::span some = rows.subspan(p * piece, std::min(piece, rows.size() - p * piece));
    std::array<Row, kMostRows> room;
    const std::span places = std::span(room).first(some.size());
    std::ranges::transform(some, places.begin(), [&](Row row) { return tenant.entries[row].place; });
    std::array<Row, kMostRows> homes;
    tenant.values->homes_.locate(some, homes.data());
    std::byte* const values = staging + static_cast<size_t>(worker) * piece * slot_bytes;
    const auto copy = [&](const Matrix& matrix) {
      if (inwards) {
        matrix.gather({homes.data(), some.size()}, values);
        put_rows(device(), view(number, matrix), places, values);
      } else {
        get_rows(device(), view(number, matrix), places, values);
        matrix.put({homes.data(), some.size()}, values);
      }
    };
    copy(tenant.values->weights());
    for (const Column& column : tenant.states) {
      if (const auto state = column.state.lock()) copy(*state);
    }
  });
}

void Cache::write_back(Tenant& tenant) {
  std::erase_if(tenant.leaving, [&](Row row) { return (tenant.entries[row].mark & kChanged) == 0; });
  if (tenant.leaving.empty()) return;
  Homes& homes = tenant.values->homes_;
  if (homes.shuffled()) {
    for (const Row row : tenant.leaving) homes.settle(row);
  }
  try {
    transfer(tenant, tenant.leaving, false);
  } catch (...) {
    for (size_t i = 0; homes.shuffled() && i < tenant.leaving.size(); ++i) homes.leave(tenant.leaving[i]);
    throw;
  }
  for (const Row row : tenant.leaving) tenant.entries[row].mark &= ~kChanged;
}

void Cache::flush(uint32_t tenant, std::span<const Row> rows) {
  const auto lock = hold();
  Tenant& own = tenants_[tenant];
  own.leaving.clear();
  for (const Row row : rows) {
    if (row < own.entries.size() && own.entries[row].place != kNoRow) own.leaving.push_back(row);
  }
  std::ranges::sort(own.leaving);
  own.leaving.erase(std::unique(own.leaving.begin(), own.leaving.end()), own.leaving.end());
  write_back(own);
}

void Cache::flush() {
  constexpr size_t kMostRows = size_t{1} << 16;
  const auto lock = hold();
  for (Tenant& tenant : tenants_) {
    tenant.leaving.clear();
    for (size_t row = 1; tenant.held > 0 && row < tenant.entries.size(); ++row) {
      if (tenant.entries[row].place != kNoRow) tenant.leaving.push_back(static_cast<Row>(row));
      if (tenant.leaving.size() < kMostRows && row + 1 < tenant.entries.size()) continue;
      write_back(tenant);
      tenant.leaving.clear();
    }
  }
}

}  // namespace hashbag
