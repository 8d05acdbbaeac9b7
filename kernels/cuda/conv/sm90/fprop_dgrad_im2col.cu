// Two-dimensional fprop or dgrad in the wgmma tier, with TMA's im2col mode gathering the windows.
//
// Layout: as in conv/fprop_dgrad.cu. A stage holds 64 channels of one tap: the windows, and then
// the weights. With WEIGHT_STATIONARY, which needs a single phase, all of the block's weights are
// loaded once, and the stages hold only windows.
// Threads: as in pipeline.cuh. Blocks are persistent, and blockIdx.x is (M block, N tile). The
// producer runs ahead into the next tile while the consumers are in the epilogue.
// Defines:
//   BLOCKS_M   blocks along M; each takes every BLOCKS_M-th (M tile, phase)
#include "conv/sm90/pipeline.cuh"
#include "conv/warp_epilogue.cuh"

constexpr int TILES_M = ceil_div(PIXELS, TILE_M) * PHASES;
constexpr int TILES_N = ceil_div(DESTINATION_C, TILE_N);
constexpr int STAGE_BYTES = A_BYTES + (WEIGHT_STATIONARY ? 0 : B_BYTES);
constexpr int STATIONARY_BYTES = WEIGHT_STATIONARY ? TAPS * CHANNEL_BLOCKS * B_BYTES : 0;
using Output = WarpEpilogue<MMAS_M, 64, TILE_N>;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM)
fprop_dgrad_im2col(const __grid_constant__ TensorMap source,
                   const __grid_constant__ TensorMap weights, EPILOGUE_PARAMETERS, const Step* step,
                   float* partials) {
  char* const stationary = dynamic_shared() + Pipeline<STAGE_BYTES>::BYTES;
  char* const staging = stationary + STATIONARY_BYTES;
  Pipeline<STAGE_BYTES> pipeline{(u64*)(staging + CONSUMER_WARPS * Output::STAGING_BYTES)};
  pipeline.init(CONSUMER_WARPS);
  const int warp = warp_index();
  const int block_m = blockIdx.x / TILES_N;
  const int n0 = blockIdx.x % TILES_N * TILE_N;

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    for (int tile = block_m; tile < TILES_M; tile += BLOCKS_M) {
      const Phase phase(tile % PHASES);
      const Point first = unravel(tile / PHASES * TILE_M);
      const bool with_weights = !WEIGHT_STATIONARY || tile == block_m;
      #pragma unroll 1
      for (u32 i = 0; i < phase.taps() * CHANNEL_BLOCKS; ++i) {
        const Tap tap = phase.tap(i / CHANNEL_BLOCKS);
        const int channel = i % CHANNEL_BLOCKS * 64;
        pipeline.acquire(A_BYTES + with_weights * B_BYTES);
        load_windows(pipeline.stage(), source, pipeline.full(), first, tap, channel);
        char* b = WEIGHT_STATIONARY ? stationary + i * B_BYTES : pipeline.stage() + A_BYTES;
        if (with_weights) load_weights(b, weights, pipeline.full(), tap.number, channel, n0);
        pipeline.advance();
      }
    }
  } else {
    become_consumer();
    const int first_block = warp / 4 * MMAS_M;  // of 64 rows
    Output out{EPILOGUE, staging + warp * Output::STAGING_BYTES, n0, step};
    #pragma unroll 1
    for (int tile = block_m; tile < TILES_M; tile += BLOCKS_M) {
      const Phase phase(tile % PHASES);
      const int m0 = tile / PHASES * TILE_M + 64 * first_block + warp % 4 * 16;
      Accumulators acc = {};
      out.prefetch(phase, m0);
      pipeline.consume(acc, phase.taps() * CHANNEL_BLOCKS, [&](const char* stage, int i) {
        const char* a = stage + first_block * BLOCK_BYTES;
        const char* b = WEIGHT_STATIONARY ? stationary + i * B_BYTES : stage + A_BYTES;
        issue_wgmmas<Major::K, WEIGHT_MAJOR, CHANNEL_STEPS>(acc, a, b);
      });
      out.store(acc, phase, m0);
    }
    out.store_sums(partials, block_m * CONSUMER_WARPS + warp);
  }
}
