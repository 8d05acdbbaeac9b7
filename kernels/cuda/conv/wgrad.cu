// A convolution's weight and bias gradients (wgrad) as an implicit GEMM, in the plain and mma
// tiers: im2col(x)^T dy. M is (tap, input channel), N the output channels, and K the pixels.
//
// Layout: as in fprop_dgrad.cu. The gradients are fp32.
// Threads: blockIdx.x is (M tile, N tile), and blockIdx.y the split of K.
// Defines: only those of the headers.
#include "conv/wgrad.cuh"
#include "gemm/gemm.cuh"

using WindowTile = OperandTile<Major::MN, TILE_M>;
using GradientTile = OperandTile<Major::MN, TILE_N>;
constexpr int TILES_N = ceil_div(OUT_C, TILE_N);
constexpr int K_TILES = ceil_div(PIXELS, TILE_K);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad(const Working* x, const Working* dy, float* d_weights, float* d_bias, float4* workspace,
      int* counters) {
  const int m0 = blockIdx.x / TILES_N * TILE_M;
  const int n0 = blockIdx.x % TILES_N * TILE_N;
  x += group_of(n0) * GROUP_SOURCE_C;

  // A thread copies the same taps and channels of every window.
  Position displacements[WindowTile::PANELS];
  UNROLLED for (int panel = 0; panel < WindowTile::PANELS; ++panel) {
    displacements[panel] = Phase(0).displacement(m0 + WindowTile::column(panel));
  }

  const auto load_tiles = [&](WindowTile& window_tile, GradientTile& gradient_tile, int k0) {
    WindowTile::for_each_chunk([&](int pass, int panel) {
      const int pixel = k0 + WindowTile::row(pass);
      const int m = m0 + WindowTile::column(panel);
      const Position position = window_origin(pixel) + displacements[panel];
      const bool exists = (PIXELS % TILE_K == 0 || pixel < PIXELS) && m < WEIGHT_ROWS;
      if (HAS_BIAS && m == WEIGHT_ROWS) {
        window_tile.set(pass, panel, chunk_of_ones<Working>());
      } else {
        window_tile.copy(pass, panel, x + position.offset, exists && position.in_bounds());
      }
    });
    gradient_tile.copy_from(dy, PIXELS, OUT_C, k0, n0);
  };

  Accumulators acc = {};
  gemm_main_loop<WindowTile, GradientTile>(acc, split_begin(K_TILES, blockIdx.y),
                                           split_begin(K_TILES, blockIdx.y + 1), load_tiles);
  if (m0 + warp_m0() >= GRADIENT_ROWS || n0 + warp_n0() >= OUT_C) return;
  if (!reduce_splits(acc, blockIdx.x * WARPS + threadIdx.x / 32, workspace, counters)) return;
  UNROLLED for (int i = 0; i < WARP_M / 16; ++i) {
    store_gradient(acc[i], m0 + warp_m0() + 16 * i, GRADIENT_ROWS, n0 + warp_n0(), d_weights,
                   d_bias);
  }
}
