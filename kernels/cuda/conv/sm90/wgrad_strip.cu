// A weight gradient by strips (strip.cuh), with no bias. Layouts as in conv/fprop_dgrad.cu.
// blockIdx.x is (64 inputs, 64 outputs), and blockIdx.y a part of the strips. A warpgroup sums a
// row of three taps. A stage holds a strip of x, then TILE_K pixels of dy at the same pitch, with
// zeros wherever they are not in the strip.
#include "gemm/split_k.cuh"
#include "conv/sm90/strip.cuh"
#include "conv/wgrad.cuh"

constexpr int COLUMN_TILES = ceil_div(OUT_C, 64), STAGE_BYTES = STRIP_BYTES + TILE_K * ROW_BYTES;
constexpr int GRADIENT_BYTES = STRIP_ROWS * PITCH * ROW_BYTES;
static_assert(GROUPS == AxisH::SIZE && ROW_BLOCKS == AxisW::SIZE && TILE_N == 64 && !BIASED);

extern "C" __global__ void __launch_bounds__(THREADS, SHARERS)
wgrad_strip(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
            float* d_weights, float* d_bias, float4* partials, int* counters) {
  const int input = blockIdx.x / COLUMN_TILES * 64, left = blockIdx.x % COLUMN_TILES * 64;
  const int begin = part_begin(STRIPS, blockIdx.y), end = part_begin(STRIPS, blockIdx.y + 1);
  Ring<STAGE_BYTES> ring{(u64*)(dynamic_shared() + Ring<STAGE_BYTES>::BYTES)};
  ring.preset(COPIED_BYTES, STRIP_BYTES, {});
  ring.preset(STRIP_BYTES + GRADIENT_BYTES, STAGE_BYTES, {});
  ring.open(WARPS);
  const int warp = warp_index();

  if (warp >= WARPS) {
    if (!become_copier()) return;
#pragma unroll 1
    for (int job = begin; job < end; ++job, ring.advance()) {
      const Strip strip(job);
      ring.begin_fill(COPIED_BYTES + GRADIENT_BYTES);
      strip.load(ring.stage(), x, ring.full(), input);
      tma_load(ring.stage() + STRIP_BYTES, dy, ring.full(), left, 0, strip.top, strip.image);
    }
  } else {
    become_multiplier();
    const int first_tap = warp / 4 * ROW_BLOCKS, shift = tap_bytes(PixelClass(0).tap(first_tap));
    Sums sums = {};
    ring.drain(sums, end - begin, [&](const char* stage, int) {
      multiply<Major::MN, Major::MN, TILE_K / 16>(sums, stage + shift, stage + STRIP_BYTES, AxisW::REACH * ROW_BYTES);
    });
    if (!add_parts(sums, blockIdx.x * WARPS + warp, partials, counters)) return;
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m) {
      const int top = (first_tap + m) * IN_C;
      store_gradient(sums[m], top + input + warp % 4 * 16, top + IN_C, left, d_weights, d_bias);
    }
  }
}
