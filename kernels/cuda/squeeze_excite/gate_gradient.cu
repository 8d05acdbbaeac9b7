// The gate's gradient, and the four sums of each image that ops.GateGradient lists.
//
// Layout: as in source.cuh. `image_sums` is images x 4 x padded channels.
// Threads: as in source.cuh.
// Defines:
//   DY_TYPE, D_GATE_TYPE, IMAGE_SUMS_TYPE   element types
#include "squeeze_excite/source.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
gate_gradient(SOURCE_PARAMETERS, const DY_TYPE* __restrict__ dy, D_GATE_TYPE* __restrict__ d_gate,
              IMAGE_SUMS_TYPE* __restrict__ image_sums) {
  wait_for_predecessors();
  const ImageThread thread(blockIdx.z, pixels, padded_channels, scales, shifts);
  Pack gate_sums = {}, sums[4] = {};
  thread.for_each_pixel(x, dy, [&](u32, const Pack& xs, const Pack& dys) {
    FOR_PACK(k) {
      const float normalised = thread.normalised(xs, k);
      const float derivative = derivative_from_input(normalised), g = dys[k] * derivative;
      gate_sums[k] += dys[k] * activate(normalised);
      sums[0][k] += g;
      sums[1][k] += g * xs[k];
      sums[2][k] += derivative;
      sums[3][k] += derivative * xs[k];
    }
  });
  thread.store_block_sum(d_gate + thread.image * padded_channels, gate_sums);
  if constexpr (given<IMAGE_SUMS_TYPE>) {
    UNROLLED for (int kind = 0; kind < 4; ++kind) {
      thread.store_block_sum(image_sums + (4 * thread.image + kind) * padded_channels, sums[kind]);
    }
  }
}
