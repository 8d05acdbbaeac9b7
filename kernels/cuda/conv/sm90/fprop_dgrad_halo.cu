// fprop or dgrad at stride 1, loading each pixel once instead of once for each tap.
//
// The source's pixels are numbered in order, together with their padding, which adjacent rows and
// adjacent images share. A tap is then the same step from every position. So one halo tile, which
// is TILE_M positions and those that their windows reach, holds the operand of every tap. That need
// not start at a multiple of 8 rows, because the hardware derives the swizzle from the address
// alone. The results at the padding's positions are dropped.
//
// To pool, the even rows and the odd rows are numbered apart, and a halo tile has a plane of each.
//
// Layout: as in conv/fprop_dgrad.cu. Shared memory holds halo tiles of 64 channels, and weights of
// one tap of 64 channels. With WEIGHT_STATIONARY, the stages are halo tiles, and the weights of all
// taps stay. Otherwise the stages are weights, and a halo tile arrives with its first tap's.
// Threads: as in pipeline.cuh, with two consumers that ping-pong, and transposed tiles. Blocks are
// persistent, and blockIdx.x is (M block, N tile).
// Defines:
//   WEIGHT_STATIONARY   whether the weights are loaded once; only for up to 64 source channels
//   CHANNEL_STEPS       k-steps of 16 in a block of channels: 4, unless the source has fewer
#include "conv/sm90/consumer_epilogue.cuh"

constexpr int PLANES = POOLS ? 2 : 1;
constexpr int POSITIONS = TILE_M / PLANES;  // that a tile computes, in each plane
static_assert(PING_PONG && TRANSPOSED && TILE_N == 64);

// halo.py's HALO. As an argument, it lets images of any size share a kernel.
struct Halo {
  Divisor width, height;  // of a plane of one image, with the padding
  int row_bytes;          // the width again, so that wgmma's descriptors stay in uniform registers
  int plane_bytes;        // of a tile
  int tiles;
  int stages;  // in the pipeline's ring

  DEVICE Point unravel(u32 position) const {
    const u32 row = position / width;
    return {int(row / height), 0, int(row % height), int(position % width)};
  }

  // TMA fills the padding with zeros.
  DEVICE void load(char* to, const TensorMap& source, u64* barrier, int tile, int channel) const {
    const Point first = unravel(tile * POSITIONS);
    UNROLLED for (int plane = 0; plane < PLANES; ++plane) {
      tma_load_im2col(to + plane * plane_bytes, source, barrier, channel, first.w + CORNER_W,
                      first.h * PLANES + CORNER_H, first.n, 0, plane);
    }
  }

  // Where the operand of a tap starts in a tile, in bytes, for the windows `below` rows down.
  DEVICE int tap_offset(Tap tap, int below) const {
    const u32 row = tap.h - CORNER_H + below;
    return row % PLANES * plane_bytes + row / PLANES * row_bytes + (tap.w - CORNER_W) * ROW_BYTES;
  }

  // The pixel of the destination that a position computes, or whose window starts there; or -1.
  DEVICE int destination(const Shape& shape, u32 position) const {
    const Point p = unravel(position);
    const int rows = shape.destination.h / PLANES;
    const int columns = shape.destination.w / PLANES;
    const int column = u32(p.w) / PLANES;
    const bool exists = p.n < shape.batch && p.h < rows && column < columns;
    return exists ? (p.n * rows + p.h) * columns + column : -1;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_halo(const __grid_constant__ TensorMap source,
                 const __grid_constant__ TensorMap weights, const Halo halo, const Shape shape,
                 EPILOGUE_PARAMETERS, const Step* step, float* partials, Divisor tiles_n,
                 int blocks_m) {
  wait_for_predecessors();
  // Two halo tiles need no barriers of their own while the ring has at most TAPS + 1 stages: once
  // the stage for one's first tap is empty, the last tap of the one before last has been released.
  const Buffers halos = {dynamic_shared() + STAGING_BYTES, PLANES * halo.plane_bytes,
                         WEIGHT_STATIONARY ? halo.stages : 2};
  const Buffers taps = {halos.end(), B_BYTES, WEIGHT_STATIONARY ? TAPS : halo.stages};
  Pipeline pipeline{WEIGHT_STATIONARY ? halos : taps, (u64*)taps.end()};
  pipeline.init();
  const int warp = warp_index();
  const int block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const int blocks = WEIGHT_STATIONARY ? 1 : channel_blocks(shape);

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    int buffer = 0;
    #pragma unroll 1
    for (int tile = block_m; tile < halo.tiles; tile += blocks_m) {
      if constexpr (WEIGHT_STATIONARY) {
        const bool with_weights = tile == block_m;
        pipeline.acquire(halos.bytes + with_weights * TAPS * B_BYTES);
        halo.load(pipeline.stage(), source, pipeline.full(), tile, 0);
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
          pipeline.acquire(B_BYTES + (tap == 0) * halos.bytes);
          if (tap == 0) halo.load(halos[buffer++ % 2], source, pipeline.full(), tile, channel);
          load_weights(pipeline.stage(), weights, pipeline.full(), tap, channel, n0);
          pipeline.advance();
        }
      }
    }
  } else {
    become_consumer();
    const int consumer = warp / 4;
    const int count = WEIGHT_STATIONARY ? 1 : blocks * TAPS;  // stages for a tile
    ConsumerEpilogue out(shape, EPILOGUE, step, warp, n0, pipeline.end());
    float acc[PLANES][POSITIONS / 2] = {};
    const auto multiply = [&](const char* pixels, const char* filters, int index, bool adds) {
      const Tap tap = Phase(shape).tap(index);
      const int upper = halo.tap_offset(tap, 0);
      const int to_lower = halo.tap_offset(tap, 1) - upper;
      issue_wgmmas<WEIGHT_MAJOR, Major::K, CHANNEL_STEPS>(acc, filters, pixels + upper, 0, to_lower,
                                                          adds);
    };
    pipeline.skip(consumer * count);
    #pragma unroll 1
    for (int tile = block_m + consumer * blocks_m; tile < halo.tiles; tile += 2 * blocks_m) {
      out.start(count, [&](int row) {
        return halo.destination(shape, tile * POSITIONS + row * PLANES);
      });
      pipeline.consume(consumer, acc, count, [&](const char* stage, u32 i) {
        if constexpr (WEIGHT_STATIONARY) {
          #pragma unroll 1
          for (int tap = 0; tap < TAPS; ++tap) {
            wgmma_fence();
            multiply(stage, taps[tap], tap, tap > 0);
          }
          wgmma_fence();  // ptxas needs one before a commit that follows a branch
        } else {
          // A pair of tiles takes an even number of halo tiles, so each pair starts in buffer 0.
          multiply(halos[(consumer * blocks + i / TAPS) % 2], stage, i % TAPS, i > 0);
        }
      });
      out.store(acc[0]);
      pipeline.skip(count);
    }
    out.finish(partials, block_m);
  }
}
