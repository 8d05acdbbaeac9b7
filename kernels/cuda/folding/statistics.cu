// Batch normalisation's statistics of x @ w, from the Gram matrix of x; see ops.ConvStatistics.
//
// An output channel's variance is w^T covariance(x) w, in which much may cancel. So this small GEMM
// is in fp32 in every tier.
//
// Layout: `gram` is inputs x inputs, and `weights` and `covariance` are inputs x outputs, with both
// axes padded. `sums` holds the sums of x's columns. Shared memory has a row of `inputs` floats for
// each of the block's 8 columns of the weights, and then one for the sums.
// Threads: a block takes a pack of output channels. Each group of 8 lanes takes 4 rows of the
// product at a time. Its lanes divide the GEMM's K, and then each finishes one of the 8 channels.
// Defines:
//   WEIGHTS_TYPE   the weights' element type
//   THREADS        threads in a block
#include "common/records.cuh"
#include "common/reduce.cuh"
#include "norm/affine.cuh"

constexpr int ROWS = 4;  // that a group of lanes takes

DEVICE float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv_statistics(const float* __restrict__ gram, const float* __restrict__ sums,
                const WEIGHTS_TYPE* __restrict__ weights, const float* __restrict__ bias,
                const Step* __restrict__ step, const float* __restrict__ gamma,
                const float* __restrict__ beta, float* __restrict__ running_mean,
                float* __restrict__ running_variance, float* __restrict__ batch_mean,
                float* inverse_std, float* scale, float* shift, float* __restrict__ input_mean,
                float* __restrict__ covariance, u32 inputs, int channels, int pixels, float epsilon,
                float momentum) {
  wait_for_predecessors();
  const u32 outputs = 8 * gridDim.x, member = threadIdx.x % 8, c = 8 * blockIdx.x + member;
  const int count = step->live * pixels;
  const float inverse_count = __fdividef(1, max(count, 1));
  const Affine affine(gamma, beta, c);
  const RunningStatistics running = {running_mean + c, running_variance + c};
  const float offset = bias ? bias[c] : 0;
  float* const columns = (float*)dynamic_shared();
  float* const input_sums = columns + 8 * inputs;
  for (u32 j = threadIdx.x; j < inputs; j += THREADS) {
    const Pack w = load_pack(weights + (j * outputs + 8 * blockIdx.x));
    input_sums[j] = sums[j];
    FOR_PACK(k) columns[k * inputs + j] = w[k];
  }
  __syncthreads();
  float mean = 0, variance = 0;

  // A warp's lanes stay together for the shuffles, so a group past the last row repeats it.
  #pragma unroll 1
  for (u32 top = threadIdx.x / 32 * 4 * ROWS; top < inputs; top += THREADS / 8 * ROWS) {
    const u32 own = top + threadIdx.x % 32 / 8 * ROWS, first = min(own, inputs - ROWS);
    float means[ROWS];
    UNROLLED for (int i = 0; i < ROWS; ++i) means[i] = input_sums[first + i] * inverse_count;
    Pack products[ROWS] = {};
    #pragma unroll 1
    for (u32 j = 4 * member; j < inputs; j += 32) {
      const float4 s = *(const float4*)(input_sums + j);
      float4 centred[ROWS];
      UNROLLED for (int i = 0; i < ROWS; ++i) {
        const float4 g = *(const float4*)(gram + ((first + i) * inputs + j));
        centred[i] = make_float4(fmaf(-s.x, means[i], g.x), fmaf(-s.y, means[i], g.y),
                                 fmaf(-s.z, means[i], g.z), fmaf(-s.w, means[i], g.w));
      }
      FOR_PACK(k) {
        const float4 w = *(const float4*)(columns + (k * inputs + j));
        UNROLLED for (int i = 0; i < ROWS; ++i) products[i][k] = dot(centred[i], w, products[i][k]);
      }
    }
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      const float product = reduce_scatter(products[i]) * inverse_count;
      if (own != first) continue;
      const float w = columns[member * inputs + first + i];
      covariance[(first + i) * outputs + c] = product;
      if (c == 0) input_mean[first + i] = means[i];
      mean += w * means[i];
      variance += w * product;
    }
  }
  mean = block_sum<THREADS, 8>(mean);
  variance = block_sum<THREADS, 8>(variance);
  if (threadIdx.x >= 8) return;

  // A negative variance, or any variance of a single value, is only rounding error.
  if (variance < 0 || count == 1) variance = 0;
  affine.fold(c, channels, mean, variance, epsilon, inverse_std, scale, shift);
  batch_mean[c] = mean;
  running.update(mean + offset, variance, count, momentum);
}
