// The first stage of batch normalisation's statistics: partial sums and sums of squares of each
// channel, over the live images of the batch.
//
// Layout: as in per_channel.cuh.
// Threads: as in per_channel.cuh.
// Defines:
//   X_TYPE   the element type of x
#include "common/per_channel.cuh"
#include "common/records.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
moments(u32 rows, u32 padded_channels, int tiles, u32 pixels, const X_TYPE* __restrict__ x,
        const Step* __restrict__ step, float* __restrict__ partials) {
  wait_for_predecessors();
  const ChannelThread thread = {rows, padded_channels};
  const u32 live_rows = step->live * pixels;
  ChannelSums sums = {thread.block};
  FOR_TILES_ASCENDING(tile) {
    Pack values[UNROLL];
    FOR_ROWS(u) values[u] = load_pack(x + thread.offset(thread.row(tile, u).index));
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      sums.add_moments(row.in_range && row.index < live_rows, values[u]);
    }
  }
  sums.write(partials);
}
