// A complex matrix product at each frequency: c[row, column] = sum of a[row, i] * b[i, column].
//
// Layout: every element is a plane of FREQUENCIES numbers. c is dense; the strides of a and b, in
// planes, let either be transposed. With CONJUGATE, b is conjugated.
// Threads: one for each frequency of each TILE x TILE block of c, frequencies fastest.
#include "common/numbers.cuh"

constexpr int TILES_ACROSS = ceil_div(COLUMNS, TILE);
#define FOR_TILE(i) UNROLLED for (int i = 0; i < TILE; ++i)

extern "C" __global__ void __launch_bounds__(THREADS)
spectral_product(const float2* __restrict__ a, const float2* __restrict__ b, float2* __restrict__ c) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, frequency = thread % FREQUENCIES;
  const int top = thread / FREQUENCIES / TILES_ACROSS * TILE, left = thread / FREQUENCIES % TILES_ACROSS * TILE;
  if (top >= ROWS) return;

  float2 sums[TILE][TILE] = {};
#pragma unroll 2
  for (int i = 0; i < INNER; ++i) {
    float2 u[TILE], v[TILE];
    FOR_TILE(t) {
      u[t] = a[(min(top + t, ROWS - 1) * A_ROW_STRIDE + i * A_INNER_STRIDE) * FREQUENCIES + frequency];
      v[t] = b[(i * B_INNER_STRIDE + min(left + t, COLUMNS - 1) * B_COLUMN_STRIDE) * FREQUENCIES + frequency];
      if (CONJUGATE) v[t].y = -v[t].y;
    }
    FOR_TILE(r) FOR_TILE(s) {
      sums[r][s].x = fmaf(u[r].x, v[s].x, fmaf(-u[r].y, v[s].y, sums[r][s].x));
      sums[r][s].y = fmaf(u[r].x, v[s].y, fmaf(u[r].y, v[s].x, sums[r][s].y));
    }
  }
  FOR_TILE(r) FOR_TILE(s) if (top + r < ROWS && left + s < COLUMNS)
    c[((top + r) * COLUMNS + left + s) * FREQUENCIES + frequency] = sums[r][s];
}
