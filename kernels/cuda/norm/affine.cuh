// Folds batch normalisation into one scale and one shift for each channel.
#pragma once
#include "common/ptx.cuh"

// gamma and beta may be null. The padding after the last channel gets zeros.
DEVICE void write_affine(int c, int channels, float mean, float variance, float epsilon,
                         const float* gamma, const float* beta, float* inverse_std, float* scale,
                         float* shift) {
  const float inverse = c < channels ? 1 / sqrtf(variance + epsilon) : 0;
  const float factor = (gamma ? gamma[c] : 1) * inverse;
  const float offset = beta ? beta[c] : 0;
  inverse_std[c] = inverse;
  scale[c] = factor;
  shift[c] = offset - mean * factor;
}
