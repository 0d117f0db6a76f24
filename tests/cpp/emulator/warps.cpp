#include "warps.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "emulator.h"
#include "hashbag/core/hash.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace hashbag::emulator {
namespace {

constexpr uint32_t kWarp = 32;
constexpr size_t kStackBytes = size_t{256} << 10;

[[noreturn]] void fail(const char* why) {
  std::fprintf(stderr, "emulated block %u: %s\n", blockIdx.x, why);
  std::abort();
}

/// A fiber runs one thread after another until one has to wait, so that most threads cost only a call.
struct Fiber {
  void* registers[5] = {};
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* fake_stack = nullptr;   ///< ASan's.
  ucontext_t* start = nullptr;  ///< Null once it has begun.
  uint32_t thread = 0;
  uint32_t received[kWarp] = {};
};

struct Warp {
  uint32_t masks[kWarp];  ///< What each lane waits for; zero if it does not wait.
  uint32_t values[kWarp];
  Fiber* fibers[kWarp];
};

struct Scheduler {
  uint64_t random = 0;
  const std::function<void()>* body = nullptr;
  std::vector<uint32_t> unstarted;
  std::vector<Warp> warps;
  std::vector<Fiber*> ready, idle;
  size_t waiting = 0;
  Fiber host;
  Fiber* running = &host;

  size_t below(size_t bound) { return static_cast<size_t>((mix64(random += kGolden) >> 32) * bound >> 32); }
  template <typename T>
  T take_any(std::vector<T>& from) {
    T* const items = from.data();
    const size_t at = below(from.size());
    const T taken = items[at];
    items[at] = items[from.size() - 1];
    from.pop_back();
    return taken;
  }
};

Scheduler& scheduler() {
  static auto* const only = new Scheduler;
  return *only;
}

// The compiler's own jumps make no system call, unlike swapcontext, and ASan does not take them for
// unwinding.
__attribute__((noinline, no_sanitize("address", "undefined"))) void jump(Fiber& to) {
  if (ucontext_t* const start = to.start) {
    to.start = nullptr;
    setcontext(start);
  }
  __builtin_longjmp(to.registers, 1);
}
__attribute__((noinline, no_sanitize("address", "undefined"))) void save_and_jump(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers) == 0) jump(to);
}

void arrive([[maybe_unused]] Fiber& fiber) {
#ifdef __SANITIZE_ADDRESS__
  Fiber& host = scheduler().host;
  const bool from_host = &fiber != &host;
  __sanitizer_finish_switch_fiber(fiber.fake_stack, from_host ? &host.stack : nullptr,
                                  from_host ? &host.stack_bytes : nullptr);
#endif
}

/// Every switch is to or from the host's fiber.
void switch_to(Fiber& to) {
  Fiber& from = *std::exchange(scheduler().running, &to);
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&from.fake_stack, to.stack, to.stack_bytes);
#endif
  save_and_jump(from, to);
  arrive(from);
}

void run_threads() {
  Scheduler& s = scheduler();
  Fiber& self = *s.running;
  arrive(self);
  while (true) {
    while (!s.unstarted.empty()) {
      threadIdx.x = self.thread = s.take_any(s.unstarted);
      (*s.body)();
      if (!s.ready.empty()) break;
    }
    s.idle.push_back(&self);
    switch_to(s.host);
  }
}

/// Adds an idle fiber, which is kept for later kernels.
__attribute__((noinline)) void add_fiber() {
  struct Whole : Fiber {
    ucontext_t context;
    alignas(64) std::byte memory[kStackBytes];
  };
  Whole* volatile const fiber = new Whole;  // volatile, since getcontext may return twice
  getcontext(&fiber->context);
  fiber->stack = fiber->context.uc_stack.ss_sp = fiber->memory;
  fiber->stack_bytes = fiber->context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber->context, run_threads, 0);
  fiber->start = &fiber->context;
  scheduler().idle.push_back(static_cast<Fiber*>(fiber));
}

void run_block(Scheduler& s, uint32_t threads) {
  s.unstarted.resize(threads);
  std::iota(s.unstarted.begin(), s.unstarted.end(), 0);
  while (!s.unstarted.empty() || !s.ready.empty()) {
    const bool resume = s.below(s.unstarted.size() + s.ready.size()) < s.ready.size();
    if (!resume && s.idle.empty()) add_fiber();
    Fiber* const fiber = s.take_any(resume ? s.ready : s.idle);
    threadIdx.x = fiber->thread;
    switch_to(*fiber);
  }
  if (s.waiting > 0) fail("lanes wait for others that have ended or wait elsewhere");
}

}  // namespace

void shuffle(uint64_t seed) { scheduler().random = mix64(seed); }

void run_grid(uint32_t blocks, uint32_t threads, const std::function<void()>& thread) {
  Scheduler& s = scheduler();
  s.body = &thread;
  s.warps.assign(threads / kWarp, {});
  gridDim.x = blocks;
  std::vector<uint32_t> left(blocks);
  std::iota(left.begin(), left.end(), 0);
  while (!left.empty()) {
    blockIdx.x = s.take_any(left);
    run_block(s, threads);
  }
}

const uint32_t* exchange(uint32_t mask, uint32_t value) {
  Scheduler& s = scheduler();
  Fiber& self = *s.running;
  Warp& warp = s.warps[self.thread / kWarp];
  const uint32_t own = self.thread % kWarp;
  if ((mask >> own & 1) == 0) fail("a lane is not in its own mask");
  warp.masks[own] = mask;
  warp.values[own] = value;
  warp.fibers[own] = &self;
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
    if (warp.masks[__builtin_ctz(rest)] == mask) continue;
    ++s.waiting;
    switch_to(s.host);
    --s.waiting;
    return self.received;
  }
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
    Fiber* const fiber = warp.fibers[__builtin_ctz(rest)];
    warp.masks[__builtin_ctz(rest)] = 0;
    std::copy_n(warp.values, kWarp, fiber->received);
    if (fiber != &self) s.ready.push_back(fiber);
  }
  return self.received;
}

uint32_t value_of(uint32_t mask, uint32_t value, uint32_t lane) {
  if (lane >= kWarp || (mask >> lane & 1) == 0) fail("a lane reads one that is not in the mask");
  return exchange(mask, value)[lane];
}

void maybe_yield() {
  Scheduler& s = scheduler();
  if (s.below(2) == 0) return;
  s.ready.push_back(s.running);
  switch_to(s.host);
}

}  // namespace hashbag::emulator
