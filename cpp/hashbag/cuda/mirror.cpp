#include "hashbag/cuda/mirror.h"

#include <algorithm>
#include <bit>

#include "hashbag/core/errors.h"

namespace hashbag::cuda {
namespace {

/// How many steps' ids a table keeps room for, and the most memory that it sets aside on a mere bound.
constexpr uint64_t kStepsAhead = 4, kMostSlackBytes = 16 << 20;

size_t capacity_of(const Table& table) { return std::min<size_t>(table.weights().capacity(), kMaxRows + 1); }
size_t words_for(size_t rows) { return (rows + 31) / 32; }

}  // namespace

bool Mirror::index_is_stale() const {
  return erasures_ != table_.erasures() || index_edits_ != table_.index_edits_;
}

bool Mirror::stale() const {
  bool stale = index_is_stale() || arrays_.view.weights.data != table_.weights().view().data;
  table_.values().for_each_state([&](const std::shared_ptr<Matrix>& state) {
    stale |= state->capacity() < arrays_.capacity ||
             std::ranges::none_of(
                 states_,
                 [&](const State& known) {
                   return known.matrix.lock() == state && known.sent == state->view().data;
                 });
  });
  return stale;
}

void Mirror::push(const Call& call) {
  if (index_is_stale()) return send_index(call);
  send_states(call, arrays_.capacity);
  send_view(call, arrays_);
}

void Mirror::send_view(const Call& call, Arrays arrays) {
  arrays.view.weights = table_.weights().view();
  call.send(places_.view, &arrays.view, sizeof(TableView));
  arrays_ = std::move(arrays);
}

void Mirror::send_states(const Call& call, size_t capacity) {
  std::erase_if(states_, [](const State& state) { return state.matrix.expired(); });
  table_.values().for_each_state([&](const std::shared_ptr<Matrix>& matrix) {
    matrix->reserve(capacity);
    auto state = std::ranges::find(states_, matrix, [](const State& known) { return known.matrix.lock(); });
    if (state == states_.end()) state = states_.insert(state, {matrix, call.allocate<StateView>(1, true)});
    const MatrixView view = matrix->view();
    call.send(&state->view->matrix, &view, sizeof(view));
    state->sent = view.data;
  });
}

void Mirror::send_index(const Call& call) {
  if (has_stepped_) {
    reject<std::logic_error>("table \"", table_.config().name,
                             "\" was changed on the host without first pulling the GPU's steps");
  }
  send_states(call, capacity_of(table_));
  const uint64_t limit = table_.config().row_limit();
  Arrays empty;
  empty.free = call.upload(table_.free_.data(), table_.free_rows());
  empty.view.initial = table_.initial();
  empty.view.hash_size = table_.config().hash_size.value_or(0);
  empty.view.salt = table_.index_.view().salt;
  empty.view.free = empty.free.get();
  empty.view.free_count = static_cast<uint32_t>(table_.free_rows());
  empty.view.first_unused = static_cast<Row>(table_.weights().rows());
  empty.view.allowed = static_cast<uint32_t>(limit - std::min<uint64_t>(limit, table_.size()));
  Arrays next = resized(call, empty);

  constexpr size_t kChunk = size_t{1} << 18;
  std::vector<Slot> chunk;
  const auto flush = [&] {
    fill_index(call.stream(), next.view, call.upload(chunk).get(), chunk.size());
    chunk.clear();
  };
  table_.index_.for_each([&](Id id, Row row) {
    chunk.push_back({id, row});
    if (chunk.size() == kChunk) flush();
  });
  flush();

  send_view(call, std::move(next));
  call.clear(places_.tally, sizeof(Tally));
  __atomic_store_n(places_.added_so_far, 0, __ATOMIC_RELAXED);
  erasures_ = table_.erasures();
  index_edits_ = table_.index_edits_;
  size_sent_ = table_.size();
  pulled_ = {};
  most_added_ = 0;
}

Mirror::Arrays Mirror::resized(const Call& call, const Arrays& old) const {
  Arrays next = old;
  TableView& view = next.view;
  next.capacity = capacity_of(table_);
  next.changed = call.allocate<uint32_t>(words_for(next.capacity), true);
  view.changed = next.changed.get();
  call.copy(view.changed, old.view.changed, words_for(old.capacity) * sizeof(uint32_t));
  if (view.hash_size != 0) return next;

  view.room = static_cast<uint32_t>(view.free_count + next.capacity - view.first_unused);
  next.new_ids = call.allocate<Id>(view.room, true);
  view.new_ids = next.new_ids.get();
  call.copy(view.new_ids, old.view.new_ids, old.view.room * sizeof(Id));
  view.slot_count = 2 * next.capacity;
  next.slots = call.allocate<Slot>(view.slot_count, true);
  view.slots = next.slots.get();
  fill_index(call.stream(), view, old.view.slots, old.view.slot_count);
  return next;
}

void Mirror::pull(const Call& call, Tally tally) {
  if (tally.steps == pulled_.steps) {
    has_stepped_ = false;
    return;
  }
  if (index_is_stale()) {
    reject<std::logic_error>("table \"", table_.config().name,
                             "\" was changed on the host without the GPU being told");
  }
  constexpr size_t kAhead = 16;
  const std::vector<Id> ids =
      call.download(arrays_.view.new_ids + pulled_.added, tally.added - pulled_.added);
  for (size_t i = 0; i < ids.size(); ++i) {
    table_.index_.prefetch(ids[std::min(i + kAhead, ids.size() - 1)]);
    table_.add(ids[i], kMaxRows);
    index_edits_ = table_.index_edits_;  // so that a lack of memory leaves the rest for the next pull
    ++pulled_.added;
    ++table_.totals_.admitted;
  }
  const size_t rows = table_.weights().rows();
  table_.values().for_each_state([&](const std::shared_ptr<Matrix>& state) { state->grow(rows); });
  const std::vector<uint32_t> words =
      call.download(arrays_.view.changed, table_.changes_ ? words_for(rows) : 0);
  for (size_t w = 0; w < words.size(); ++w) {
    for (uint32_t rest = words[w]; rest != 0; rest &= rest - 1) {
      const auto row = static_cast<Row>(32 * w + static_cast<size_t>(std::countr_zero(rest)));
      table_.changes_->note_changed({&row, 1});
    }
  }
  call.clear(arrays_.view.changed, words_for(rows) * sizeof(uint32_t));
  table_.steps_ += tally.steps - pulled_.steps;
  if (!has_stepped_) table_.touch();  // the steps were a graph's
  pulled_ = tally;
  most_added_ = tally.added;
  has_stepped_ = false;
}

uint64_t Mirror::slack(Load load) const {
  const uint64_t cheap = kMostSlackBytes / table_.weights().row_bytes();
  return std::max(kStepsAhead * load.likely, std::min(kStepsAhead * load.most, cheap));
}

bool Mirror::prepare(const Call& call, Load load) {
  const TableView& view = arrays_.view;
  if (view.hash_size != 0 || view.room >= view.allowed) return false;
  const uint64_t reserve = table_.config().reserve;
  if (call.capturing()) {
    if (reserve > 0) return false;
    reject<std::runtime_error>("table \"", table_.config().name,
                               "\" may have to grow, so its step cannot be captured in a CUDA graph. Reserve "
                               "room with num_embeddings");
  }
  const uint64_t added = __atomic_load_n(places_.added_so_far, __ATOMIC_RELAXED);
  most_added_ = std::max(most_added_, added);
  if (most_added_ + load.most <= view.room) return false;
  if (reserve == 0 || outgrown_ || size_sent_ + added > reserve) return true;
  // A reserve may be too low. Room for a few more steps lets the host learn of that before one is cancelled.
  if (added + slack(load) / 2 > view.room) grow_ahead(call, added + slack(load));
  return false;
}

void Mirror::fit(const Call& call, Tally tally, uint32_t more, Load load) {
  const uint64_t needed = uint64_t{tally.added} + more;
  most_added_ = tally.added;
  if (arrays_.view.hash_size != 0 || needed > arrays_.view.allowed) return;
  if (needed + slack(load) / 2 > arrays_.view.room) grow_ahead(call, needed + slack(load));
  grow(call, needed);
}

void Mirror::grow(const Call& call, uint64_t room) {
  const TableView& view = arrays_.view;
  room = std::min<uint64_t>(room, view.allowed);
  if (room <= view.room) return;
  table_.touch();  // earlier lookups point into the old matrix
  table_.weights().reserve(arrays_.capacity + (room - view.room));
  send_states(call, capacity_of(table_));
  send_view(call, resized(call, arrays_));
  cramped_ = false;
}

void Mirror::grow_ahead(const Call& call, uint64_t room) {
  try {
    if (!cramped_) grow(call, room);
  } catch (const std::bad_alloc&) {
    cramped_ = true;
    push(call);  // some matrices may have moved
  }
}

void Mirror::note_step(Load load) {
  most_added_ += load.most;
  has_stepped_ = true;
  table_.touch();
}

StateView* Mirror::view_of(const Matrix& state) const {
  const auto at =
      std::ranges::find(states_, &state, [](const State& known) { return known.matrix.lock().get(); });
  if (at == states_.end()) reject("table \"", table_.config().name, "\": the optimizer is of another store");
  return at->view.get();
}

size_t Mirror::bytes() const {
  const TableView& view = arrays_.view;
  return view.slot_count * sizeof(Slot) + view.room * sizeof(Id) + view.free_count * sizeof(Row) +
         words_for(arrays_.capacity) * sizeof(uint32_t);
}

}  // namespace hashbag::cuda
