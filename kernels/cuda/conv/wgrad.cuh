// Stores the result of a wgrad GEMM, which is a matrix of WEIGHT_ROWS x OUT_C.
//
// The bias gradient is one more row of that GEMM: the weight gradient of an input that is always 1.
// With split-K's SEPARATE_REDUCE, `d_weights` is instead a workspace that holds such a matrix for
// each split, and wgrad_reduce.cu adds them up.
//
// Defines:
//   WEIGHT_ROWS   taps x input channels, or 0 if only the bias has a gradient
//   HAS_BIAS      whether there is a bias gradient
//   ACCUMULATE    whether to add to the gradients rather than overwrite them
#pragma once
#include "conv/geometry.cuh"
#include "gemm/split_k.cuh"

constexpr int GRADIENT_ROWS = WEIGHT_ROWS + HAS_BIAS;

// 16 bytes of ones.
template <class T> DEVICE uint4 chunk_of_ones() {
  u32 ones = __float_as_uint(1);
  if constexpr (sizeof(T) == 2) ones = T::TWO_ONES;
  return make_uint4(ones, ones, ones, ones);
}

// Stores the 16 rows of a warp's accumulators that start at (m0, n0), except rows from m_end on.
template <int Count>
DEVICE void store_gradient(const float (&acc)[Count], int m0, int m_end, int n0, float* d_weights,
                           float* d_bias) {
  UNROLLED for (int i = 0; i < Count; i += 2) {
    const int row = m0 + i % 4 * 4 + threadIdx.x % 32 / 4;
    const int column = n0 + i / 4 * 8 + threadIdx.x % 4 * 2;
    if (row >= m_end || (OUT_C % TILE_N && column >= OUT_C)) continue;
    float* row_start = SEPARATE_REDUCE ? d_weights + (blockIdx.y * GRADIENT_ROWS + row) * OUT_C
                       : HAS_BIAS && row == WEIGHT_ROWS ? d_bias
                                                        : d_weights + row * OUT_C;
    float2* to = (float2*)(row_start + column);
    if (ACCUMULATE && !SEPARATE_REDUCE) {
      *to = make_float2(to->x + acc[i], to->y + acc[i + 1]);
    } else {
      *to = make_float2(acc[i], acc[i + 1]);
    }
  }
}
