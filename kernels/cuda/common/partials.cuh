// The second stage of a sum over pixels.
//
// Layout: partials are PARTS x 2 x PADDED, with CHANNELS of the columns real.
// Threads: blockIdx.x picks a pack of channels, which is one 32-byte sector of each row. Sixteen
// threads read a part; SLICES blocks share the parts. The first 8 threads own the channels.
#pragma once
#include "common/numbers.cuh"
#include "common/reduce.cuh"

#ifndef PARTS  // a kernel that only shares its file with those that sum
#define PARTS 1
#define SLICES 1
#endif

constexpr int PADDED = 8 * ceil_div(CHANNELS, 8);

struct Totals { double plain, products; };

DEVICE int own_channel() { return 8 * blockIdx.x + threadIdx.x % 8; }

// A thread adds its own few parts in fp32, since fp64 is slow on most cards.
DEVICE Totals totals_of(const float* __restrict__ partials) {
  constexpr int GROUPS = THREADS / 16;
  const float* column = partials + threadIdx.x / 8 % 2 * PADDED + own_channel();
  float sum = 0;
#pragma unroll 8
  for (int first = 0; first < PARTS; first += SLICES * GROUPS) {
    const int part = first + blockIdx.y * GROUPS + threadIdx.x / 16;
    sum += part < PARTS ? column[part * 2 * PADDED] : 0;
  }
  const double total = block_sum<THREADS, 16>(double(sum));
  return {total, __shfl_xor_sync(WHOLE_WARP, total, 8)};
}
