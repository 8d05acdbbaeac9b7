// Adds up the partial weight and bias gradients that a wgrad kernel has left, in a fixed order.
//
// Layout: `workspace` is SPLIT_K x (WEIGHT_ROWS + HAS_BIAS) x OUT_C, with the bias last.
// Threads: a warp takes VECTORS consecutive float4s, and its lanes divide the splits among them.
// Defines:
//   SPLIT_K, WEIGHT_ROWS, HAS_BIAS, OUT_C   the shape of the workspace
//   ACCUMULATE   whether to add to the gradients rather than overwrite them
//   VECTORS      float4s for each warp: a power of two up to 32
//   THREADS      threads in a block
#include "common/reduce.cuh"

constexpr int SIZE = (WEIGHT_ROWS + HAS_BIAS) * OUT_C;
constexpr int LANES_PER_VECTOR = 32 / VECTORS;

DEVICE float4 add(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

extern "C" __global__ void __launch_bounds__(THREADS)
wgrad_reduce(const float* __restrict__ workspace, float* d_weights, float* d_bias) {
  const int warp = (blockIdx.x * THREADS + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  const int at = 4 * (warp * VECTORS + lane % VECTORS);
  float4 sum = {};
  #pragma unroll 8
  for (int split = lane / VECTORS; split < SPLIT_K; split += LANES_PER_VECTOR) {
    sum = add(sum, *(const float4*)(workspace + (split * SIZE + min(at, SIZE - 4))));
  }
  sum = make_float4(warp_sum<VECTORS>(sum.x), warp_sum<VECTORS>(sum.y), warp_sum<VECTORS>(sum.z),
                    warp_sum<VECTORS>(sum.w));
  if (lane >= VECTORS || at >= SIZE) return;

  const int row = at / OUT_C;
  float* row_start = HAS_BIAS && row == WEIGHT_ROWS ? d_bias : d_weights + row * OUT_C;
  float4* to = (float4*)(row_start + at % OUT_C);
  *to = ACCUMULATE ? add(*to, sum) : sum;
}
