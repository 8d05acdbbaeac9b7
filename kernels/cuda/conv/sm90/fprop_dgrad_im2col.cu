// Two-dimensional fprop or dgrad in the wgmma tier, with TMA gathering the windows.
//
// A tile is usually consecutive pixels, which TMA's im2col mode loads. But in small images, many
// taps fall in the padding: 18% of a 3 x 3 filter's at 7 x 7. So BY_POSITION, a tile is one
// position of consecutive images. A tap then reads padding for all of them or none, and is skipped.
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
//   BY_POSITION     whether a tile is one position of many images
#include "conv/sm90/consumer_epilogue.cuh"

static_assert(!POOLS || !TWO_SOURCES);
static_assert(!BY_POSITION || (PHASES == 1 && !POOLS));

// im2col.py's POSITIONS. Those with the most taps come first, which balances the blocks' work.
struct Positions {
  Divisor tiles_each;
  u8 order[256];  // a row and a column, in 4 bits each
};

// One M tile of one phase.
struct Work {
  const Shape& shape;
  Phase phase;
  u32 first_row;
  Point first;

  DEVICE Work(const Shape& shape, const Positions& positions, u32 index)
      : shape(shape), phase(shape, index % PHASES), first_row(index / PHASES * TILE_M) {
    if constexpr (BY_POSITION) {
      const int position = positions.order[index / positions.tiles_each];
      first = {int(index % positions.tiles_each * TILE_M), 0, position / 16, position % 16};
    } else {
      first = shape.unravel(pixel_of_row(shape, first_row, 0));
    }
  }

  DEVICE u32 source_row(Tap tap) const { return first.h * AxisH::PIXEL_STRIDE + tap.h; }
  DEVICE u32 source_column(Tap tap) const { return first.w * AxisW::PIXEL_STRIDE + tap.w; }

  DEVICE bool skips(Tap tap) const {
    const Extent& size = shape.source;
    return BY_POSITION && (source_row(tap) >= size.h || source_column(tap) >= size.w);
  }

  // The number of taps that are not skipped.
  DEVICE int taps() const {
    int count = phase.taps();
    UNROLLED for (int t = 0; t < BY_POSITION * TAPS; ++t) count -= skips(phase.tap(t));
    return count;
  }

  DEVICE void load(char* to, const TensorMap& source, u64* barrier, Tap tap, int channel) const {
    if constexpr (BY_POSITION) {
      tma_load(to, source, barrier, channel, source_column(tap), source_row(tap), first.n);
    } else {
      load_windows(to, source, barrier, first, tap, channel);
    }
    if constexpr (POOLS) {
      const Tap below = {0, tap.h + AxisH::STRIDE, tap.w};
      load_windows(to + A_BYTES / 2, source, barrier, first, below, channel);
    }
  }

  // The pixel of the destination for a row of the tile, or of its maxima; or -1.
  DEVICE int destination(int row) const {
    if (POOLS) return phase.pooled_destination(first_row / 4 + row);
    if (!BY_POSITION) return phase.destination(first_row + row);
    const Point p = {first.n + row, 0, first.h, first.w};
    return p.n < shape.batch ? int(shape.destination.pixel(p)) : -1;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_im2col(const __grid_constant__ TensorMap source,
                   const __grid_constant__ TensorMap second_source,
                   const __grid_constant__ TensorMap weights,
                   const __grid_constant__ Positions positions, int first_channels, int tiles,
                   const Shape shape, EPILOGUE_PARAMETERS, const Step* step, float* partials,
                   Divisor tiles_n, int blocks_m) {
  wait_for_predecessors();
  const Buffers stages = {dynamic_shared() + STAGING_BYTES, A_BYTES + B_BYTES, STAGES};
  Pipeline pipeline{stages, (u64*)stages.end()};
  pipeline.init();
  // Each source starts a block of channels. TMA fills the rest of its last block with zeros.
  const int first_blocks = TWO_SOURCES ? ceil_div(first_channels, 64) : channel_blocks(shape);
  const int blocks = first_blocks + TWO_SOURCES * ceil_div(shape.source.c - first_channels, 64);
  const bool weights_stay = PHASES == 1 && !BY_POSITION && TAPS * blocks <= STAGES;
  const int warp = warp_index();
  const int block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (int tile = block_m; tile < tiles; tile += blocks_m) {
      const Work work(shape, positions, tile);
      const bool with_weights = !weights_stay || tile == block_m;
      #pragma unroll 1
      for (int t = 0; t < work.phase.taps(); ++t) {
        const Tap tap = work.phase.tap(t);
        if (work.skips(tap)) continue;
        #pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
          const bool is_second = TWO_SOURCES && block >= first_blocks;
          const int channel = 64 * (is_second ? block - first_blocks : block);
          char* const stage = pipeline.stage();
          pipeline.acquire(A_BYTES + with_weights * B_BYTES);
          if (is_second) {
            work.load(stage, second_source, pipeline.full(), tap, channel);
          } else {
            work.load(stage, source, pipeline.full(), tap, channel);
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
    ConsumerEpilogue out(shape, EPILOGUE, step, warp, n0, pipeline.end());
    float acc[TRANSPOSED ? CHANNEL_BLOCKS : MMAS_M][(TRANSPOSED ? TILE_M : TILE_N) / 2] = {};
    bool is_own = consumer == 0;
    #pragma unroll 1
    for (int tile = block_m; tile < tiles; tile += blocks_m, is_own ^= PING_PONG) {
      const Work work(shape, positions, tile);
      const int count = work.taps() * blocks;
      if (!is_own) {
        pipeline.skip(count);
        continue;
      }
      out.start(count, [&](int row) { return work.destination(row); });
      if ((PHASES > 1 || BY_POSITION) && count == 0) {  // no wgmma will overwrite them
        UNROLLED for (auto& block : acc) {
          UNROLLED for (float& value : block) value = 0;
        }
      }
      pipeline.consume(consumer, acc, count, [&](const char* pixels, int i) {
        const char* filters = (weights_stay ? stages[i] : pixels) + A_BYTES;
        constexpr Major A = TRANSPOSED ? WEIGHT_MAJOR : Major::K;
        constexpr Major B = TRANSPOSED ? Major::K : WEIGHT_MAJOR;
        issue_wgmmas<A, B, CHANNEL_STEPS>(acc, TRANSPOSED ? filters : pixels,
                                          TRANSPOSED ? pixels : filters, BLOCK_BYTES, 0, i > 0);
      });
      out.store(acc[0]);
    }
    out.finish(partials, block_m);
  }
}
