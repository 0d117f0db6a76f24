#include "hashbag/cpu/parallel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace hashbag {
namespace {

thread_local int requested_threads = 0;
thread_local bool kept_serial = false;

/// A run of consecutive tasks. Each thread starts on its own, so that from one loop to the next it tends to
/// meet the same tables, and then helps with the others.
struct alignas(64) Share {
  std::atomic<size_t> next;
  size_t end;
};

constexpr size_t kMaxShares = 16;

}  // namespace

void set_num_threads(int threads) { requested_threads = std::max(threads, 0); }

SerialIf::SerialIf(bool serial) : before_(kept_serial) { kept_serial |= serial; }
SerialIf::~SerialIf() { kept_serial = before_; }

int num_threads() {
  if (kept_serial) return 1;
#ifdef _OPENMP
  return requested_threads > 0 ? requested_threads : omp_get_max_threads();
#else
  return 1;
#endif
}

void run_serially() {
#ifdef _OPENMP
  omp_set_num_threads(1);
#endif
}

void detail::run_tasks(size_t tasks, TaskFunction function, const void* body) {
  const int threads = num_threads();
  const size_t count = std::min(static_cast<size_t>(threads), kMaxShares);
  std::array<Share, kMaxShares> shares;
  for (size_t s = 0; s < count; ++s) {
    shares[s].next.store(tasks * s / count, std::memory_order_relaxed);
    shares[s].end = tasks * (s + 1) / count;
  }
  std::atomic<bool> failed = false;
  std::exception_ptr error;

  const auto work = [&](int worker) {
    try {
      for (size_t s = 0; s < count; ++s) {
        Share& share = shares[(static_cast<size_t>(worker) + s) % count];
        for (size_t task = share.next++; task < share.end; task = share.next++) function(body, task, worker);
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
#ifdef _OPENMP
  // Always the whole team, however few the tasks: libgomp ends and restarts threads when the size changes.
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  work(0);
#endif
  if (error) std::rethrow_exception(error);
}

}  // namespace hashbag
