// Adds up partial sums, mapped by partials.cuh.
#include "common/partials.cuh"

// Makes SLICES parts of many.
extern "C" __global__ void __launch_bounds__(THREADS)
fold_partials(const float* __restrict__ partials, float* __restrict__ folded) {
  const Totals totals = totals_of(partials);
  if (threadIdx.x < 16) folded[(2 * blockIdx.y + threadIdx.x / 8) * PADDED + own_channel()] = totals.plain;
}

// Either output may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
finish_sums(const float* __restrict__ partials, float* __restrict__ plain, float* __restrict__ products) {
  const Totals totals = totals_of(partials);
  if (threadIdx.x >= 8) return;
  if (plain) plain[own_channel()] = totals.plain;
  if (products) products[own_channel()] = totals.products;
}
