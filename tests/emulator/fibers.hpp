// One block's threads as cooperative fibers, and the ways in which they wait for each other.
uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
// Asynchronous work in commit groups. It runs only when a wait needs it.
struct Queue {
  std::list<std::pair<int, std::function<void()>>> work;
  int group = 0;
  void add(std::function<void()> job) { work.emplace_back(group, std::move(job)); }
  void wait(int pending) {
    for (; !work.empty() && work.front().first < group - pending; work.pop_front()) work.front().second();
  }
};
struct Thread {
  uint3 index;
  std::function<bool()> ready;
  const char* waits_at;
  u32 mask, fences;
  void* operands;
  Queue copies;
};
struct Warp { u32 live, arrived; bool fenced; Queue products; };
struct Barrier { int arrived, round; };

constexpr int MAX_THREADS = 1024, STACK_BYTES = 256 * 1024 + 320;  // the odd size avoids cache-set conflicts
struct Fiber { jmp_buf start, resume; bool made; alignas(64) char stack[STACK_BYTES]; } fibers[MAX_THREADS];
Thread threads[MAX_THREADS];
Warp warps[32];
Barrier block_barrier, named_barriers[16];
jmp_buf scheduler, failed;
std::function<void()> body;
int self, live_threads, accesses;  // `accesses` counts those since the last switch
bool signalled;                    // something happened that could wake another warp
char message[1024];

[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int used = self < 0 ? 0 : sprintf(message, "block (%u, %u, %u), thread %d: ",
                                          blockIdx.x, blockIdx.y, blockIdx.z, self);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(failed, 1);
}

int lane() { return self % 32; }

template <class Ready> void wait_until(const char* what, const Ready& ready) {
  threads[self].waits_at = what, threads[self].ready = std::cref(ready);
  if (!_setjmp(fibers[self].resume)) _longjmp(scheduler, 1);
}

// Gathers the live lanes of `mask` at one instruction; one of them then acts on all operands.
template <class T, class Act> void meet(const char* what, u32 mask, T operands, Act act) {
  Warp& warp = warps[self / 32];
  Thread* lanes = threads + self / 32 * 32;
  const u32 bit = 1u << lane();
  if (!(mask & bit)) fail("%s with a mask that leaves this lane out", what);
  threads[self].operands = &operands, threads[self].mask = mask, warp.arrived |= bit;
  wait_until(what, [&] {
    if (!(warp.arrived & bit)) return true;
    if (mask & warp.live & ~warp.arrived) return false;
    for (int i = 0; i < 32; ++i)
      if ((mask & warp.live) >> i & 1 && (lanes[i].waits_at != what || lanes[i].mask != mask)) return false;
    return true;
  });
  if (!(warp.arrived & bit)) return;
  act([&](int i) -> T& {
    if (!((mask & warp.live) >> i & 1)) fail("%s needs lane %d, which takes no part", what, i);
    return *(T*)lanes[i].operands;
  });
  warp.arrived &= ~mask;
}

void sync(const char* what, Barrier& barrier, const int& expected) {
  const int round = barrier.round;
  ++barrier.arrived, signalled = true;
  wait_until(what, [&] { return barrier.round != round || barrier.arrived == expected; });
  if (barrier.round == round) barrier = {0, round + 1};
}

void sync_named(int index, int count) {
  if (index < 1 || index > 15) fail("there is no named barrier %d", index);
  sync("a named barrier", named_barriers[index], count);
}

void shuffle(u32 mask, void* value, int bytes, int source) {
  struct Offer { void* value; int source; u64 bits; } mine{value, source};
  memcpy(&mine.bits, value, bytes);
  meet("a shuffle", mask, mine, [&](auto of) {
    const u32 active = mask & warps[self / 32].live;
    for (int i = 0; i < 32; ++i)
      if (active >> i & 1) memcpy(of(i).value, &of(of(i).source).bits, bytes);
  });
}

void fiber_main() {
  _setjmp(fibers[self].start);
  body();
  warps[self / 32].live &= ~(1u << lane()), --live_threads, signalled = true;
  _longjmp(scheduler, 1);
}

// Runs `self` until it waits or exits. Only a fiber's first start pays for a system call.
[[gnu::noinline]] void step() {
  Fiber& fiber = fibers[self];
  threadIdx = threads[self].index, accesses = 0;
  if (_setjmp(scheduler)) return;
  if (fiber.made) _longjmp(threads[self].ready ? fiber.resume : fiber.start, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES, fiber.made = true;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Always resumes the first runnable warp, so that warps drift as far apart as the barriers allow.
void run_block(int count, bool reverse) {
  for (Warp& warp : warps) warp = {};
  block_barrier = {};
  for (Barrier& barrier : named_barriers) barrier = {};
  for (u32 i = 0; i < count; ++i) {
    threads[i] = {{i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y}};
    warps[i / 32].live |= 1u << i % 32;
  }
  live_threads = count;
  for (int rank = 0, ranks = (count + 31) / 32; rank < ranks;) {
    const int warp = reverse ? ranks - 1 - rank : rank;
    bool ran = signalled = false;
    for (int i = 0; i < 32 && warps[warp].live; ++i) {
      self = 32 * warp + (reverse ? 31 - i : i);
      if (warps[warp].live >> lane() & 1 && (!threads[self].ready || threads[self].ready())) step(), ran = true;
    }
    rank = signalled ? 0 : rank + !ran;
  }
  for (self = 0; self < count; ++self)
    if (warps[self / 32].live >> lane() & 1)
      fail("deadlock at %s, with %d threads stuck", threads[self].waits_at, live_threads);
}
}  // namespace emulator

void __trap() { emulator::fail("__trap"); }
void __syncthreads() { emulator::sync("__syncthreads", emulator::block_barrier, emulator::live_threads); }
void __syncwarp(u32 mask) { emulator::meet("__syncwarp", mask, 0, [](auto) {}); }
