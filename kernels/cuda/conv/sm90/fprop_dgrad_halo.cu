// fprop or dgrad of a 3 x 3 convolution from at most 64 channels, by halo tiles (see halo.cuh).
//
// Layout: as in conv/fprop_dgrad.cu. The block's weights stay in shared memory throughout.
// Threads: as in pipeline.cuh. Blocks are persistent, and blockIdx.x is (M block, N tile). The two
// consumers ping-pong: each has its own stage and takes every other tile, so one uses the tensor
// cores while the other runs its epilogue and waits for its next tile.
// Defines:
//   TWO_SOURCES   always false here
#include "conv/sm90/halo.cuh"
#include "conv/warp_epilogue.cuh"

constexpr int STATIONARY_BYTES = TAPS * B_BYTES;
constexpr u32 STAGING_OFFSET = Pipeline<HALO_BYTES>::BYTES + STATIONARY_BYTES;
using Output = WarpEpilogue<MMAS_M, 64, TILE_N>;
static_assert(CONSUMERS == 2 && STAGES == 2 && WEIGHT_STATIONARY && !TWO_SOURCES);

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM)
fprop_dgrad_halo(const __grid_constant__ TensorMap source,
                 const __grid_constant__ TensorMap second_source,
                 const __grid_constant__ TensorMap weights, int first_channels, const Shape shape,
                 EPILOGUE_PARAMETERS, const Step* step, float* partials, Divisor tiles_n,
                 int blocks_m) {
  char* const stationary = dynamic_shared() + Pipeline<HALO_BYTES>::BYTES;
  char* const barriers =
      dynamic_shared() + STAGING_OFFSET + CONSUMER_WARPS * Output::STAGING_BYTES;
  Pipeline<HALO_BYTES> pipeline{(u64*)barriers};
  u64* const turns = pipeline.barriers + 2 * STAGES;  // order the consumers at the tensor cores
  if (threadIdx.x < CONSUMERS) mbarrier_init(turns + threadIdx.x, 4);
  pipeline.prefill(LOADED_BYTES, HALO_BYTES, {});
  pipeline.init(4);
  const int warp = warp_index();
  const int block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const int tiles = shape.batch * halo_tiles_per_image(shape);

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (int tile = block_m; tile < tiles; tile += blocks_m) {
      const bool with_weights = tile == block_m;
      pipeline.acquire(LOADED_BYTES + with_weights * STATIONARY_BYTES);
      HaloTile(shape, tile).load(pipeline.stage(), source, pipeline.full(), 0);
      #pragma unroll 1
      for (int tap = 0; tap < TAPS && with_weights; ++tap) {
        load_weights(stationary + tap * B_BYTES, weights, pipeline.full(), tap, 0, n0);
      }
      pipeline.advance();
    }
  } else {
    become_consumer();
    const int consumer = warp / 4;
    const int m0 = warp % 4 * 16;
    pipeline.index = consumer;
    Output out{shape, EPILOGUE, STAGING_OFFSET + warp * Output::STAGING_BYTES, n0, step};
    #pragma unroll 1
    for (int tile = block_m + consumer * blocks_m; tile < tiles; tile += 2 * blocks_m) {
      Accumulators acc = {};
      const HaloTile halo(shape, tile);
      out.prefetch(halo, m0);
      mbarrier_wait(turns + consumer, pipeline.parity ^ (consumer == 0));  // consumer 0 goes first
      pipeline.consume(acc, 1, [&](const char* stage, int) {
        #pragma unroll 1
        for (int tap = 0; tap < TAPS; ++tap) {
          const char* a = stage + tap_offset(Phase(shape).tap(tap));
          wgmma_fence();
          issue_wgmmas<Major::K, WEIGHT_MAJOR, CHANNEL_STEPS>(acc, a, stationary + tap * B_BYTES);
        }
        if (threadIdx.x % 32 == 0) mbarrier_arrive(turns + 1 - consumer);
        wgmma_fence();  // ptxas needs one before a commit that follows a branch
      });
      out.store(acc, halo, m0);
      pipeline.advance();  // skips the other consumer's stage
    }
    out.store_sums(partials, block_m * CONSUMER_WARPS + warp);
  }
}
