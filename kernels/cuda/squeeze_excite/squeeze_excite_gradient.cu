// dx, from the gradients of the product and of the pooled map; see ops.SqueezeExciteGradient.
//
// Layout: as in source.cuh.
// Threads: as in source.cuh.
// Defines:
//   DY_TYPE, GATE_TYPE, D_SQUEEZED_TYPE, DX_TYPE   element types
//   BATCH_STATISTICS   whether dx includes the gradient through the batch's mean and variance
#include "norm/batch_gradient.cuh"
#include "squeeze_excite/source.cuh"

// `step` is not __restrict__, or the compiler would load it before the wait.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
squeeze_excite_gradient(SOURCE_PARAMETERS, const DY_TYPE* __restrict__ dy,
                        const GATE_TYPE* __restrict__ gates,
                        const D_SQUEEZED_TYPE* __restrict__ d_squeezed, DX_TYPE* __restrict__ dx,
                        float weight, const Step* step,
                        const float* __restrict__ mean, const float* __restrict__ inverse_std,
                        const float* __restrict__ d_shift, const float* __restrict__ d_scale) {
  wait_for_predecessors();
  const ImageThread thread(descending_image(), pixels, padded_channels, scales, shifts);
  const u32 c = thread.channel;
  Pack gate = load_pack(gates + thread.in_gate());
  Pack pooled = load_pack(d_squeezed + thread.in_gate());
  FOR_PACK(k) {
    gate[k] = thread.scaled(gate[k], k);
    pooled[k] = thread.scaled(weight * pooled[k], k);
  }
  BatchGradient batch = {};
  if (BATCH_STATISTICS) {
    batch = BatchGradient::of(load_pack(d_shift + c), load_pack(d_scale + c), thread.scale,
                              load_pack(mean + c), load_pack(inverse_std + c), step->live * pixels);
  }
  const bool live = !BATCH_STATISTICS || thread.image < step->live;

  thread.for_each_pixel(x, dy, [&](u32 at, const Pack& xs, const Pack& dys) {
    Pack result;
    FOR_PACK(k) {
      const float derivative = derivative_from_input(thread.normalised(xs, k));
      result[k] = (dys[k] * gate[k] + pooled[k]) * derivative;
      if (BATCH_STATISTICS) result[k] += batch.at(xs, k);
      if (!live || !thread.is_channel(k)) result[k] = 0;
    }
    store_pack(dx + at, result);
  });
}
