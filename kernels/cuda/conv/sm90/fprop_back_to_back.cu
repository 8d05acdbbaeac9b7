// Two 1 x 1 convolutions in the wgmma tier, with a wide map between them; see ops.BackToBackConvs.
//
// A consumer holds 64 pixels of x in registers, and computes the wide map 64 channels at a time.
// Once they are activated and rounded, those accumulators are the A operand of the second GEMM. So
// the wide map is written for the backward pass, but not read. TMA loads everything, since so few
// warps could not hide the latency of their own loads.
//
// Layout: as in conv/fprop_dgrad.cu. x has two blocks of 64 channels, which TMA fills up with
// zeros. The second is from `second_source`, which may be the source again. A tile's first stage
// holds x. Each of the others holds, for 64 channels of the wide map, the first weights, the addend
// and the second weights. `shape` and the epilogue are those of the second convolution.
// Threads: as in pipeline.cuh. Blocks are persistent, and both consumers share a tile.
// Defines:
//   STAGES                buffers in the ring
//   FIRST_FUNCTION        the first convolution's activation: a Function without parameters
//   SAVES_PREACTIVATION   whether that function's input is stored too
#include "conv/sm90/pipeline.cuh"
#include "conv/warp_epilogue.cuh"

static_assert(TILE_M == 128 && CONSUMERS == 2 && !PING_PONG && !POOLS);
constexpr Function FIRST_ACTIVATION = Function::FIRST_FUNCTION;
constexpr int ADDEND = 2 * BLOCK_BYTES, SECOND_WEIGHTS = 4 * BLOCK_BYTES;  // offsets in a stage
constexpr int STAGE_BYTES = SECOND_WEIGHTS + B_BYTES;

using Output = WarpEpilogue<1, 16, TILE_N>;

// A warp's 16 rows of the wide map, on their way from registers to memory.
struct WideRows {
  u32 staging;  // the warp's buffer, as an offset in shared memory
  int first_pixel, first_channel;

  DEVICE void stage(const BlockFragments& pairs) const {
    const u32 lane = volatile_lane();
    const u32 own = staging + Block::offset(lane / 4, 0) + lane % 4 * 4;
    __syncwarp();  // every lane has read the previous rows
    UNROLLED for (int i = 0; i < 16; ++i) {
      *(u32*)Block::address(own, Block::offset(i % 2 * 8, i / 2 * 8)) = pairs[i / 4][i % 4];
    }
    __syncwarp();
  }

  DEVICE void store(const Shape& shape, bf16* to, u8* mask) const {
    const u32 lane = volatile_lane();
    const u32 own = staging + Block::offset(lane / 8, lane % 8 * 8);
    StoredPack<bf16> packs[4];
    UNROLLED for (int pass = 0; pass < 4; ++pass) {
      packs[pass].chunks[0] = *(const uint4*)Block::address(own, Block::offset(4 * pass, 0));
    }
    UNROLLED for (int pass = 0; pass < 4; ++pass) {
      const int pixel = first_pixel + 4 * pass + lane / 8, channel = first_channel + lane % 8 * 8;
      const u32 at = u32(pixel) * shape.source.c + channel;
      if (pixel >= shape.pixels || channel >= shape.source.c) continue;
      *(uint4*)(to + at) = packs[pass].chunks[0];
      if (mask) mask[at / 8] = positive_bits(packs[pass].values());
    }
  }
};

// Loads one k-step of a warp's 16 rows of a block, as an A operand.
DEVICE void load_fragments(u32 (&to)[4], const char* block, int step) {
  const u32 lane = threadIdx.x % 32;
  const u32 own = Block::offset(threadIdx.x % 128 / 32 * 16 + lane % 16, lane / 16 * 8);
  ldmatrix_x4(to, block + (opaque(own) ^ 32 * step));
}

