// Two-dimensional fprop or dgrad in the wgmma tier, with TMA's im2col mode gathering the windows.
//
// Layout: as in conv/fprop_dgrad.cu. A stage holds 64 channels of one tap: the windows, and then
// the weights. With WEIGHT_STATIONARY, which needs a single phase, all of the block's weights are
// loaded once, and the stages hold only windows.
// Threads: as in pipeline.cuh. blockIdx.x is (M block, N tile). Blocks are persistent, and take
// every `blocks_m`-th (M tile, phase). The producer runs ahead into the next tile while the
// consumers are in the epilogue.
// Defines:
//   TWO_SOURCES   whether a 1 x 1 filter reads `second_source` after the source's `first_channels`
#include "conv/sm90/pipeline.cuh"
#include "conv/warp_epilogue.cuh"

constexpr int STAGE_BYTES = A_BYTES + (WEIGHT_STATIONARY ? 0 : B_BYTES);
constexpr u32 STAGING_OFFSET = Pipeline<STAGE_BYTES>::BYTES;
using Output = WarpEpilogue<MMAS_M, 64, TILE_N>;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM)
fprop_dgrad_im2col(const __grid_constant__ TensorMap source,
                   const __grid_constant__ TensorMap second_source,
                   const __grid_constant__ TensorMap weights, int first_channels, const Shape shape,
                   EPILOGUE_PARAMETERS, const Step* step, float* partials, Divisor tiles_n,
                   int blocks_m) {
  // Each source starts a block of channels. TMA fills the rest of its last block with zeros.
  const int first_blocks = TWO_SOURCES ? ceil_div(first_channels, 64) : channel_blocks(shape);
  const int blocks = first_blocks + TWO_SOURCES * ceil_div(shape.source.c - first_channels, 64);
  const int stationary_bytes = WEIGHT_STATIONARY ? TAPS * blocks * B_BYTES : 0;
  char* const stationary =
      dynamic_shared() + STAGING_OFFSET + CONSUMER_WARPS * Output::STAGING_BYTES;
  Pipeline<STAGE_BYTES> pipeline{(u64*)(stationary + stationary_bytes)};
  pipeline.init(CONSUMER_WARPS);
  const int warp = warp_index();
  const u32 block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const u32 tiles = (shape.pixels + TILE_M - 1u) / TILE_M * PHASES;

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (u32 tile = block_m; tile < tiles; tile += blocks_m) {
      const Phase phase(shape, tile % PHASES);
      const Point first = shape.unravel(tile / PHASES * TILE_M);
      const bool with_weights = !WEIGHT_STATIONARY || tile == block_m;
      char* kept = stationary;
      #pragma unroll 1
      for (int t = 0; t < phase.taps(); ++t) {
        const Tap tap = phase.tap(t);
        #pragma unroll 1
        for (int block = 0; block < blocks; ++block, kept += B_BYTES) {
          const bool is_second = TWO_SOURCES && block >= first_blocks;
          const int own = 64 * (is_second ? block - first_blocks : block);
          const int channel = is_second ? first_channels + own : own;
          pipeline.acquire(A_BYTES + with_weights * B_BYTES);
          if (is_second) {
            load_windows(pipeline.stage(), second_source, pipeline.full(), first, tap, own);
          } else {
            load_windows(pipeline.stage(), source, pipeline.full(), first, tap, own);
          }
          char* b = WEIGHT_STATIONARY ? kept : pipeline.stage() + A_BYTES;
          if (with_weights) load_weights(b, weights, pipeline.full(), tap.number, channel, n0);
          pipeline.advance();
        }
      }
    }
  } else {
    become_consumer();
    const int first_block = warp / 4 * MMAS_M;  // of 64 rows
    Output out{shape, EPILOGUE, STAGING_OFFSET + warp * Output::STAGING_BYTES, n0, step};
    #pragma unroll 1
    for (u32 tile = block_m; tile < tiles; tile += blocks_m) {
      const Phase phase(shape, tile % PHASES);
      const int m0 = tile / PHASES * TILE_M + 64 * first_block + warp % 4 * 16;
      Accumulators acc = {};
      out.prefetch(phase, m0);
      pipeline.consume(acc, phase.taps() * blocks, [&](const char* stage, int i) {
        const char* a = stage + first_block * BLOCK_BYTES;
        const char* b = WEIGHT_STATIONARY ? stationary + i * B_BYTES : stage + A_BYTES;
        issue_wgmmas<Major::K, WEIGHT_MAJOR, CHANNEL_STEPS>(acc, a, b);
      });
      out.store(acc, phase, m0);
    }
    out.store_sums(partials, block_m * CONSUMER_WARPS + warp);
  }
}
