// What the parts of the `_engine` module share: a store that Python threads may share, and array plumbing.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <vector>

#include "hashbag/hashbag.h"

namespace hashbag::python {

namespace nb = nanobind;

template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
/// Reaches Python as a DLPack capsule.
using Capsule = nb::ndarray<>;

template <typename T>
std::span<const T> span_of(const Vector<T>& array) {
  return {array.data(), array.size()};
}

/// Hands `memory` to Python, which frees it with the last array that names it as its owner.
template <typename Memory>
nb::capsule owner_of(Memory memory) {
  auto held = std::make_unique<Memory>(std::move(memory));
  nb::capsule owner(held.get(), [](void* p) noexcept { delete static_cast<Memory*>(p); });
  held.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now
  return owner;
}

template <typename T>
Capsule capsule_of(T* data, std::initializer_list<size_t> shape, nb::handle owner) {
  return Capsule(data, shape, owner, {}, nb::dtype<T>(), nb::device::cpu::value);
}

/// Adopts torch's thread count and releases the GIL. Take a store's lock only inside it: a thread that holds
/// the lock never waits for the GIL.
class Working {
 public:
  Working() : threads_(torch_threads()) { set_num_threads(threads_); }

 private:
  static int torch_threads();

  int threads_;  // initialised first, while the GIL is held
  nb::gil_scoped_release released_;
};

struct SharedStore {
  template <typename... Args>
  explicit SharedStore(const Args&... args) : store(args...) {
    for (const Table& table : store.tables()) {
      if (table.config().memory.kind == Memory::Kind::kFile) process = getpid();
    }
  }

  /// A forked child shares the files, but has its own copy of what says where in them each row is.
  void check_process() const {
    if (process != 0 && process != getpid())
      reject<std::runtime_error>(
          "tables in files cannot be used in a forked process; load or export a copy for it");
  }

  template <typename Body>
  auto reading(const Body& body) const {
    check_process();
    const Working working;
    const std::shared_lock lock(mutex);
    return body(store);
  }

  template <typename Body>
  auto writing(const Body& body) {
    check_process();
    const Working working;
    const std::unique_lock lock(mutex);
    const std::unique_lock index_lock(index_mutex);
    return body(store);
  }

  /// For changes to the kept gradients alone.
  template <typename Body>
  auto with_gradients(const Body& body) {
    const Working working;
    const std::unique_lock lock(mutex);
    return body(store);
  }

  /// Reads rows of `from`, which is table t's weights or state.
  Capsule read(size_t t, const Vector<Id>& ids, const Matrix& from) const;

  /// Sets rows in all of `tables` or in none: their weights, or else their state in `optimizer`.
  void assign(const std::vector<uint32_t>& tables, Optimizer* optimizer, const std::vector<Vector<Id>>& ids,
              const std::vector<Rows>& rows, Assignment::Others others);

  Store store;
  pid_t process = 0;  ///< The one that may use it, if it has files.
  mutable std::shared_mutex mutex;
  /// Enough for finding rows, so that a prefetch goes on during an update. Writers take it after `mutex`.
  mutable std::shared_mutex index_mutex;
};

void bind_tables(nb::module_& m, nb::class_<SharedStore>& store);
void bind_lookups(nb::module_& m, nb::class_<SharedStore>& store);
void bind_optimizers(nb::module_& m, nb::class_<SharedStore>& store);
void bind_transfer(nb::class_<SharedStore>& store);
void bind_exchange(nb::module_& m, nb::class_<SharedStore>& store);
void bind_serving(nb::module_& m);
void bind_cuda(nb::module_& m, nb::class_<SharedStore>& store);

}  // namespace hashbag::python
