// Where a weight gradient's sums go. It is a matrix of WEIGHT_ROWS x OUT_C; the bias gradient
// is one more row, that of an input which is always 1. When DEFERRED, `d_weights` is instead a
// whole such matrix for each part, which conv/wgrad_reduce.cu adds up.
// Defines: WEIGHT_ROWS, BIASED, ACCUMULATE and DEFERRED.
#pragma once
#include "conv/geometry.cuh"

constexpr int ROWS = WEIGHT_ROWS + BIASED;

template <class T> DEVICE uint4 chunk_of_ones() {
  const u32 ones = sizeof(T) == 2 ? 0x3F803F80 : 0x3F800000;
  return make_uint4(ones, ones, ones, ones);
}

DEVICE float* gradient_row(int row, float* d_weights, float* d_bias) {
  return BIASED && row == WEIGHT_ROWS ? d_bias : d_weights + row * OUT_C;
}

// Stores a warp's 16 rows from `top` on, but none from `bottom` on.
template <int Count>
DEVICE void store_gradient(const float (&sums)[Count], int top, int bottom, int left, float* d_weights, float* d_bias) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const int row = top + i % 4 * 4 + threadIdx.x % 32 / 4, column = left + i / 4 * 8 + threadIdx.x % 4 * 2;
    if (row >= bottom || (OUT_C % TILE_N && column >= OUT_C)) continue;
    float* first = DEFERRED ? d_weights + (blockIdx.y * ROWS + row) * OUT_C : gradient_row(row, d_weights, d_bias);
    float2* to = (float2*)(first + column);
    if (ACCUMULATE && !DEFERRED) *to = make_float2(to->x + sums[i], to->y + sums[i + 1]);
    else *to = make_float2(sums[i], sums[i + 1]);
  }
}
