// Batch normalisation in training: turns partial moments into the batch's scale and shift, and
// updates the running mean and variance.
//
// Layout: `partials` as in partials.cuh. The other tensors have one float for each channel.
// Threads: as in partials.cuh.
// Defines: only those of the headers.
#include "common/partials.cuh"
#include "common/records.cuh"
#include "norm/affine.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
finish_statistics(const float* __restrict__ partials, int parts, const Step* __restrict__ step,
                  const float* __restrict__ gamma, const float* __restrict__ beta,
                  float* __restrict__ running_mean, float* __restrict__ running_variance,
                  float* __restrict__ batch_mean, float* inverse_std, float* scale, float* shift,
                  int channels, int pixels, float epsilon, float momentum) {
  wait_for_predecessors();
  // Everything is loaded before the reduction, so that the kernel waits for memory only once.
  const int c = thread_channel();
  const int count = step->live * pixels;
  const RunningStatistics running = {running_mean + c, running_variance + c};
  const Affine affine(gamma, beta, c);
  const Totals totals = reduce_partials(partials, parts);
  if (threadIdx.x >= 8) return;

  // One Newton step makes an fp32 reciprocal good to 1e-13, far sooner than an fp64 division.
  const double estimate = __fdividef(1, max(count, 1));
  const double inverse_count = estimate * (2 - estimate * max(count, 1));
  const double mean = totals.sum * inverse_count;
  const float difference = totals.dot * inverse_count - mean * mean;
  // A negative difference, or any difference for a single value, is only rounding error.
  const float variance = difference < 0 || count == 1 ? 0 : difference;
  affine.fold(c, channels, mean, variance, epsilon, inverse_std, scale, shift);
  batch_mean[c] = mean;
  running.update(mean, variance, count, momentum);
}
