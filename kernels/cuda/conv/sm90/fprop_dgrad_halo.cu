// fprop or dgrad at stride 1, by halo tiles (see halo.cuh).
//
// Layout: as in conv/fprop_dgrad.cu. Shared memory holds halo tiles of 64 channels, and weights of
// one tap of 64 channels. With WEIGHT_STATIONARY, the stages are halo tiles, and the weights of all
// taps stay. Otherwise the stages are weights, and a halo tile arrives with its first tap's.
// Threads: as in pipeline.cuh, with two consumers that ping-pong. Blocks are persistent, and
// blockIdx.x is (M block, N tile).
// Defines:
//   WEIGHT_STATIONARY   whether the weights are loaded once; only for up to 64 source channels
//   CHANNEL_STEPS       k-steps of 16 in a block of channels: 4, unless the source has fewer
#include "conv/sm90/halo.cuh"
#include "conv/warp_epilogue.cuh"

using Output = WarpEpilogue<MMAS_M, 64, TILE_N, CONSUMER_REGISTERS>;
constexpr int STAGING_BYTES = CONSUMER_WARPS * Output::STAGING_BYTES;
static_assert(PING_PONG);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_halo(const __grid_constant__ TensorMap source,
                 const __grid_constant__ TensorMap weights, const Halo halo, const Shape shape,
                 EPILOGUE_PARAMETERS, const Step* step, float* partials, Divisor tiles_n,
                 int blocks_m) {
  // Two halo tiles need no barriers of their own while the ring has at most TAPS + 1 stages: once
  // the stage for one's first tap is empty, the last tap of the one before last has been released.
  const Buffers halos = {dynamic_shared() + STAGING_BYTES, halo.bytes,
                         WEIGHT_STATIONARY ? halo.stages : 2};
  const Buffers taps = {halos.end(), B_BYTES, WEIGHT_STATIONARY ? TAPS : halo.stages};
  Pipeline pipeline{WEIGHT_STATIONARY ? halos : taps, (u64*)taps.end()};
  halos.clear(halo.loaded_bytes(), halo.bytes);
  pipeline.init();
  const int warp = warp_index();
  const int block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const int tiles = shape.batch * halo.tiles_per_image.value;
  const int blocks = WEIGHT_STATIONARY ? 1 : channel_blocks(shape);

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    int buffer = 0;
    #pragma unroll 1
    for (int index = block_m; index < tiles; index += blocks_m) {
      const HaloTile tile(shape, halo, index);
      if constexpr (WEIGHT_STATIONARY) {
        const bool with_weights = index == block_m;
        pipeline.acquire(halo.loaded_bytes() + with_weights * TAPS * B_BYTES);
        tile.load(pipeline.stage(), source, pipeline.full(), 0);
        #pragma unroll 1
        for (int tap = 0; tap < TAPS && with_weights; ++tap) {
          load_weights(taps[tap], weights, pipeline.full(), tap, 0, n0);
        }
        pipeline.advance();
      } else {
        #pragma unroll 1
        for (u32 i = 0; i < blocks * TAPS; ++i) {
          const int tap = i % TAPS;
          const int channel = i / TAPS * 64;
          pipeline.acquire(B_BYTES + (tap == 0) * halo.loaded_bytes());
          if (tap == 0) tile.load(halos[buffer++ % 2], source, pipeline.full(), channel);
          load_weights(pipeline.stage(), weights, pipeline.full(), tap, channel, n0);
          pipeline.advance();
        }
      }
    }
  } else {
    become_consumer();
    const int consumer = warp / 4;
    const int m0 = warp % 4 * 16;
    const int count = WEIGHT_STATIONARY ? 1 : blocks * TAPS;  // stages for a tile
    Output out{shape, EPILOGUE, u32(warp * Output::STAGING_BYTES), n0, step};
    out.load_constants(pipeline.end(), [&] { pipeline.join(); });
    pipeline.skip(consumer * count);
    #pragma unroll 1
    for (int index = block_m + consumer * blocks_m; index < tiles; index += 2 * blocks_m) {
      Accumulators acc = {};
      const auto multiply = [&](const char* pixels, const char* tap_weights, int tap) {
        const Descriptor a(pixels + halo.tap_offset(Phase(shape).tap(tap)),
                           POOLS ? halo.row_bytes : 8 * ROW_BYTES);
        issue_wgmmas<Major::K, WEIGHT_MAJOR, CHANNEL_STEPS>(
            acc, a, tap_weights, POOLS ? PATCH * ROW_BYTES : BLOCK_BYTES);
      };
      const HaloTile tile(shape, halo, index);
      out.prefetch(tile, m0);
      pipeline.consume(consumer, acc, count, [&](const char* stage, u32 i) {
        if constexpr (WEIGHT_STATIONARY) {
          #pragma unroll 1
          for (int tap = 0; tap < TAPS; ++tap) {
            wgmma_fence();
            multiply(stage, taps[tap], tap);
          }
          wgmma_fence();  // ptxas needs one before a commit that follows a branch
        } else {
          // A pair of tiles takes an even number of halo tiles, so each pair starts in buffer 0.
          multiply(halos[(consumer * blocks + i / TAPS) % 2], stage, i % TAPS);
        }
      });
      out.store(acc, tile, m0);
      pipeline.skip(count);
    }
    out.store_block_sums(partials, block_m, CONSUMER_WARPS, 1, [&] { pipeline.join(); });
  }
}
