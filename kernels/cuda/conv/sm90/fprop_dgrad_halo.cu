// fprop or dgrad of a 3 x 3 convolution from at most 64 channels, by halo tiles (see halo.cuh).
//
// Layout: as in conv/fprop_dgrad.cu. The block's weights stay in shared memory throughout.
// Threads: as in pipeline.cuh. Blocks are persistent, and blockIdx.x is (M block, N tile). The two
// consumers ping-pong: each has its own stage and takes every other tile, so one uses the tensor
// cores while the other runs its epilogue and waits for its next tile.
// Defines:
//   BLOCKS_M   blocks along M; each takes every BLOCKS_M-th halo tile
#include "conv/sm90/halo.cuh"
#include "conv/warp_epilogue.cuh"

constexpr int TILES_N = ceil_div(DESTINATION_C, TILE_N);
constexpr int STATIONARY_BYTES = TAPS * B_BYTES;
using Output = WarpEpilogue<MMAS_M, 64, TILE_N>;
static_assert(CHANNEL_BLOCKS == 1 && CONSUMERS == 2 && STAGES == 2 && WEIGHT_STATIONARY);

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM)
fprop_dgrad_halo(const __grid_constant__ TensorMap source,
                 const __grid_constant__ TensorMap weights, EPILOGUE_PARAMETERS, const Step* step,
                 float* partials) {
  char* const stationary = dynamic_shared() + Pipeline<HALO_BYTES>::BYTES;
  char* const staging = stationary + STATIONARY_BYTES;
  Pipeline<HALO_BYTES> pipeline{(u64*)(staging + CONSUMER_WARPS * Output::STAGING_BYTES)};
  u64* const turns = pipeline.barriers + 2 * STAGES;  // order the consumers at the tensor cores
  if (threadIdx.x < CONSUMERS) mbarrier_init(turns + threadIdx.x, 4);
  pipeline.prefill(LOADED_BYTES, HALO_BYTES, {});
  pipeline.init(4);
  const int warp = warp_index();
  const int block_m = blockIdx.x / TILES_N;
  const int n0 = blockIdx.x % TILES_N * TILE_N;

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (int tile = block_m; tile < HALO_TILES; tile += BLOCKS_M) {
      const bool with_weights = tile == block_m;
      pipeline.acquire(LOADED_BYTES + with_weights * STATIONARY_BYTES);
      HaloTile(tile).load(pipeline.stage(), source, pipeline.full(), 0);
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
    Output out{EPILOGUE, staging + warp * Output::STAGING_BYTES, n0, step};
    #pragma unroll 1
    for (int tile = block_m + consumer * BLOCKS_M; tile < HALO_TILES; tile += 2 * BLOCKS_M) {
      Accumulators acc = {};
      out.prefetch(HaloTile(tile), m0);
      mbarrier_wait(turns + consumer, pipeline.parity ^ (consumer == 0));  // consumer 0 goes first
      pipeline.consume(acc, 1, [&](const char* stage, int) {
        UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
          const char* a = stage + tap_offset(Phase(0).tap(tap));
          issue_wgmmas<Major::K, WEIGHT_MAJOR, CHANNEL_STEPS>(acc, a, stationary + tap * B_BYTES);
        }
        if (threadIdx.x % 32 == 0) mbarrier_arrive(turns + 1 - consumer);
      });
      out.store(acc, HaloTile(tile), m0);
      pipeline.advance();  // skips the other consumer's stage
    }
    out.store_sums(partials, block_m * CONSUMER_WARPS + warp);
  }
}
