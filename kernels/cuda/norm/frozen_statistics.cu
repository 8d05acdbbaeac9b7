// Batch normalisation in inference: the scale and shift from the running mean and variance.
//
// Layout: every tensor has one float for each channel.
// Threads: one for each channel, padding included.
// Defines:
//   THREADS   threads in a block
#include "common/numbers.cuh"
#include "norm/affine.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
frozen_statistics(const float* __restrict__ gamma, const float* __restrict__ beta,
                  const float* __restrict__ mean, const float* __restrict__ variance,
                  float* inverse_std, float* scale, float* shift, int channels, float epsilon) {
  wait_for_predecessors();
  const int c = blockIdx.x * THREADS + threadIdx.x;
  if (c >= 8 * ceil_div(channels, 8)) return;
  const Affine affine(gamma, beta, c);
  affine.fold(c, channels, mean[c], variance[c], epsilon, inverse_std, scale, shift);
}
