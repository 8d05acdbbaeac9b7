// The weight and bias gradients of a convolution of images, in the wgmma tier. The product and
// the grid are those of wgrad.cu, but rows come in blocks: 64 channels of one tap, and after the
// last of those a block of ones for the bias. A stage holds 64 pixels.
#include "conv/sm90/hopper.cuh"
#include "gemm/split_k.cuh"
#include "conv/wgrad.cuh"

constexpr int WEIGHT_BLOCKS = TAPS * SOURCE_BLOCKS, TILE_BLOCKS = TILE_M / 64;
constexpr int COLUMN_TILES = ceil_div(OUT_C, TILE_N), SLICES = ceil_div(PIXELS, 64);
constexpr int STAGE_BYTES = WINDOW_BYTES + COLUMN_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS, SHARERS)
wgrad_hopper(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
             float* d_weights, float* d_bias, float4* partials, int* counters) {
  const int tile_block = blockIdx.x / COLUMN_TILES * TILE_BLOCKS, left = blockIdx.x % COLUMN_TILES * TILE_N;
  const int begin = part_begin(SLICES, blockIdx.y), end = part_begin(SLICES, blockIdx.y + 1);
  const int copied = min(WEIGHT_BLOCKS - tile_block, TILE_BLOCKS);

  Ring<STAGE_BYTES> ring{(u64*)(dynamic_shared() + Ring<STAGE_BYTES>::BYTES)};
  ring.preset(copied * BLOCK_BYTES, WINDOW_BYTES, chunk_of_ones<bf16>());
  ring.open(WARPS);
  const int warp = warp_index();

  if (warp >= WARPS) {
    if (!become_copier()) return;
#pragma unroll 1
    for (int slice = begin; slice < end; ++slice, ring.advance()) {
      const Point first = point_of(64 * slice);
      ring.begin_fill(copied * BLOCK_BYTES + COLUMN_BYTES);
#pragma unroll
      for (u32 m = 0; m < TILE_BLOCKS; ++m) {
        const Tap tap = PixelClass(0).tap((tile_block + m) / SOURCE_BLOCKS);
        const int channel = (tile_block + m) % SOURCE_BLOCKS * 64;
        if (m < copied) load_windows(ring.stage() + m * BLOCK_BYTES, x, ring.full(), first, tap, channel);
      }
#pragma unroll
      for (int n = 0; n < TILE_N; n += 64)
        tma_load(ring.stage() + WINDOW_BYTES + n * ROW_BYTES, dy, ring.full(), left + n, 64 * slice, 0);
    }
  } else {
    become_multiplier();
    const int first_block = warp / 4 * ROW_BLOCKS;
    Sums sums = {};
    ring.drain(sums, end - begin, [&](const char* stage, int) {
      multiply<Major::MN, Major::MN, 4>(sums, stage + first_block * BLOCK_BYTES, stage + WINDOW_BYTES);
    });
    if (!add_parts(sums, blockIdx.x * WARPS + warp, partials, counters)) return;
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m) {
      const int block = tile_block + first_block + m, tap = block / SOURCE_BLOCKS;
      const bool of_weights = block < WEIGHT_BLOCKS;
      const int top = of_weights ? tap * IN_C + block % SOURCE_BLOCKS * 64 : WEIGHT_ROWS + (block - WEIGHT_BLOCKS);
      store_gradient(sums[m], top + warp % 4 * 16, of_weights ? (tap + 1) * IN_C : ROWS, left, d_weights, d_bias);
    }
  }
}
