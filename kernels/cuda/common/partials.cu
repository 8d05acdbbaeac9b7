// Kernels that only add up per-channel partial sums.
//
// Layout: as in partials.cuh.
// Threads: as in partials.cuh.
// Defines: only those of the headers.
#include "common/partials.cuh"

// An extra stage for very many partials. `reduced` is gridDim.y x 2 x padded channels.
extern "C" __global__ void __launch_bounds__(THREADS)
prereduce_partials(const float* __restrict__ partials, int parts, float* __restrict__ reduced) {
  // In threads 8 to 15, `totals.sum` is the second of the two sums.
  const Totals totals = reduce_partials(partials, parts);
  if (threadIdx.x >= 16) return;
  reduced[(2 * blockIdx.y + threadIdx.x / 8) * padded_channels() + thread_channel()] = totals.sum;
}

// Either output may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
finish_sums(const float* __restrict__ partials, int parts, float* __restrict__ sums,
            float* __restrict__ dots) {
  const Totals totals = reduce_partials(partials, parts);
  if (threadIdx.x >= 8) return;
  if (sums) sums[thread_channel()] = totals.sum;
  if (dots) dots[thread_channel()] = totals.dot;
}
