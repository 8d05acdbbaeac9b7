// Two-dimensional wgrad in the wgmma tier, with TMA's im2col mode gathering the windows.
//
// Layout: the GEMM is that of conv/wgrad.cu, except that M comes in blocks of 64 channels of one
// tap. After the last of those comes a block of ones, for the bias. A stage holds 64 pixels.
// Threads: as in pipeline.cuh. blockIdx.x is (M tile, N tile), and blockIdx.y the split of K.
// Defines:
//   STAGES   buffers in the ring
#include "conv/sm90/pipeline.cuh"
#include "conv/wgrad.cuh"

constexpr int BLOCKS_PER_TILE = TILE_M / 64;
constexpr int STAGE_BYTES = A_BYTES + B_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
             const Shape shape, float* d_weights, float* d_bias, int weight_rows, Divisor tiles_n,
             float4* workspace, int* counters) {
  const int tile_block = blockIdx.x / tiles_n * BLOCKS_PER_TILE;  // the tile's first block of M
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const Range k_tiles = split_range((shape.pixels + 63u) / 64);
  const u32 tap_blocks = channel_blocks(shape);
  const int weight_blocks = TAPS * tap_blocks;
  const int loaded_blocks = min(weight_blocks - tile_block, BLOCKS_PER_TILE);

  const Buffers stages = {dynamic_shared(), STAGE_BYTES, STAGES};
  Pipeline pipeline{stages, (u64*)stages.end()};
  stages.prefill(loaded_blocks * BLOCK_BYTES, A_BYTES, chunk_of_ones<bf16>());
  pipeline.init();
  const int warp = warp_index();

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    const u32 first_tap = tile_block / tap_blocks;
    const int first_channel = tile_block % tap_blocks * 64;
    #pragma unroll 1
    for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
      const Point first = shape.unravel(64 * k_tile);
      pipeline.acquire(loaded_blocks * BLOCK_BYTES + B_BYTES);
      u32 tap = first_tap;
      int channel = first_channel;
      UNROLLED for (int m = 0; m < BLOCKS_PER_TILE; ++m) {
        char* to = pipeline.stage() + m * BLOCK_BYTES;
        if (m >= loaded_blocks) continue;
        load_windows(to, x, pipeline.full(), first, Phase(shape).tap(tap), channel);
        channel += 64;
        if (channel >= shape.source.c) channel = 0, ++tap;
      }
      UNROLLED for (int n = 0; n < TILE_N; n += 64) {
        char* to = pipeline.stage() + A_BYTES + n * ROW_BYTES;
        tma_load(to, dy, pipeline.full(), n0 + n, 64 * k_tile, 0);
      }
      pipeline.advance();
    }
  } else {
    become_consumer();
    const int first_block = warp / 4 * MMAS_M;
    Accumulators acc = {};
    pipeline.consume(warp / 4, acc, k_tiles.end - k_tiles.begin, [&](const char* stage, int) {
      const char* a = stage + first_block * BLOCK_BYTES;
      issue_wgmmas<Major::MN, Major::MN, 4>(acc, a, stage + A_BYTES);
    });
    if (!reduce_splits(acc, blockIdx.x * CONSUMER_WARPS + warp, workspace, counters)) return;
    const Gradients gradients = {d_weights, d_bias, weight_rows, shape.destination.c};
    UNROLLED for (int m = 0; m < MMAS_M; ++m) {
      const int block = tile_block + first_block + m;
      const int tap = block / tap_blocks;
      const bool is_weights = block < weight_blocks;
      // Of the blocks of ones, only the first row of the first is a row of the gradients.
      const int m0 = is_weights ? tap * shape.source.c + (block - tap * tap_blocks) * 64
                                : weight_rows + (block - weight_blocks);
      const int m_end = is_weights ? (tap + 1) * shape.source.c : gradients.rows();
      gradients.store(acc[m], m0 + warp % 4 * 16, m_end, n0);
    }
  }
}
