// A convolution (fprop) or its input gradient (dgrad) as an implicit GEMM, in the plain and mma
// tiers. A is the im2col matrix of the source, gathered straight into shared memory.
//
// Layout: images are N x D x H x W x C, and weights are taps x (inputs / groups) x outputs.
// Threads: blockIdx.x is (M block, phase, N tile), with the N tile fastest, so that blocks which
// run together read the same pixels. blockIdx.y is the split of K.
// Defines:
//   EVEN_K       whether a tap's channels fill whole k-tiles
//   PERSISTENT   whether a block takes every `blocks_m`-th tile along M, rather than only one
//   TWO_SOURCES  whether a 1 x 1 filter reads `second_source` after the source's `first_channels`
#include "conv/warp_epilogue.cuh"
#include "gemm/gemm.cuh"
#include "gemm/split_k.cuh"

using WindowTile = OperandTile<Major::K, TILE_M>;
using WeightTile = OperandTile<DGRAD ? Major::K : Major::MN, TILE_N>;
using Output = WarpEpilogue<WARP_M / 16, 16, WARP_N>;
static_assert(WindowTile::PANELS == 1 && WindowTile::PASS_ROWS % 16 == 0);
static_assert(!(SPLIT_K && PERSISTENT) && !(POOLS && TWO_SOURCES));

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad(const Working* source, const Working* second_source, const Working* weights,
            int first_channels, const Shape shape, EPILOGUE_PARAMETERS, const Step* step,
            float* partials, Divisor tiles_n, int blocks_m, float4* workspace, int* counters) {
  wait_for_predecessors();
  const int warp = threadIdx.x / 32;
  const u32 block_row = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const Phase phase(shape, block_row % PHASES);
  const u32 group = shape.group_of(n0);
  const u32 first_channel = group * shape.group_source_c.value;
  const int gemm_k = phase.taps() * shape.group_source_c.value;
  const Range k_tiles = split_range((gemm_k + TILE_K - 1u) / TILE_K);
  // Tell the compiler where K cannot be empty, or it would zero the accumulators on two paths.
  __builtin_assume(SPLIT_K || PHASES > 1 || k_tiles.begin < k_tiles.end);
  Output out{shape, EPILOGUE, u32(warp * Output::STAGING_BYTES), int(n0 + warp_n0()), step};

  for (int m0 = block_row / PHASES * TILE_M;;) {
    Position origins[WindowTile::PASSES];  // of the windows that this thread copies from
    UNROLLED for (int pass = 0; pass < WindowTile::PASSES; ++pass) {
      const u32 first_row = m0 + pass * WindowTile::PASS_ROWS;
      const u32 pixel = pixel_of_row(shape, first_row, WindowTile::row(0));
      origins[pass] = TWO_SOURCES ? Position{pixel} : shape.window_origin(pixel);
    }

    const auto load_tiles = [&](WindowTile& window_tile, WeightTile& weight_tile, int k0) {
      const bool k_exists = EVEN_K || k0 + WindowTile::column(0) < gemm_k;
      u32 channel = k0 + (EVEN_K ? 0 : WindowTile::column(0));  // if even, the block has one tap
      const u32 tap = phase.split_tap(channel);
      channel += first_channel + (EVEN_K ? WindowTile::column(0) : 0);
      const Position displacement = phase.displacement(tap, channel);
      WindowTile::for_each_chunk([&](int pass, int panel) {
        if constexpr (TWO_SOURCES) {  // an origin is a pixel, since the sources' pitches differ
          const bool is_first = channel < first_channels;
          const Working* from = (is_first ? source : second_source - first_channels) + channel;
          const u32 pitch = is_first ? first_channels : shape.source.c - first_channels;
          return window_tile.copy(pass, panel, from + origins[pass].offset * pitch, k_exists);
        }
        const Position position = origins[pass] + displacement;
        const bool exists = k_exists && shape.in_bounds(position);
        window_tile.copy(pass, panel, source + position.offset, exists);
      });

      if constexpr (DGRAD) {  // reads each tap's matrix transposed, which makes it K-major
        const u32 inputs = shape.group_destination_c.value;
        const u32 top = (phase.tap(tap).number - group) * inputs + n0 + WeightTile::row(0);
        const Working* first = weights + (top * shape.source.c + channel);
        weight_tile.copy_rows(first, shape.source.c, [&](int row, int) {
          return k_exists && (EVEN_N || n0 + row < shape.destination.c);
        });
      } else {
        const int width = shape.destination.c;
        const Working* first = weights + weight_tile.offset_in(width, k0, n0);
        weight_tile.copy_rows(first, width, [&](int row, int column) {
          return (EVEN_K || k0 + row < gemm_k) && (EVEN_N || n0 + column < width);
        });
      }
    };

    Accumulators acc = {};
    out.prefetch(phase, m0 + warp_m0());
    gemm_main_loop<WindowTile, WeightTile>(acc, k_tiles.begin, k_tiles.end, load_tiles);
    if (!reduce_splits(acc, blockIdx.x * WARPS + warp, workspace, counters)) return;
    out.store(acc, phase, m0 + warp_m0());

    m0 += blocks_m * TILE_M;
    if (!PERSISTENT || m0 >= shape.pixels) break;
    // The epilogue's staging buffers reuse the pipeline's shared memory, so wait before
    // refilling it.
    __syncthreads();
  }
  if constexpr (SPLIT_K) {  // some of the block's warps may have left
    out.store_sums(partials, block_row * WARPS_M + warp / WARPS_N);
  } else {
    out.store_block_sums(partials, block_row, WARPS_M, WARPS_N, [] { __syncthreads(); });
  }
}
