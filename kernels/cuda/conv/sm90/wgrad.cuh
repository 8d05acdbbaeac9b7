// What the wgmma tier's wgrad kernels share: a block's place in the grid, and the bias gradient.
//
// As a row of the GEMM, the bias would take a whole block of 64 rows. Instead, the producer
// warpgroup's three idle warps add up dy as the stages pass. The tiles along M all load the same
// dy, so their warps share out its columns. A warp that took 64 would be slower than the wgmmas.
#pragma once
#include "conv/sm90/pipeline.cuh"
#include "conv/wgrad.cuh"

static_assert(SEPARATE_REDUCE && !HAS_BIAS);

struct WgradBlock {
  int tile_m, tiles_m, n0;
  Gradients gradients;

  DEVICE WgradBlock(float* d_weights, float* d_bias, int weight_rows, int columns, Divisor tiles_n)
      : tile_m(blockIdx.x / tiles_n),
        tiles_m(gridDim.x / tiles_n),
        n0(blockIdx.x % tiles_n * TILE_N),
        gradients(Gradients::of_block(d_weights, d_bias, weight_rows, columns)) {}

  // The splits take turns at the k-tiles, from the last down. So they start on what L2 still has
  // from the kernel that wrote dy, and leave the start of dy there for dgrad.
  static DEVICE int first_of(int k_tiles) { return k_tiles - 1 - blockIdx.y; }
  static DEVICE int count_of(int k_tiles) { return (first_of(k_tiles) + gridDim.y) / gridDim.y; }

  // The packs of 8 columns that a warp sums: 2, 4 or 8, as the launcher makes sure.
  DEVICE u32 warp_packs() const {
    u32 packs = 2;
    while (3 * tiles_m * packs < TILE_N / 8) packs *= 2;
    return packs;
  }

  // The first pack of the `rank`-th idle warp, which has none from TILE_N / 8 on.
  DEVICE u32 first_pack(int rank) const { return (tile_m + rank * tiles_m) * warp_packs(); }

  DEVICE int bias_warps() const {
    int count = 0;
    while (gradients.d_bias && count < 3 && first_pack(count) < TILE_N / 8) ++count;
    return count;
  }

  // For the producer warpgroup. `count` stages each have `pixels` of dy from `dy_offset` on.
  DEVICE void sum_bias(int warp, Pipeline pipeline, int count, int dy_offset, u32 pixels) const {
    const int rank = warp - CONSUMER_WARPS - 1;
    if (rank < 0 || rank >= bias_warps()) return;
    const u32 lane = threadIdx.x % 32;
    const u32 packs = warp_packs();
    const u32 pack = first_pack(rank) + (lane & packs - 1);
    // Each 8 lanes read rows that are `packs` apart, which the swizzle puts in different banks.
    const u32 first_row = lane / 8 / packs * 8 + (lane & 8 - packs) + lane / 8 % packs;
    const u32 step_rows = 32 / packs;
    Pack sum = {};
    #pragma unroll 1
    for (int i = 0; i < count; ++i) {
      pipeline.wait();
      const char* dy = pipeline.stage() + dy_offset + pack / 8 * pixels * ROW_BYTES;
      #pragma unroll 4
      for (u32 step = 0; step < pixels * packs / 32; ++step) {
        const u32 row = first_row + step * step_rows;
        const Pack values = load_pack((const bf16*)(dy + row * ROW_BYTES + (pack ^ row) % 8 * 16));
        FOR_PACK(k) sum[k] += values[k];
      }
      fence_async_proxy();
      pipeline.release();
    }

    #pragma unroll 1
    for (u32 distance = packs; distance < 32; distance *= 2) {
      FOR_PACK(k) sum[k] += __shfl_xor_sync(FULL_MASK, sum[k], distance);
    }
    const int column = n0 + 8 * pack;
    if (lane >= packs || column >= gradients.columns) return;
    const Pack before = ACCUMULATE ? load_pack(gradients.d_bias + column) : Pack{};
    FOR_PACK(k) sum[k] += before[k];
    store_pack(gradients.d_bias + column, sum);
  }
};
