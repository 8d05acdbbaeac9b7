// Folds batch normalisation into one scale and one shift for each channel, and keeps its running
// statistics.
#pragma once
#include "common/ptx.cuh"

// One channel's gamma and beta, either of which may be null.
struct Affine {
  float gamma, beta;

  DEVICE Affine(const float* gammas, const float* betas, int c)
      : gamma(gammas ? gammas[c] : 1), beta(betas ? betas[c] : 0) {}

  // The padding after the last channel gets zeros.
  DEVICE void fold(int c, int channels, float mean, float variance, float epsilon,
                   float* inverse_std, float* scale, float* shift) const {
    const float inverse = c < channels ? rsqrtf(variance + epsilon) : 0;
    const float factor = gamma * inverse;
    inverse_std[c] = inverse;
    scale[c] = factor;
    shift[c] = beta - mean * factor;
  }
};

// One channel's running mean and variance, which it loads as it is made.
struct RunningStatistics {
  float* const mean;
  float* const variance;
  const float old_mean = *mean, old_variance = *variance;

  // Moves them towards a batch's. `biased` is the variance of its `count` values.
  DEVICE void update(float batch_mean, float biased, int count, float momentum) const {
    // One value has no unbiased variance, and a batch that overflowed fp16 must leave no trace.
    if (count < 2 || !isfinite(biased)) return;
    *mean = old_mean + momentum * (batch_mean - old_mean);
    const float unbiased = biased + __fdividef(biased, count - 1);
    *variance = old_variance + momentum * (unbiased - old_variance);
  }
};
