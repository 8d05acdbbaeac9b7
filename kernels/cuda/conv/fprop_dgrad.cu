// A convolution (fprop) or its input gradient (dgrad) as an implicit GEMM, in the plain and mma
// tiers. A is the im2col matrix of the source, gathered straight into shared memory.
//
// Layout: images are N x D x H x W x C, and weights are taps x (IN_C / groups) x OUT_C.
// Threads: blockIdx.x is (M block, phase, N tile), with the N tile fastest, so that blocks which
// run together read the same pixels. blockIdx.y is the split of K. A block usually computes one
// tile. If it keeps sums for a batch norm, it may be persistent and loop over tiles along M.
// Defines:
//   BLOCKS_M   blocks along M; each takes every BLOCKS_M-th tile
#include "conv/warp_epilogue.cuh"
#include "gemm/gemm.cuh"
#include "gemm/split_k.cuh"

using WindowTile = OperandTile<Major::K, TILE_M>;
using WeightTile = OperandTile<DGRAD ? Major::K : Major::MN, TILE_N>;
using Output = WarpEpilogue<WARP_M / 16, 16, WARP_N>;
constexpr int TILES_M = ceil_div(PIXELS, TILE_M);
constexpr int TILES_N = ceil_div(DESTINATION_C, TILE_N);
static_assert(WindowTile::PANELS == 1 && (SPLIT_K == 1 || BLOCKS_M == TILES_M));

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad(const Working* source, const Working* weights, EPILOGUE_PARAMETERS, const Step* step,
            float* partials, float4* workspace, int* counters) {
  const int warp = threadIdx.x / 32;
  const int block_m = blockIdx.x / TILES_N / PHASES;
  const int n0 = blockIdx.x % TILES_N * TILE_N;
  const Phase phase(blockIdx.x / TILES_N % PHASES);
  const u32 group = group_of(n0);
  source += group * GROUP_SOURCE_C;
  const int gemm_k = phase.taps() * GROUP_SOURCE_C;
  const int k_tiles = ceil_div(gemm_k, TILE_K);
  Output out{EPILOGUE, dynamic_shared() + warp * Output::STAGING_BYTES, int(n0 + warp_n0()), step};

  for (int m0 = block_m * TILE_M;;) {
    Position origins[WindowTile::PASSES];  // of the windows that this thread copies from
    UNROLLED for (int pass = 0; pass < WindowTile::PASSES; ++pass) {
      origins[pass] = window_origin(pixel_of_row(m0 + WindowTile::row(pass)));
    }

    const auto load_tiles = [&](WindowTile& window_tile, WeightTile& weight_tile, int k0) {
      const u32 k = k0 + WindowTile::column(0);
      const bool k_exists = GROUP_SOURCE_C % TILE_K == 0 || k < gemm_k;
      const Position displacement = phase.displacement(k);
      WindowTile::for_each_chunk([&](int pass, int panel) {
        const Position position = origins[pass] + displacement;
        window_tile.copy(pass, panel, source + position.offset, k_exists && position.in_bounds());
      });
      if (!DGRAD) return weight_tile.copy_from(weights, gemm_k, OUT_C, k0, n0);

      // dgrad reads each tap's matrix transposed, which makes it K-major.
      const u32 tap = phase.tap(k / GROUP_SOURCE_C).number;
      const u32 first_row = tap * GROUP_DESTINATION_C + (n0 - group * GROUP_DESTINATION_C);
      const u32 column = group * GROUP_SOURCE_C + k % GROUP_SOURCE_C;
      const Working* first = weights + (first_row * OUT_C + column);
      WeightTile::for_each_chunk([&](int pass, int panel) {
        const int row = WeightTile::row(pass);
        const bool row_exists = IN_C % TILE_N == 0 || n0 + row < IN_C;
        weight_tile.copy(pass, panel, first + row * OUT_C, k_exists && row_exists);
      });
    };

    Accumulators acc = {};
    const int split = SPLIT_K > 1 ? blockIdx.y : 0;
    out.prefetch(phase, m0 + warp_m0());
    gemm_main_loop<WindowTile, WeightTile>(acc, split_begin(k_tiles, split),
                                           split_begin(k_tiles, split + 1), load_tiles);
    if (!reduce_splits(acc, blockIdx.x * WARPS + warp, workspace, counters)) return;
    out.store(acc, phase, m0 + warp_m0());

    m0 += BLOCKS_M * TILE_M;
    if (BLOCKS_M == TILES_M || m0 >= PIXELS) break;
    // The epilogue's staging buffers reuse the pipeline's shared memory, so wait before
    // refilling it.
    __syncthreads();
  }
  out.store_sums(partials, blockIdx.x / TILES_N * WARPS_M + warp / WARPS_N);
}
