// The part of batch norm's dx that comes through the batch's own mean and variance.
#pragma once
#include "common/numbers.cuh"

// dx = scale * g + slope * x + intercept
struct BatchGradient {
  Pack slope, intercept;

  // `count` is the number of values in each channel's statistics.
  static DEVICE BatchGradient of(const Pack& d_shift, const Pack& d_scale, const Pack& scale,
                                 const Pack& mean, const Pack& inverse_std, u32 count) {
    const float factor = __fdividef(-1, max(count, 1u));
    BatchGradient result;
    FOR_PACK(k) {
      result.slope[k] = d_scale[k] * factor * scale[k] * inverse_std[k];
      result.intercept[k] = d_shift[k] * factor * scale[k] - result.slope[k] * mean[k];
    }
    return result;
  }

  DEVICE float at(const Pack& x, int k) const { return slope[k] * x[k] + intercept[k]; }
};
