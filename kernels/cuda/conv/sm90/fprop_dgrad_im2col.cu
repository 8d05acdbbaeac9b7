// Two-dimensional fprop or dgrad in the wgmma tier, with TMA's im2col mode gathering the windows.
//
// Layout: as in conv/fprop_dgrad.cu. A stage holds 64 channels of one tap: the windows, and then
// the weights. If every tile has the same weights, and the ring holds them all, the first tile's
// stay where they are. To pool, the first half of a stage's windows is from even rows of the
// output, and the second half from the rows below them.
// Threads: as in pipeline.cuh. blockIdx.x is (M block, N tile). Blocks are persistent, and take
// every `blocks_m`-th (M tile, phase).
// Defines:
//   STAGES          buffers in the ring
//   CHANNEL_STEPS   k-steps of 16 in a block of channels: 4, or fewer if the source has no more
//   TWO_SOURCES     whether a 1 x 1 filter reads `second_source` after the source's channels
#include "conv/sm90/pipeline.cuh"
#include "conv/warp_epilogue.cuh"

using Output = WarpEpilogue<MMAS_M, POOLS ? 16 : 64, TILE_N, CONSUMER_REGISTERS>;
constexpr int STAGING_BYTES = CONSUMER_WARPS * Output::STAGING_BYTES;
static_assert(!POOLS || (MMAS_M == 2 && !TWO_SOURCES));

// A warp has 16 upper pixels in one block and the 16 below them in the other, but the epilogue
// needs whole windows in each block. Exchanging halves of the blocks only renames registers.
DEVICE void gather_pooling_windows(Accumulators& acc) {
  UNROLLED for (int i = 0; i < TILE_N / 2; ++i) {
    if (i % 4 >= 2) continue;
    const float upper = acc[0][i + 2];
    acc[0][i + 2] = acc[MMAS_M - 1][i];
    acc[MMAS_M - 1][i] = upper;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_im2col(const __grid_constant__ TensorMap source,
                   const __grid_constant__ TensorMap second_source,
                   const __grid_constant__ TensorMap weights, int first_channels, const Shape shape,
                   EPILOGUE_PARAMETERS, const Step* step, float* partials, Divisor tiles_n,
                   int blocks_m) {
  const Buffers stages = {dynamic_shared() + STAGING_BYTES, A_BYTES + B_BYTES, STAGES};
  Pipeline pipeline{stages, (u64*)stages.end()};
  pipeline.init();
  // Each source starts a block of channels. TMA fills the rest of its last block with zeros.
  const int first_blocks = TWO_SOURCES ? ceil_div(first_channels, 64) : channel_blocks(shape);
  const int blocks = first_blocks + TWO_SOURCES * ceil_div(shape.source.c - first_channels, 64);
  const bool weights_stay = PHASES == 1 && TAPS * blocks <= STAGES;
  const int warp = warp_index();
  const u32 block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const u32 tiles = (shape.pixels + TILE_M - 1u) / TILE_M * PHASES;

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (u32 tile = block_m; tile < tiles; tile += blocks_m) {
      const Phase phase(shape, tile % PHASES);
      const Point first = shape.unravel(pixel_of_row(shape, tile / PHASES * TILE_M, 0));
      const bool with_weights = !weights_stay || tile == block_m;
      #pragma unroll 1
      for (int t = 0; t < phase.taps(); ++t) {
        const Tap tap = phase.tap(t);
        #pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
          const bool is_second = TWO_SOURCES && block >= first_blocks;
          const int channel = 64 * (is_second ? block - first_blocks : block);
          char* const stage = pipeline.stage();
          pipeline.acquire(A_BYTES + with_weights * B_BYTES);
          if (is_second) {
            load_windows(stage, second_source, pipeline.full(), first, tap, channel);
          } else {
            load_windows(stage, source, pipeline.full(), first, tap, channel);
          }
          if constexpr (POOLS) {
            const Tap below = {0, tap.h + AxisH::STRIDE, tap.w};
            load_windows(stage + A_BYTES / 2, source, pipeline.full(), first, below, channel);
          }
          if (with_weights) {
            const int k = is_second * first_channels + channel;
            load_weights(stage + A_BYTES, weights, pipeline.full(), tap.number, k, n0);
          }
          pipeline.advance();
        }
      }
    }
  } else {
    become_consumer();
    const int consumer = warp / 4;
    const int first_block = PING_PONG ? 0 : consumer * MMAS_M;  // of 64 rows
    const int own_rows = 64 * first_block + warp % 4 * (POOLS ? 32 : 16);
    Output out{shape, EPILOGUE, u32(warp * Output::STAGING_BYTES), n0, step};
    out.load_constants(pipeline.end(), [&] { pipeline.join(); });
    bool is_own = !PING_PONG || consumer == 0;
    #pragma unroll 1
    for (u32 tile = block_m; tile < tiles; tile += blocks_m, is_own ^= PING_PONG) {
      const Phase phase(shape, tile % PHASES);
      const int count = phase.taps() * blocks;
      if (!is_own) {
        pipeline.skip(count);
        continue;
      }
      const int m0 = tile / PHASES * TILE_M + own_rows;
      Accumulators acc = {};
      out.prefetch(phase, m0);
      pipeline.consume(consumer, acc, count, [&](const char* stage, int i) {
        const char* a = stage + first_block * (POOLS ? BLOCK_BYTES / 2 : BLOCK_BYTES);
        const char* b = (weights_stay ? stages[i] : stage) + A_BYTES;
        issue_wgmmas<Major::K, WEIGHT_MAJOR, CHANNEL_STEPS>(acc, a, b,
                                                            POOLS ? A_BYTES / 2 : BLOCK_BYTES);
      });
      if constexpr (POOLS) gather_pooling_windows(acc);
      out.store(acc, phase, m0);
    }
    out.store_block_sums(partials, block_m, CONSUMER_WARPS, 1, [&] { pipeline.join(); });
  }
}
