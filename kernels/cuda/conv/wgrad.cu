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

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad(const Working* x, const Working* dy, const Shape shape, float* d_weights, float* d_bias,
      int weight_rows, Divisor tiles_n, float4* workspace, int* counters) {
  wait_for_predecessors();
  const int m0 = blockIdx.x / tiles_n * TILE_M;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const int outputs = shape.destination.c;
  const Phase phase(shape);

  // A thread copies the same taps and channels of every window.
  Position displacements[WindowTile::PANELS];
  UNROLLED for (int panel = 0; panel < WindowTile::PANELS; ++panel) {
    u32 channel = m0 + WindowTile::column(panel);
    const u32 tap = phase.split_tap(channel);
    channel += shape.group_of(n0) * shape.group_source_c.value;
    displacements[panel] = phase.displacement(tap, channel);
  }

  const auto load_tiles = [&](WindowTile& window_tile, GradientTile& gradient_tile, int k0) {
    WindowTile::for_each_chunk([&](int pass, int panel) {
      const int pixel = k0 + WindowTile::row(pass);
      const int m = m0 + WindowTile::column(panel);
      const Position position = shape.window_origin(pixel) + displacements[panel];
      const bool exists = pixel < shape.pixels && m < weight_rows && shape.in_bounds(position);
      // Only the first row of the bias's chunk is stored, so the others may hold anything.
      window_tile.copy_or_set(pass, panel, x + position.offset, exists,
                              HAS_BIAS && m == weight_rows, chunk_of_ones<Working>().x);
    });
    const Working* first = dy + gradient_tile.offset_in(outputs, k0, n0);
    gradient_tile.copy_rows(first, outputs, [&](int row, int column) {
      return k0 + row < shape.pixels && (EVEN_N || n0 + column < outputs);
    });
  };

  Accumulators acc = {};
  const Range k_tiles = split_range((shape.pixels + TILE_K - 1u) / TILE_K);
  gemm_main_loop<WindowTile, GradientTile>(acc, k_tiles.begin, k_tiles.end, load_tiles);
  const auto gradients = Gradients::of_block(d_weights, d_bias, weight_rows, outputs);
  if (m0 + warp_m0() >= gradients.rows() || n0 + warp_n0() >= outputs) return;
  if (!reduce_splits(acc, blockIdx.x * WARPS + threadIdx.x / 32, workspace, counters)) return;
  UNROLLED for (int i = 0; i < WARP_M / 16; ++i) {
    gradients.store(acc[i], m0 + warp_m0() + 16 * i, gradients.rows(), n0 + warp_n0());
  }
}
