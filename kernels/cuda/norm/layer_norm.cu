// Layer norm over each pixel's channels.
//
// Layout: as in layer_norm.cuh.
// Threads: as in layer_norm.cuh.
// Defines:
//   X_TYPE, GAMMA_TYPE, BETA_TYPE, Y_TYPE   element types
#include "norm/layer_norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, THREAD_PACKS <= 3 ? 2 : 1)
layer_norm(const X_TYPE* __restrict__ xs, const GAMMA_TYPE* __restrict__ gammas,
           const BETA_TYPE* __restrict__ betas, Y_TYPE* __restrict__ ys, int rows, u32 channels,
           u32 row_threads, float epsilon) {
  wait_for_predecessors();
  const RowLayout layout = {channels, row_threads};
  Fragment gamma = {layout}, beta = {layout}, z = {layout};
  RowReader x_reader(layout, xs, rows);
  gamma.load(gammas);
  beta.load(betas);
  FOR_BLOCK_ROWS(first) {
    const int row = first + layout.row_in_block;
    x_reader.read(z.packs, row);
    z.standardize(epsilon);
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      const float scale = given<GAMMA_TYPE> ? gamma.packs[i][k] : 1;
      z.packs[i][k] = layout.is_channel(i, k) ? z.packs[i][k] * scale + beta.packs[i][k] : 0;
    }
    if (row < rows) z.store_row(ys, row);
  }
}
