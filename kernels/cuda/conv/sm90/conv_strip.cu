// A convolution or its input gradient by strips (strip.cuh), from at most 64 source channels.
// Layouts as in conv/fprop_dgrad.cu. blockIdx.x is (walker, column tile); a block keeps its weights, and takes
// every WALKERS-th strip. Its two warpgroups each have a stage, and take turns at the tensor
// cores: one multiplies a strip while the other writes its last and awaits its next.
#include "conv/tile_writer.cuh"
#include "conv/sm90/strip.cuh"

constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_N), KEPT_BYTES = TAPS * COLUMN_BYTES;
using WarpWriter = Writer<ROW_BLOCKS, 64, TILE_N>;
static_assert(SOURCE_BLOCKS == 1 && GROUPS == 2 && STAGES == 2);

extern "C" __global__ void __launch_bounds__(THREADS, SHARERS)
conv_strip(const __grid_constant__ TensorMap source, const __grid_constant__ TensorMap weights,
           EPILOGUE_PARAMETERS, const Step* step, float* moments) {
  char* const kept = dynamic_shared() + Ring<STRIP_BYTES>::BYTES;
  char* const slabs = kept + KEPT_BYTES;
  Ring<STRIP_BYTES> ring{(u64*)(slabs + WARPS * WarpWriter::SLAB_BYTES)};
  u64* const turns = ring.barriers + 2 * STAGES;
  if (threadIdx.x < GROUPS) barrier_init(turns + threadIdx.x, 4);
  ring.preset(COPIED_BYTES, STRIP_BYTES, {});
  ring.open(4);
  const int warp = warp_index(), walker = blockIdx.x / COLUMN_TILES, left = blockIdx.x % COLUMN_TILES * TILE_N;

  if (warp >= WARPS) {
    if (!become_copier()) return;
#pragma unroll 1
    for (int job = walker; job < STRIPS; job += WALKERS, ring.advance()) {
      ring.begin_fill(COPIED_BYTES + (job == walker) * KEPT_BYTES);
      Strip(job).load(ring.stage(), source, ring.full(), 0);
      for (int tap = 0; tap < TAPS && job == walker; ++tap)
        load_weights(kept + tap * COLUMN_BYTES, weights, ring.full(), tap, 0, left);
    }
  } else {
    become_multiplier();
    const int group = ring.index = warp / 4, top = warp % 4 * 16;
    WarpWriter writer{EPILOGUE, slabs + warp * WarpWriter::SLAB_BYTES, left, step};
#pragma unroll 1
    for (int job = walker + group * WALKERS; job < STRIPS; job += GROUPS * WALKERS, ring.advance()) {
      Sums sums = {};
      writer.prefetch(Strip(job), top);
      barrier_wait(turns + group, ring.parity ^ (group == 0));  // the first group starts
      ring.drain(sums, 1, [&](const char* strip, int) {
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          multiply<Major::K, WEIGHTS, CHANNEL_STEPS>(sums, strip + tap_bytes(PixelClass(0).tap(tap)),
                                                     kept + tap * COLUMN_BYTES);
        if (threadIdx.x % 32 == 0) barrier_arrive(turns + 1 - group);
      });
      writer.write(sums, Strip(job), top);
    }
    writer.write_moments(moments, walker * WARPS + warp);
  }
}
