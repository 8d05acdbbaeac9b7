// Two-dimensional wgrad in the wgmma tier, with TMA's im2col mode gathering the windows.
//
// Layout: the GEMM is that of conv/wgrad.cu, except that M comes in blocks of 64 channels of one
// tap. After the last of those comes a block of ones, for the bias. A stage holds 64 pixels.
// Threads: as in pipeline.cuh. blockIdx.x is (M tile, N tile), and blockIdx.y the split of K.
// Defines: only those of the headers.
#include "conv/sm90/pipeline.cuh"
#include "conv/wgrad.cuh"

constexpr int WEIGHT_BLOCKS = TAPS * CHANNEL_BLOCKS;
constexpr int BLOCKS_PER_TILE = TILE_M / 64;
constexpr int TILES_N = ceil_div(OUT_C, TILE_N);
constexpr int K_TILES = ceil_div(PIXELS, 64);
constexpr int STAGE_BYTES = A_BYTES + B_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM)
wgrad_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
             float* d_weights, float* d_bias, float4* workspace, int* counters) {
  const int tile_block = blockIdx.x / TILES_N * BLOCKS_PER_TILE;  // the tile's first block of M
  const int n0 = blockIdx.x % TILES_N * TILE_N;
  const int begin = split_begin(K_TILES, blockIdx.y);
  const int end = split_begin(K_TILES, blockIdx.y + 1);
  const int loaded_blocks = min(WEIGHT_BLOCKS - tile_block, BLOCKS_PER_TILE);

  Pipeline<STAGE_BYTES> pipeline{(u64*)(dynamic_shared() + Pipeline<STAGE_BYTES>::BYTES)};
  pipeline.prefill(loaded_blocks * BLOCK_BYTES, A_BYTES, chunk_of_ones<bf16>());
  pipeline.init(CONSUMER_WARPS);
  const int warp = warp_index();

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile) {
      const Point first = unravel(64 * k_tile);
      pipeline.acquire(loaded_blocks * BLOCK_BYTES + B_BYTES);
      UNROLLED for (u32 m = 0; m < BLOCKS_PER_TILE; ++m) {
        const Tap tap = Phase(0).tap((tile_block + m) / CHANNEL_BLOCKS);
        const int channel = (tile_block + m) % CHANNEL_BLOCKS * 64;
        if (m < loaded_blocks) {
          load_windows(pipeline.stage() + m * BLOCK_BYTES, x, pipeline.full(), first, tap, channel);
        }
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
    pipeline.consume(acc, end - begin, [&](const char* stage, int) {
      const char* a = stage + first_block * BLOCK_BYTES;
      issue_wgmmas<Major::MN, Major::MN, 4>(acc, a, stage + A_BYTES);
    });
    if (!reduce_splits(acc, blockIdx.x * CONSUMER_WARPS + warp, workspace, counters)) return;
    UNROLLED for (int m = 0; m < MMAS_M; ++m) {
      const int block = tile_block + first_block + m;
      const int tap = block / CHANNEL_BLOCKS;
      const bool is_weights = block < WEIGHT_BLOCKS;
      // Of the blocks of ones, only the first row of the first is below GRADIENT_ROWS.
      const int m0 = is_weights ? tap * IN_C + block % CHANNEL_BLOCKS * 64
                                : WEIGHT_ROWS + (block - WEIGHT_BLOCKS);
      const int m_end = is_weights ? (tap + 1) * IN_C : GRADIENT_ROWS;
      store_gradient(acc[m], m0 + warp % 4 * 16, m_end, n0, d_weights, d_bias);
    }
  }
}