// x's second block starts at `second_channel` of its source, and at `second_row` of the weights.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_back_to_back(const __grid_constant__ TensorMap source,
                   const __grid_constant__ TensorMap second_source,
                   const __grid_constant__ TensorMap first_weights,
                   const __grid_constant__ TensorMap wide_addend,
                   const __grid_constant__ TensorMap second_weights, int second_channel,
                   int second_row, int adds, const float* wide_scale, const float* wide_bias,
                   bf16* wide, bf16* wide_preactivation, u8* wide_mask, const Shape shape,
                   EPILOGUE_PARAMETERS, const Step* step, float* partials) {
  wait_for_predecessors();
  char* const first_stage = dynamic_shared() + CONSUMER_WARPS * Output::STAGING_BYTES;
  const Buffers stages = {first_stage, STAGE_BYTES, STAGES};
  Pipeline pipeline{stages, (u64*)stages.end()};
  pipeline.init();
  const int warp = warp_index();

  if (warp >= CONSUMER_WARPS) {
    if (!become_producer()) return;
    #pragma unroll 1
    for (int m0 = blockIdx.x * TILE_M; m0 < shape.pixels; m0 += gridDim.x * TILE_M) {
      pipeline.acquire(2 * A_BYTES);
      UNROLLED for (int m = 0; m < TILE_M; m += 64) {
        char* const to = pipeline.stage() + 2 * m * ROW_BYTES;
        tma_load(to, source, pipeline.full(), 0, m0 + m, 0);
        tma_load(to + BLOCK_BYTES, second_source, pipeline.full(), second_channel, m0 + m, 0);
      }
      pipeline.advance();
      #pragma unroll 1
      for (int channel = 0; channel < shape.source.c; channel += 64, pipeline.advance()) {
        char* const stage = pipeline.stage();
        pipeline.acquire(STAGE_BYTES - (adds ? 0 : A_BYTES));
        UNROLLED for (int m = 0; m < TILE_M; m += 64) {
          char* const to = stage + ADDEND + m * ROW_BYTES;
          if (adds) tma_load(to, wide_addend, pipeline.full(), channel, m0 + m, 0);
        }
        tma_load(stage, first_weights, pipeline.full(), channel, 0, 0);
        tma_load(stage + BLOCK_BYTES, first_weights, pipeline.full(), channel, second_row, 0);
        load_weights(stage + SECOND_WEIGHTS, second_weights, pipeline.full(), 0, channel, 0);
      }
    }
  } else {
    become_consumer();
    float4* const affine = (float4*)pipeline.end();  // two channels' scales, and their biases
    #pragma unroll 1
    for (u32 pair = threadIdx.x; pair < 32 * channel_blocks(shape); pair += 32 * CONSUMER_WARPS) {
      const bool exists = 2 * pair < shape.source.c;
      const float2 a = wide_scale && exists ? load_pair(wide_scale + 2 * pair) : make_float2(1, 1);
      const float2 b = wide_bias && exists ? load_pair(wide_bias + 2 * pair) : float2{};
      affine[pair] = make_float4(a.x, a.y, b.x, b.y);
    }
    join_consumers();
    Output out{shape, EPILOGUE, u32(warp * Output::STAGING_BYTES), 0, step};

    #pragma unroll 1
    for (int m0 = blockIdx.x * TILE_M; m0 < shape.pixels; m0 += gridDim.x * TILE_M) {
      const int first_pixel = m0 + 16 * warp;
      out.prefetch(Phase(shape), first_pixel);
      BlockFragments x[2];
      pipeline.wait();
      UNROLLED for (int k = 0; k < 8; ++k) {
        const char* const block = pipeline.stage() + (warp / 4 * 2 + k / 4) * BLOCK_BYTES;
        load_fragments(x[k / 4][k % 4], block, k % 4);
      }
      fence_async_proxy();
      pipeline.release();

      float narrow[TILE_N / 64][32] = {};
      #pragma unroll 1
      for (int channel = 0; channel < shape.source.c; channel += 64) {
        const char* const stage = pipeline.stage();
        float acc[1][32] = {};
        fence_accumulators(acc);
        fence_accumulators(narrow);
        pipeline.wait();
        wgmma_fence();
        UNROLLED for (int k = 0; k < 2; ++k) issue_wgmmas(acc, x[k], stage + k * BLOCK_BYTES);
        wgmma_commit();
        wgmma_wait<0>();
        fence_accumulators(acc);

        BlockFragments pairs = {}, before;
        UNROLLED for (int i = 0; i < 16; ++i) {
          const char* const added = stage + ADDEND + warp / 4 * BLOCK_BYTES;
          if (adds && i % 4 == 0) load_fragments(pairs[i / 4], added, i / 4);
          u32& pair = pairs[i / 4][i % 4];
          const float4 a = affine[channel / 2 + i / 2 * 4 + threadIdx.x % 4];
          const float low = acc[0][2 * i] * a.x + a.z + bf16::low(pair);
          const float high = acc[0][2 * i + 1] * a.y + a.w + bf16::high(pair);
          before[i / 4][i % 4] = round_pair<Format::bf16>(low, high);
          pair = round_pair<Format::bf16>(activate<FIRST_ACTIVATION>(low),
                                          activate<FIRST_ACTIVATION>(high));
        }
        fence_async_proxy();  // for the addend; later, it would wait for the stores
        const WideRows rows = {out.staging, first_pixel, channel};
        rows.stage(pairs);
        wgmma_fence();
        issue_wgmmas(narrow, pairs, stage + SECOND_WEIGHTS);
        wgmma_commit();
        rows.store(shape, wide, wide_mask);
        if (SAVES_PREACTIVATION) {
          rows.stage(before);
          rows.store(shape, wide_preactivation, nullptr);
        }
        wgmma_wait<0>();
        fence_accumulators(narrow);
        pipeline.release();
      }
      out.store((const Output::Accumulators&)narrow, Phase(shape), first_pixel);
    }
    out.store_block_sums(partials, blockIdx.x, CONSUMER_WARPS, 1, [] { join_consumers(); });
  }
}
