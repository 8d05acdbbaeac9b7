// A kernel that only adds up per-channel partial sums.
//
// Layout: as in partials.cuh.
// Threads: as in partials.cuh.
// Defines: only those of the headers.
#include "common/partials.cuh"

// Any output may be null. `reduced`, which is gridDim.y x 2 x padded channels, makes this an extra
// stage for very many partials.
extern "C" __global__ void __launch_bounds__(THREADS)
finish_sums(const float* __restrict__ partials, int parts, float* __restrict__ sums,
            float* __restrict__ dots, float* __restrict__ reduced) {
  wait_for_predecessors();
  // In threads 8 to 15, `sum` is the second of the two sums.
  const float total = reduce_partials(partials, parts).sum;
  const u32 which = threadIdx.x / 8;
  float* const to = reduced ? reduced + (2 * blockIdx.y + which) * padded_channels()
                            : which ? dots : sums;
  if (which < 2 && to) to[thread_channel()] = total;
}
