// Batch normalisation in inference: the scale and shift from the running mean and variance.
//
// Layout: every tensor has one float for each channel.
// Threads: one for each channel, padding included.
// Defines:
//   CHANNELS   channels, without padding
//   THREADS    threads in a block
#include "common/numbers.cuh"
#include "norm/affine.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
frozen_statistics(const float* __restrict__ gamma, const float* __restrict__ beta,
                  const float* __restrict__ mean, const float* __restrict__ variance,
                  float* inverse_std, float* scale, float* shift, float epsilon) {
  constexpr int PADDED_CHANNELS = 8 * ceil_div(CHANNELS, 8);
  const int c = blockIdx.x * THREADS + threadIdx.x;
  if (c >= PADDED_CHANNELS) return;
  write_affine(c, mean[c], variance[c], epsilon, gamma, beta, inverse_std, scale, shift);
}
