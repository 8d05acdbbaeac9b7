// y = weight * sum(function(x * scale + shift)), over each image's pixels.
//
// Layout: as in source.cuh.
// Threads: as in source.cuh.
// Defines:
//   Y_TYPE   the element type of y
#include "squeeze_excite/source.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
squeeze(SOURCE_PARAMETERS, Y_TYPE* __restrict__ y, float weight) {
  wait_for_predecessors();
  const ImageThread thread(blockIdx.z, pixels, padded_channels, scales, shifts);
  Pack sums = {};
  thread.for_each_pixel(x, (const Absent*)nullptr, [&](u32, const Pack& xs, const Pack&) {
    FOR_PACK(k) sums[k] += activate(thread.normalised(xs, k));
  });
  FOR_PACK(k) sums[k] *= weight;
  thread.store_block_sum(y + thread.image * padded_channels, sums);
}
