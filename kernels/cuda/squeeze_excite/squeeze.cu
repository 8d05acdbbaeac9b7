// y = weight * sum(function(x * scale + shift)), over each image's pixels.
//
// Layout: as in source.cuh.
// Threads: as in source.cuh.
// Defines:
//   Y_TYPE   the element type of y
#include "squeeze_excite/source.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
squeeze(SOURCE_PARAMETERS, Y_TYPE* __restrict__ y, float weight) {
  const ImageThread thread(blockIdx.z, pixels, padded_channels, scales, shifts);
  Pack sums = {};
  FOR_TILES_ASCENDING(tile) {
    Pack xs[UNROLL];
    FOR_ROWS(u) xs[u] = load_pack(x + thread.in_map(tile, u));
    FOR_ROWS(u) {
      const float share = thread.row(tile, u).in_range ? weight : 0;
      FOR_PACK(k) sums[k] += share * activate(thread.normalised(xs[u], k));
    }
  }
  thread.store_block_sum(y + thread.image * padded_channels, sums);
}
