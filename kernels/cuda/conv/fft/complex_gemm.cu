// A batched complex GEMM, C = A B, with one small matrix product for each frequency.
//
// Layout: each matrix element is a contiguous plane of FREQUENCIES complex numbers. C is row-major.
// A and B have strides, in planes, so that either can be transposed.
// Threads: one for each frequency of each TILE x TILE tile of C, with the frequencies fastest.
// Defines:
//   GEMM_M, GEMM_N, GEMM_K, FREQUENCIES              the shape
//   A_STRIDE_M, A_STRIDE_K, B_STRIDE_K, B_STRIDE_N   the strides
//   CONJUGATE   whether to conjugate B, which turns convolution into correlation
//   TILE        the side of the tile that a thread holds in registers
//   THREADS     threads in a block
#include "common/numbers.cuh"

constexpr int TILES_N = ceil_div(GEMM_N, TILE);
#define FOR_TILE(i) UNROLLED for (int i = 0; i < TILE; ++i)

extern "C" __global__ void __launch_bounds__(THREADS)
complex_gemm(const float2* __restrict__ a, const float2* __restrict__ b, float2* __restrict__ c) {
  wait_for_predecessors();
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  const u32 frequency = thread % FREQUENCIES;
  const int m0 = thread / FREQUENCIES / TILES_N * TILE;
  const int n0 = thread / FREQUENCIES % TILES_N * TILE;
  if (m0 >= GEMM_M) return;

  float2 acc[TILE][TILE] = {};
  #pragma unroll 2
  for (int k = 0; k < GEMM_K; ++k) {
    float2 u[TILE], v[TILE];
    FOR_TILE(i) {
      u[i] = a[(min(m0 + i, GEMM_M - 1) * A_STRIDE_M + k * A_STRIDE_K) * FREQUENCIES + frequency];
      v[i] = b[(k * B_STRIDE_K + min(n0 + i, GEMM_N - 1) * B_STRIDE_N) * FREQUENCIES + frequency];
      if (CONJUGATE) v[i].y = -v[i].y;
    }
    FOR_TILE(i) {
      FOR_TILE(j) {
        acc[i][j].x = fmaf(u[i].x, v[j].x, fmaf(-u[i].y, v[j].y, acc[i][j].x));
        acc[i][j].y = fmaf(u[i].x, v[j].y, fmaf(u[i].y, v[j].x, acc[i][j].y));
      }
    }
  }
  FOR_TILE(i) {
    FOR_TILE(j) {
      if (m0 + i < GEMM_M && n0 + j < GEMM_N) {
        c[((m0 + i) * GEMM_N + n0 + j) * FREQUENCIES + frequency] = acc[i][j];
      }
    }
  }
}
