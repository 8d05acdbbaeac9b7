// What the wgmma tier's wgrad kernels share: a block's place in the grid, and the bias gradient.
//
// As a row of the GEMM, the bias would take a whole block of 64 rows. Instead, the producer
// warpgroup's three idle warps each add up 64 columns of dy as the stages pass. The tiles along M
// all load the same dy, so they share out its columns.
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

  // The launcher makes sure that no block needs more than three.
  DEVICE int bias_warps() const {
    return gradients.d_bias && tile_m < TILE_N / 64 ? ceil_div(TILE_N / 64 - tile_m, tiles_m) : 0;
  }

  // For the producer warpgroup. `count` stages each have `Pixels` of dy from `dy_offset` on.
  template <int Pixels>
  DEVICE void sum_bias(int warp, Pipeline pipeline, int count, int dy_offset) const {
    const int rank = warp - CONSUMER_WARPS - 1;
    if (rank < 0 || rank >= bias_warps()) return;
    const int block = tile_m + rank * tiles_m;
    const u32 lane = threadIdx.x % 32;
    Pack sum = {};
    #pragma unroll 1
    for (int i = 0; i < count; ++i, pipeline.advance()) {
      mbarrier_wait(pipeline.full(), pipeline.parity);
      const char* dy = pipeline.stage() + dy_offset + block * Pixels * ROW_BYTES;
      #pragma unroll 4
      for (u32 step = 0; step < Pixels / 4; ++step) {
        const u32 row = 4 * step + lane / 8;
        const Pack values = load_pack((const bf16*)(dy + row * ROW_BYTES + (lane ^ row) % 8 * 16));
        FOR_PACK(k) sum[k] += values[k];
      }
      fence_async_proxy();  // these reads must finish before TMA refills the stage
      __syncwarp();
      if (lane == 0) mbarrier_arrive(pipeline.empty());
    }

    FOR_PACK(k) {
      sum[k] += __shfl_xor_sync(FULL_MASK, sum[k], 8);
      sum[k] += __shfl_xor_sync(FULL_MASK, sum[k], 16);
    }
    const int column = n0 + 64 * block + 8 * lane;
    if (lane >= 8 || column >= gradients.columns) return;
    const Pack before = ACCUMULATE ? load_pack(gradients.d_bias + column) : Pack{};
    FOR_PACK(k) sum[k] += before[k];
    store_pack(gradients.d_bias + column, sum);
  }
};
