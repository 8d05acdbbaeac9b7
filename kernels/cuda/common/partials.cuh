// The second stage of a per-channel reduction: adds up the partial sums that blocks have left.
//
// Layout: `partials` is count x 2 x padded channels, with two sums for each channel. The sizes are
// arguments, so that all the layers of a network share one compiled kernel.
// Threads: blockIdx.x selects a pack of channels, which is one 32-byte sector of each row. Each
// group of 16 threads reads both sums of one partial, and the groups stride over the partials.
// Threads 0 to 7 end with the totals of the pack's channels. If gridDim.y is above 1, those blocks
// each reduce their own subset of the partials.
//
// Defines:
//   THREADS   threads in a block
#pragma once
#include "common/numbers.cuh"
#include "common/reduce.cuh"

// As in per_channel.cuh's ChannelSums. For moments, `dot` is the sum of squares.
struct Totals {
  double sum, dot;
};

DEVICE int padded_channels() { return 8 * gridDim.x; }
DEVICE int thread_channel() { return 8 * blockIdx.x + threadIdx.x % 8; }

// Adds up term(partial, which) over `count` partials, where `which` is 0 for `sum` and 1 for `dot`.
// Only the sum across threads is in fp64, which is slow on most GPUs. Each thread adds its own few
// partials in fp32.
template <class Term> DEVICE Totals reduce_terms(int count, Term term) {
  // The time is that of the trips to L2. One takes a row from each of two blocks on an H100's SMs.
  constexpr int GROUPS = THREADS / 16, IN_FLIGHT = 9;
  const int stride = gridDim.y * GROUPS;
  float sum = 0;
  #pragma unroll 1
  for (int first = blockIdx.y * GROUPS; first < count; first += IN_FLIGHT * stride) {
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      const int partial = first + i * stride + threadIdx.x / 16;
      // Loads first and selects afterwards, so that no branch separates the loads.
      const float value = term(min(partial, count - 1), threadIdx.x / 8 % 2);
      sum += partial < count ? value : 0;
    }
  }
  const double total = block_sum<THREADS, 16>(double(sum));
  return {total, __shfl_xor_sync(FULL_MASK, total, 8)};
}

DEVICE Totals reduce_partials(const float* __restrict__ partials, int count) {
  return reduce_terms(count, [&](int partial, int which) {
    return partials[(2 * partial + which) * padded_channels() + thread_channel()];
  });
}
