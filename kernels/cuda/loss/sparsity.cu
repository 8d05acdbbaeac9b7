// The KL sparsity penalty of each channel's mean activation, and its gradient for one pixel.
//
// Layout: `partials` as in partials.cuh. `log` is slots x CHANNELS.
// Threads: as in partials.cuh.
// Defines:
//   IMAGES, PIXELS   images in the batch, and pixels in an image
//   CHANNELS         channels, without padding
#include "common/partials.cuh"
#include "common/records.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
sparsity_penalty(const float* __restrict__ partials, int parts, const Target* __restrict__ targets,
                 const Step* __restrict__ step, const LossScale* __restrict__ loss_scale,
                 float* __restrict__ log, float* __restrict__ gradients, float target_mean,
                 float weight) {
  wait_for_predecessors();
  float image_weights = 0;
  for (int n = threadIdx.x; n < IMAGES; n += THREADS) {
    image_weights += targets[n].weights[0] + targets[n].weights[1];
  }
  weight *= block_sum<THREADS>(image_weights);
  const Totals totals = reduce_partials(partials, parts);
  if (threadIdx.x >= 8) return;

  const int c = thread_channel();
  const int count = max(step->live * PIXELS, 1);
  const double unclipped = totals.sum / count;
  const double mean = unclipped < 1e-6 ? 1e-6 : unclipped > 1 - 1e-6 ? 1 - 1e-6 : unclipped;
  const float active_ratio = target_mean / mean;
  const float inactive_ratio = (1 - target_mean) / (1 - mean);
  const float gradient = weight * (inactive_ratio - active_ratio) / count;
  gradients[c] = c < CHANNELS ? gradient * scale_of(loss_scale) : 0;
  if (c < CHANNELS) {
    const float kl = target_mean * logf(active_ratio) + (1 - target_mean) * logf(inactive_ratio);
    log[step->slot * CHANNELS + c] = weight * kl;
  }
}
