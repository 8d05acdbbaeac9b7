// d_shift and d_scale, from gate_gradient.cu's sums, once the pooled map's gradient is known.
//
// Layout: as in gate_gradient.cu.
// Threads: as in partials.cuh, with an image for each partial.
// Defines:
//   GATE_TYPE, D_SQUEEZED_TYPE   element types
#include "common/partials.cuh"

// `mean` and `inverse_std` are null unless the scale is a batch norm's. Either output may be null.
// With no bound on the blocks, ptxas saves registers by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
finish_gated_sums(const float* __restrict__ image_sums, int images,
                  const GATE_TYPE* __restrict__ gate,
                  const D_SQUEEZED_TYPE* __restrict__ d_squeezed, float weight,
                  const float* __restrict__ mean, const float* __restrict__ inverse_std,
                  float* __restrict__ d_shift, float* __restrict__ d_scale) {
  wait_for_predecessors();
  const int c = thread_channel(), channels = padded_channels();
  const float centre = mean ? mean[c] : 0;
  const float factor = mean ? inverse_std[c] : 1;
  const Totals totals = reduce_terms(images, [&](int image, int which) {
    const float* sums = image_sums + (4 * image + which) * channels + c;
    const int at = image * channels + c;
    return load(gate + at) * sums[0] + weight * load(d_squeezed + at) * sums[2 * channels];
  });
  if (threadIdx.x >= 8) return;
  if (d_shift) d_shift[c] = totals.sum;
  if (d_scale) d_scale[c] = float(totals.dot - centre * totals.sum) * factor;
}
