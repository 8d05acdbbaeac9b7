// Shared memory, and the checks that the compiler calls before a kernel's loads and stores.
namespace emulator {
enum Use { READ = 1, WRITTEN = 2 };
struct Region {
  char* begin;
  u64 size, uses;
  bool holds(const void* p, u64 bytes) const { return bytes <= size && u64(p) - u64(begin) <= size - bytes; }
};
struct Store { const Thread* thread; u32 fences; };

constexpr u32 SHARED_BYTES = 227 * 1024, STATIC_ADDRESS = 1024;
alignas(1024) char dynamic_bytes[SHARED_BYTES];
Region statics, dynamic;
u32 dynamic_address;
std::vector<Region> globals;
std::vector<Store> last_stores;  // one for each 16 bytes of shared memory

// Checks an access to shared memory by its 32-bit address.
char* shared_at(u32 address, u32 bytes) {
  const bool is_static = address < dynamic_address;
  const Region& region = is_static ? statics : dynamic;
  char* pointer = region.begin + (address - (is_static ? STATIC_ADDRESS : dynamic_address));
  if (!region.holds(pointer, bytes)) fail("shared address %u is out of bounds", address);
  return pointer;
}

// A 16-byte access by TMA or wgmma, which follows an ordinary store only after its thread's proxy fence.
char* async_chunk(u32 address) {
  char* pointer = shared_at(address, 16);
  const Store& store = last_stores[address / 16];
  if (store.thread && store.thread->fences == store.fences)
    fail("thread %d stored to shared address %u with no fence_async_proxy", int(store.thread - threads), address);
  return pointer;
}

// `place` identifies the instruction, if its bank conflicts are to be counted.
void check(const void* pointer, u64 bytes, u64 alignment, bool is_store, const void* place = nullptr) {
  if (++accesses > 1 << 28) fail("deadlock: spins without ever waiting");
  if (Region{fibers[self].stack, STACK_BYTES}.holds(pointer, bytes)) return;
  const char* kind = is_store ? "store" : "load";
  if (u64(pointer) & (alignment - 1)) fail("misaligned %s of %llu bytes", kind, bytes);
  if (dynamic.holds(pointer, bytes) || statics.holds(pointer, bytes)) {
    if (is_store) last_stores[shared_address(pointer) / 16] = {threads + self, threads[self].fences};
    if (counts_conflicts && place) note_access(place, shared_address(pointer), bytes);
    return;
  }
  for (Region& region : globals)
    if (region.holds(pointer, bytes)) return void(region.uses |= is_store ? WRITTEN : READ);
  fail("%s of %llu bytes is out of bounds", kind, bytes);
}

struct Place { const char* file; u32 line; };
#define ACCESSES(n)                                                                               \
  void __asan_load##n##_noabort(void* p) { check(p, n, n, false, __builtin_return_address(0)); }  \
  void __asan_store##n##_noabort(void* p) { check(p, n, n, true, __builtin_return_address(0)); }
extern "C" {
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __asan_loadN_noabort(void* p, u64 bytes) { check(p, bytes, 1, false); }
void __asan_storeN_noabort(void* p, u64 bytes) { check(p, bytes, 1, true); }
void __asan_handle_no_return() {}
void __ubsan_handle_out_of_bounds(Place* at) { fail("index out of bounds at %s:%u", at->file, at->line); }
void __ubsan_handle_divrem_overflow(Place* at) { fail("division by zero at %s:%u", at->file, at->line); }
}
}  // namespace emulator

char* dynamic_shared() { return emulator::dynamic_bytes; }

u32 shared_address(const void* pointer) {
  using namespace emulator;
  if (dynamic.holds(pointer, 0)) return dynamic_address + ((char*)pointer - dynamic.begin);
  if (statics.holds(pointer, 0)) return STATIC_ADDRESS + ((char*)pointer - statics.begin);
  fail("a shared pointer is out of bounds");
}
