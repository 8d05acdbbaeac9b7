// Stores the result of a wgrad GEMM, which has a row for each tap of each input channel.
//
// The bias gradient is one more row of that GEMM: the weight gradient of an input that is always 1.
// With split-K's SEPARATE_REDUCE and several splits, `d_weights` is instead a workspace that holds
// such a matrix for each split, and wgrad_reduce.cu adds them up.
//
// Defines:
//   HAS_BIAS     whether the GEMM has a row for the bias, unless `d_bias` is null
//   ACCUMULATE   whether to add to the gradients rather than overwrite them
//   EVEN_N       whether the output channels fill whole tiles
#pragma once
#include "conv/geometry.cuh"
#include "gemm/split_k.cuh"

// 16 bytes of ones.
template <class T> DEVICE uint4 chunk_of_ones() {
  u32 ones = __float_as_uint(1);
  if constexpr (sizeof(T) == 2) ones = T::TWO_ONES;
  return make_uint4(ones, ones, ones, ones);
}

struct Gradients {
  float* d_weights;
  float* d_bias;
  int weight_rows;  // 0 if only the bias has a gradient
  int columns;

  // Where this block's go. `d_bias` is null if there is no bias.
  static DEVICE Gradients of_block(float* d_weights, float* d_bias, int weight_rows, int columns) {
    if (SEPARATE_REDUCE && gridDim.y > 1) {
      d_weights += blockIdx.y * (weight_rows + (d_bias != nullptr)) * columns;
      if (d_bias) d_bias = d_weights + weight_rows * columns;
    }
    return {d_weights, d_bias, weight_rows, columns};
  }

  DEVICE int rows() const { return weight_rows + (HAS_BIAS && d_bias); }

  // Stores 16 rows of a warp's accumulators, which start at (m0, n0), except rows from m_end on.
  template <int Count>
  DEVICE void store(const float (&acc)[Count], int m0, int m_end, int n0) const {
    const u32 lane = threadIdx.x % 32;
    const bool odd = lane % 2;
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int row = m0 + 8 * half + lane / 4;
      float* const first = HAS_BIAS && row == weight_rows ? d_bias : d_weights + u32(row * columns);
      UNROLLED for (int n = 0; n < Count / 4; n += 2) {
        // Neighbouring lanes trade pairs of columns, so that each stores four of one block of 8.
        const float* left = &acc[4 * n + 2 * half];
        const float* right = left + 4;
        const float x = __shfl_xor_sync(FULL_MASK, odd ? left[0] : right[0], 1);
        const float y = __shfl_xor_sync(FULL_MASK, odd ? left[1] : right[1], 1);
        const float4 v = odd ? make_float4(x, y, right[0], right[1])
                             : make_float4(left[0], left[1], x, y);
        const int column = n0 + 8 * (n + odd) + lane / 2 % 2 * 4;
        if (row >= m_end || (!EVEN_N && column >= columns)) continue;
        float4* const to = (float4*)(first + column);
        *to = ACCUMULATE ? make_float4(to->x + v.x, to->y + v.y, to->z + v.z, to->w + v.w) : v;
      }
    }
  }
};
