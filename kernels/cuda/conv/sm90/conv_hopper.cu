// A convolution of images, or its input gradient, in the wgmma tier. Layouts as in conv/fprop_dgrad.cu.
//
// blockIdx.x is (walker, column tile). A block takes every WALKERS-th job, which is a tile of
// pixels in one class; the copier runs ahead into the next while the sums are written. A stage
// holds 64 channels of one tap. With KEEPS_WEIGHTS, which needs a single class, the block's
// weights are copied once, and the stages hold only windows.
#include "conv/tile_writer.cuh"
#include "conv/sm90/hopper.cuh"

constexpr int JOBS = ceil_div(PIXELS, TILE_M) * CLASSES, COLUMN_TILES = ceil_div(COLUMNS, TILE_N);
constexpr int STAGE_BYTES = WINDOW_BYTES + (KEEPS_WEIGHTS ? 0 : COLUMN_BYTES);
constexpr int KEPT_BYTES = KEEPS_WEIGHTS ? TAPS * SOURCE_BLOCKS * COLUMN_BYTES : 0;
using WarpWriter = Writer<ROW_BLOCKS, 64, TILE_N>;

extern "C" __global__ void __launch_bounds__(THREADS, SHARERS)
conv_hopper(const __grid_constant__ TensorMap source, const __grid_constant__ TensorMap weights,
            EPILOGUE_PARAMETERS, const Step* step, float* moments) {
  char* const kept = dynamic_shared() + Ring<STAGE_BYTES>::BYTES;
  char* const slabs = kept + KEPT_BYTES;
  Ring<STAGE_BYTES> ring{(u64*)(slabs + WARPS * WarpWriter::SLAB_BYTES)};
  ring.open(WARPS);
  const int warp = warp_index(), walker = blockIdx.x / COLUMN_TILES, left = blockIdx.x % COLUMN_TILES * TILE_N;

  if (warp >= WARPS) {
    if (!become_copier()) return;
    for (int job = walker; job < JOBS; job += WALKERS) {
      const PixelClass pixels(job % CLASSES);
      const Point first = point_of(job / CLASSES * TILE_M);
      const bool with_weights = !KEEPS_WEIGHTS || job == walker;
#pragma unroll 1
      for (u32 i = 0; i < pixels.taps() * SOURCE_BLOCKS; ++i, ring.advance()) {
        const Tap tap = pixels.tap(i / SOURCE_BLOCKS);
        const int channel = i % SOURCE_BLOCKS * 64;
        ring.begin_fill(WINDOW_BYTES + with_weights * COLUMN_BYTES);
        load_windows(ring.stage(), source, ring.full(), first, tap, channel);
        char* filters = KEEPS_WEIGHTS ? kept + i * COLUMN_BYTES : ring.stage() + WINDOW_BYTES;
        if (with_weights) load_weights(filters, weights, ring.full(), tap.number, channel, left);
      }
    }
  } else {
    become_multiplier();
    const int first_block = warp / 4 * ROW_BLOCKS;
    WarpWriter writer{EPILOGUE, slabs + warp * WarpWriter::SLAB_BYTES, left, step};
#pragma unroll 1
    for (int job = walker; job < JOBS; job += WALKERS) {
      const PixelClass pixels(job % CLASSES);
      const int top = job / CLASSES * TILE_M + 64 * first_block + warp % 4 * 16;
      Sums sums = {};
      writer.prefetch(pixels, top);
      ring.drain(sums, pixels.taps() * SOURCE_BLOCKS, [&](const char* stage, int i) {
        const char* filters = KEEPS_WEIGHTS ? kept + i * COLUMN_BYTES : stage + WINDOW_BYTES;
        multiply<Major::K, WEIGHTS, CHANNEL_STEPS>(sums, stage + first_block * BLOCK_BYTES, filters);
      });
      writer.write(sums, pixels, top);
    }
    writer.write_moments(moments, walker * WARPS + warp);
  }
}
