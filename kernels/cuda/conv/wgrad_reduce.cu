// Adds up the PARTS x ROWS x OUT_C sums that a weight gradient has deferred; see wgrad.cuh.
// A warp takes VECTORS neighbouring groups of four sums, and its lanes share out the parts.
#include "common/reduce.cuh"
#include "conv/wgrad.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
wgrad_sum(const float* __restrict__ partials, float* d_weights, float* d_bias) {
  constexpr int SIZE = ROWS * OUT_C, SHARERS = 32 / VECTORS;
  const int warp = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;
  const int at = 4 * (warp * VECTORS + lane % VECTORS);
  float4 sum = {};
#pragma unroll 8
  for (int part = lane / VECTORS; part < PARTS; part += SHARERS) {
    const float4 more = *(const float4*)(partials + (part * SIZE + min(at, SIZE - 4)));
    sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
  }
  sum = make_float4(warp_sum<VECTORS>(sum.x), warp_sum<VECTORS>(sum.y),
                    warp_sum<VECTORS>(sum.z), warp_sum<VECTORS>(sum.w));
  if (lane >= VECTORS || at >= SIZE) return;
  float4* to = (float4*)(gradient_row(at / OUT_C, d_weights, d_bias) + at % OUT_C);
  *to = ACCUMULATE ? make_float4(to->x + sum.x, to->y + sum.y, to->z + sum.z, to->w + sum.w) : sum;
}
