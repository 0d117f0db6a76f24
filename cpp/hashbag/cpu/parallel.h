// The one parallel loop. It runs on OpenMP, so that inside PyTorch it shares torch's threads.
#pragma once

#include <cstddef>

namespace hashbag {

/// Sets how many threads the calling thread's loops use. Zero, the default, leaves it to OpenMP.
void set_num_threads(int threads);
int num_threads();

/// Keeps all OpenMP code that this thread calls on this thread. A background thread's own team would fight
/// the main one for the cores.
void run_serially();

/// While it lives, and if asked to, keeps this thread's loops on this thread. A Device's calls need that.
class SerialIf {
 public:
  explicit SerialIf(bool serial);
  SerialIf(const SerialIf&) = delete;
  ~SerialIf();

 private:
  bool before_;
};

namespace detail {
using TaskFunction = void (*)(const void* body, size_t task, int worker);
void run_tasks(size_t tasks, TaskFunction function, const void* body);
}  // namespace detail

/// Calls `body(task, worker)` for each task in [0, tasks), where `worker` < num_threads() tells the threads
/// apart. `work` estimates the whole loop in ids handled; a small loop stays on the caller's thread.
/// If bodies throw, one of the exceptions is rethrown once all threads have stopped. The loop itself never
/// throws.
template <typename Body>
void parallel_for(size_t tasks, size_t work, const Body& body) {
  constexpr size_t kLeastParallelWork = 1024;
  if (tasks < 2 || work < kLeastParallelWork || num_threads() == 1) {
    for (size_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  detail::run_tasks(
      tasks, [](const void* f, size_t task, int worker) { (*static_cast<const Body*>(f))(task, worker); },
      &body);
}

/// Calls `body(begin, end)` over pieces of [0, count), each of at most `grain` items.
template <typename Body>
void parallel_ranges(size_t count, size_t grain, const Body& body) {
  parallel_for((count + grain - 1) / grain, count, [&](size_t task, int) {
    const size_t begin = task * grain;
    body(begin, count - begin < grain ? count : begin + grain);
  });
}

}  // namespace hashbag
