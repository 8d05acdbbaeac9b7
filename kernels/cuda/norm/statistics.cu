// Batch normalisation's map for each channel, mapped by partials.cuh. gamma and beta may be null.
#include "common/partials.cuh"
#include "common/records.cuh"

DEVICE void write_map(int c, float mean, float variance, float epsilon, const float* gamma,
                      const float* beta, float* inverse_std, float* scale, float* shift) {
  const float inverse = c < CHANNELS ? 1 / sqrtf(variance + epsilon) : 0;
  const float factor = (gamma ? gamma[c] : 1) * inverse, offset = beta ? beta[c] : 0;
  inverse_std[c] = inverse;
  scale[c] = factor;
  shift[c] = offset - mean * factor;
}

extern "C" __global__ void __launch_bounds__(THREADS)
finish_statistics(const float* __restrict__ partials, const Step* __restrict__ step,
                  const float* __restrict__ gamma, const float* __restrict__ beta,
                  float* __restrict__ running_mean, float* __restrict__ running_variance,
                  float* __restrict__ batch_mean, float* inverse_std, float* scale, float* shift,
                  int pixels, float epsilon, float momentum) {
  const int c = own_channel(), count = step->live * pixels;
  const float old_mean = running_mean[c], old_variance = running_variance[c];
  const Totals totals = totals_of(partials);
  if (threadIdx.x >= 8) return;
  const double each = 1.0 / max(count, 1), mean = totals.plain * each;
  const float spread = totals.products * each - mean * mean;
  const float variance = spread < 0 || count == 1 ? 0 : spread;  // where only rounding is left
  write_map(c, mean, variance, epsilon, gamma, beta, inverse_std, scale, shift);
  batch_mean[c] = mean;
  if (count < 2) return;
  running_mean[c] = old_mean + momentum * (float(mean) - old_mean);
  running_variance[c] = old_variance + momentum * (variance * count / (count - 1) - old_variance);
}

// A thread for each channel.
extern "C" __global__ void __launch_bounds__(THREADS)
frozen_statistics(const float* __restrict__ gamma, const float* __restrict__ beta,
                  const float* __restrict__ mean, const float* __restrict__ variance,
                  float* inverse_std, float* scale, float* shift, float epsilon) {
  const int c = blockIdx.x * THREADS + threadIdx.x;
  if (c < PADDED) write_map(c, mean[c], variance[c], epsilon, gamma, beta, inverse_std, scale, shift);
}
