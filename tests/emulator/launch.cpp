// Runs a grid, block after block. This file is the runtime's one translation unit.
#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <functional>
#include <link.h>
#include <list>
#include <map>
#include <set>
#include <span>
#include <ucontext.h>
#include <utility>
#include <vector>

// Each of these builds on those before it.
#include "cuda.hpp"
#include "ptx.cuh"
#include "fibers.hpp"
#include "banks.hpp"
#include "memory.hpp"
#include "instructions.hpp"

extern "C" char* __tls_get_addr(size_t* module_and_offset);

// Finds the kernel's library: its TLS is static shared memory, its segments hold its constants.
static int add_segments(dl_phdr_info* library, size_t, void* kernel) {
  std::vector<Region> segments;
  size_t tls_bytes = 0, tls[] = {library->dlpi_tls_modid, 0};
  for (const auto& header : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (header.p_type == PT_LOAD) segments.push_back({(char*)library->dlpi_addr + header.p_vaddr, header.p_memsz});
    if (header.p_type == PT_TLS) tls_bytes = header.p_memsz;
  }
  if (std::ranges::none_of(segments, [&](Region segment) { return segment.holds(kernel, 1); })) return 0;
  globals.insert(globals.end(), segments.begin(), segments.end());
  statics = {tls_bytes ? __tls_get_addr(tls) : dynamic_bytes, tls_bytes};
  return 1;
}

// `regions` holds the `count` arguments' own bytes, then the arrays that they point to.
// Notes how each was used, and counts `bank_conflicts` unless null. Returns what went wrong, or null.
extern "C" const char* run_grid(Kernel* kernel, const uint3* sizes, u32 shared_bytes, u32 shared_limit,
                                bool reverse, Region* regions, int count, int region_count,
                                u64* bank_conflicts) {
  if (_setjmp(failed)) return message;
  self = -1, gridDim = sizes[0], blockDim = sizes[1];
  sites.clear(), counts_conflicts = bank_conflicts;
  globals.assign(regions, regions + region_count);
  dl_iterate_phdr(add_segments, kernel);
  dynamic = {dynamic_bytes, shared_bytes};
  dynamic_address = STATIC_ADDRESS + (statics.size + 1023) / 1024 * 1024;
  const u32 block_threads = blockDim.x * blockDim.y * blockDim.z, shared_end = dynamic_address + shared_bytes;
  if (statics.size > 48 * 1024 || shared_end > STATIC_ADDRESS + min(shared_limit, SHARED_BYTES)) fail("too much shared memory");
  if (block_threads > min(kernel->max_threads, MAX_THREADS)) fail("too many threads: %u", block_threads);

  static std::vector<void*> arguments;
  arguments.clear();
  for (int i = 0; i < count || kernel->sizes[i]; arguments.push_back(regions[i++].begin))
    if (i == count || regions[i].size != kernel->sizes[i]) fail("argument %d does not match its parameter", i);
  body = [kernel] { kernel->call(arguments.data()); };

  for (u64 i = 0, blocks = u64(gridDim.x) * gridDim.y * gridDim.z; i < blocks; ++i) {
    const u64 block = reverse ? blocks - 1 - i : i;
    blockIdx = {u32(block % gridDim.x), u32(block / gridDim.x % gridDim.y), u32(block / gridDim.x / gridDim.y)};
    for (Region region : {statics, dynamic}) memset(region.begin, 0xFF, region.size);
    last_stores.assign(shared_end / 16 + 1, {}), phases.clear();
    run_block(block_threads, reverse);
    self = -1;
    if (bank_conflicts) *bank_conflicts += take_conflicts();
    for (auto& [barrier, state] : phases)
      if (!state.loads.empty()) fail("a block exits while a TMA load is under way");
  }
  std::copy_n(globals.begin(), region_count, regions);
  return nullptr;
}
