// A convolution's weight and bias gradients, in the plain and mma tiers: windows^T x dy.
// Layouts as in conv/fprop_dgrad.cu. The product's rows are (tap, input channel), and its depth the pixels.
// blockIdx.x is (row tile, column tile), and blockIdx.y a part of the pixels.
#include "gemm/gemm.cuh"
#include "gemm/split_k.cuh"
#include "conv/wgrad.cuh"

using Windows = Operand<Major::MN, TILE_M>;
using Gradients = Operand<Major::MN, TILE_N>;
constexpr int COLUMN_TILES = ceil_div(OUT_C, TILE_N), SLICES = ceil_div(PIXELS, TILE_K);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
wgrad(const Working* x, const Working* dy, float* d_weights, float* d_bias, float4* partials, int* counters) {
  const int top = blockIdx.x / COLUMN_TILES * TILE_M, left = blockIdx.x % COLUMN_TILES * TILE_N;
  Place distances[Windows::PANELS];
#pragma unroll
  for (int panel = 0; panel < Windows::PANELS; ++panel)
    distances[panel] = PixelClass(0).distance(top + Windows::column(panel));

  const auto fill = [&](char* windows, char* gradients, int first) {
    Windows::fill(windows, [&](char* to, int pass, int panel) {
      const int pixel = first + Windows::row(pass), row = top + Windows::column(panel);
      const Place place = corner_of(pixel) + distances[panel];
      const bool exists = (PIXELS % TILE_K == 0 || pixel < PIXELS) && row < WEIGHT_ROWS;
      if (BIASED && row == WEIGHT_ROWS) *(uint4*)to = chunk_of_ones<Working>();
      else copy_async(to, x + place.offset, exists && place.inside());
    });
    Gradients::fill(gradients, dy, PIXELS, OUT_C, first, left);
  };

  Sums sums = {};
  multiply<Windows, Gradients>(sums, part_begin(SLICES, blockIdx.y), part_begin(SLICES, blockIdx.y + 1), fill);
  if (top + warp_row() >= ROWS || left + warp_column() >= OUT_C) return;
  if (!add_parts(sums, blockIdx.x * WARPS + threadIdx.x / 32, partials, counters)) return;
#pragma unroll
  for (int i = 0; i < WARP_M / 16; ++i)
    store_gradient(sums[i], top + warp_row() + 16 * i, ROWS, left + warp_column(), d_weights, d_bias);
}
