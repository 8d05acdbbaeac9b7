// The gradient of layer norm. z is the standardised input.
//
// Layout: as in layer_norm.cuh. `partials` is as in partials.cuh, with the sums of dy and of dy * z
// from each block.
// Threads: as in layer_norm.cuh.
// Defines:
//   X_TYPE, GAMMA_TYPE, DY_TYPE, ADDEND_TYPE, DX_TYPE   element types
//   PARTIALS_TYPE                                       Absent if gamma and beta need no gradient
#include "norm/layer_norm.cuh"

// With dz = dy * gamma: dx = (dz - mean(dz) - z * mean(dz * z)) * inverse_std.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
layer_norm_gradient(const X_TYPE* __restrict__ xs, const GAMMA_TYPE* __restrict__ gammas,
                    const DY_TYPE* __restrict__ dys, const ADDEND_TYPE* __restrict__ addends,
                    DX_TYPE* __restrict__ dxs, PARTIALS_TYPE* __restrict__ partials, int rows,
                    u32 channels, u32 row_threads, float epsilon) {
  wait_for_predecessors();
  const RowLayout layout = {channels, row_threads};
  Fragment gamma = {layout}, z = {layout}, g = {layout}, d_beta = {layout}, d_gamma = {layout};
  RowReader x_reader(layout, xs, rows);
  RowReader dy_reader(layout, dys, rows);
  RowReader addend_reader(layout, addends, rows);
  gamma.load(gammas);
  FOR_BLOCK_ROWS(first) {
    const int row = first + layout.row_in_block;
    x_reader.read(z.packs, row);
    dy_reader.read(g.packs, row);
    const float inverse_std = z.standardize(epsilon);
    float sum = 0, dot = 0;
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      const float dy = row < rows ? g.packs[i][k] : 0;
      d_beta.packs[i][k] += dy;
      d_gamma.packs[i][k] += dy * z.packs[i][k];
      g.packs[i][k] = given<GAMMA_TYPE> ? dy * gamma.packs[i][k] : dy;
      sum += g.packs[i][k];
      dot += g.packs[i][k] * z.packs[i][k];
    }
    const float mean = layout.row_mean(sum), projection = layout.row_mean(dot);
    Fragment addend = {layout};
    addend_reader.read(addend.packs, row);
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      float dx = (g.packs[i][k] - mean - z.packs[i][k] * projection) * inverse_std;
      if (given<ADDEND_TYPE>) dx += addend.packs[i][k];
      g.packs[i][k] = layout.is_channel(i, k) ? dx : 0;
    }
    if (row < rows) g.store_row(dxs, row);
  }

  if constexpr (given<PARTIALS_TYPE>) {
    d_beta.store_block_sum((float*)partials + 2 * blockIdx.x * layout.padded_channels);
    d_gamma.store_block_sum((float*)partials + (2 * blockIdx.x + 1) * layout.padded_channels);
  }
}
