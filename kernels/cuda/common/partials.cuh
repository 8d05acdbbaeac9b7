// The second stage of a per-channel reduction: adds up the partial sums that blocks have left.
//
// Layout: `partials` is PARTIALS x 2 x PADDED_CHANNELS, with two sums for each channel.
// Threads: blockIdx.x selects a pack of channels, which is one 32-byte sector of each row. Each
// group of 16 threads reads both sums of one partial, and the groups stride over the partials.
// Threads 0 to 7 end with the totals of the pack's channels.
//
// Defines:
//   PARTIALS        the number of partial sums
//   REDUCE_BLOCKS   gridDim.y: blocks that share the partials, each reducing its own subset
//   CHANNELS        channels, without padding
//   THREADS         threads in a block
#pragma once
#include "common/numbers.cuh"
#include "common/reduce.cuh"

constexpr int PADDED_CHANNELS = 8 * ceil_div(CHANNELS, 8);

// As in per_channel.cuh's ChannelSums. For moments, `dot` is the sum of squares.
struct Totals {
  double sum, dot;
};

DEVICE int thread_channel() { return 8 * blockIdx.x + threadIdx.x % 8; }

// Only the sum across threads is in fp64, which is slow on most GPUs. Each thread adds its own few
// partials in fp32.
DEVICE Totals reduce_partials(const float* __restrict__ partials) {
  constexpr int GROUPS = THREADS / 16;
  const float* column = partials + threadIdx.x / 8 % 2 * PADDED_CHANNELS + thread_channel();
  float sum = 0;
  #pragma unroll 8
  for (int first = 0; first < PARTIALS; first += REDUCE_BLOCKS * GROUPS) {
    const int partial = first + blockIdx.y * GROUPS + threadIdx.x / 16;
    sum += partial < PARTIALS ? column[partial * 2 * PADDED_CHANNELS] : 0;
  }
  const double total = block_sum<THREADS, 16>(double(sum));
  return {total, __shfl_xor_sync(FULL_MASK, total, 8)};
}
