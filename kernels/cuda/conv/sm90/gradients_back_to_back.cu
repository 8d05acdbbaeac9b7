// A narrowing 1 x 1 convolution's dgrad and wgrad, and the wgrad of the widening one before it, in
// one pass over the wide map x and its gradient dx; see ops.BackToBackGradients.
//
// A consumer takes 64 channels of x, and keeps both weight gradients of those in registers. It
// computes dx transposed, with a row for each channel. Once rounded, those accumulators are the A
// operand of the first convolution's wgrad, which is therefore transposed too.
//
// Layout: as in conv/wgrad.cu, and `shape` is the narrowing convolution's. Shared memory holds the
// block's weights, the stages and a row of zeros. A stage has 64 pixels of each map, as two blocks
// of 64 channels, which TMA fills up with zeros. dx is staged in the addend's place. The second
// block of `first_x` is from `shortcut_x`, which may be the same map again.
// Threads: as in pipeline.cuh. blockIdx.x takes 128 channels of x, and blockIdx.y is the split of
// the pixels.
// Defines:
//   STAGES             buffers in the ring
//   AT_PREACTIVATION   whether `addend` is instead the preactivation, for the derivative
//   THROUGH_NORM       whether `dy` has yet to go through the gradient of a batch norm
#include "common/functions.cuh"
#include "conv/sm90/wgrad.cuh"
#include "norm/batch_gradient.cuh"

static_assert(TILE_M == 128 && TILE_N == 128 && CONSUMERS == 2 && !PING_PONG && !ACCUMULATE);
// Where each map starts in a stage.
constexpr int DY = 0, X = A_BYTES, ADDEND = 2 * A_BYTES, FIRST_X = 3 * A_BYTES;
constexpr int NORM_INPUT = 4 * A_BYTES;
constexpr int STAGE_BYTES = (4 + THROUGH_NORM) * A_BYTES, WEIGHT_BYTES = 4 * BLOCK_BYTES;

// To go through a block by whole packs, a consumer's thread takes these in 4 passes.
DEVICE u32 pack_row(int pass) { return 16 * pass + threadIdx.x % 128 / 8; }
DEVICE u32 pack_column() { return threadIdx.x % 8 * 8; }
DEVICE u32 pack_offset(int pass) {
  return Block::offset(pack_row(0), pack_column()) + 16 * pass * ROW_BYTES;
}

// Batch norm's gradient, for this thread's pack of dy's channels.
struct NormGradient {
  Pack scale;
  BatchGradient batch;
  u32 live_pixels;

  // In place, on one block of a stage.
  DEVICE void apply(char* dy, const char* norm_input, u32 first_pixel) const {
    Pack g[4], x[4];
    UNROLLED for (int pass = 0; pass < 4; ++pass) {
      g[pass] = load_pack((const bf16*)(dy + pack_offset(pass)));
      x[pass] = load_pack((const bf16*)(norm_input + pack_offset(pass)));
    }
    UNROLLED for (int pass = 0; pass < 4; ++pass) {
      StoredPack<bf16> result;
      FOR_PACK(k) g[pass][k] = scale[k] * g[pass][k] + batch.at(x[pass], k);
      store_pack((bf16*)result.chunks, g[pass]);
      const bool is_live = first_pixel + pack_row(pass) < live_pixels;
      *(uint4*)(dy + pack_offset(pass)) = is_live ? result.chunks[0] : uint4{};
    }
  }
};

// The addend has every `stride`-th row and column of dx. That is 1 or 2, or 0 if there is none.
struct Addend {
  const Shape& shape;
  u32 stride;

  DEVICE bool has(u32 pixel) const {
    const Point p = shape.unravel(pixel);
    return (stride > 0) & !((p.h | p.w) & stride / 2);
  }

  // How many of its pixels come before that pixel of dx.
  DEVICE u32 before(u32 pixel) const {
    const Point p = shape.unravel(pixel);
    const auto kept = [&](u32 length) { return (length + stride / 2) >> stride / 2; };
    const u32 rows = p.n * kept(shape.source.h) + kept(p.h);
    return rows * kept(shape.source.w) + kept(p.h & stride / 2 ? 0 : p.w);
  }
};

// Stores 64 rows of the first convolution's weight gradient, from `first_row` on. `acc` holds them
// transposed, and `sums` is this thread's part of the bias gradient.
DEVICE void store_transposed(const Gradients& to, const float (&acc)[32], const float (&sums)[2],
                             int first_row, int first_column) {
  const u32 lane = threadIdx.x % 32;
  UNROLLED for (int half = 0; half < 2; ++half) {
    const int column = first_column + 8 * half + lane / 4;
    float sum = sums[half] + __shfl_xor_sync(FULL_MASK, sums[half], 1);
    sum += __shfl_xor_sync(FULL_MASK, sum, 2);
    if (column >= to.columns) continue;
    if (to.d_bias && first_row == 0 && lane % 4 == 0) to.d_bias[column] = sum;
    UNROLLED for (int i = 0; i < 16; ++i) {
      const int row = first_row + i / 2 * 8 + lane % 4 * 2 + i % 2;
      const float value = acc[i / 2 * 4 + 2 * half + i % 2];
      if (row < to.weight_rows) to.d_weights[row * to.columns + column] = value;
    }
  }
}

// The second block of `first_x` starts at `shortcut_channel` of `shortcut_x`.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
gradients_back_to_back(const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap x,
                       const __grid_constant__ TensorMap addend,
                       const __grid_constant__ TensorMap first_x,
                       const __grid_constant__ TensorMap shortcut_x,
                       const __grid_constant__ TensorMap norm_input,
                       const __grid_constant__ TensorMap weights, const Shape shape, bf16* dx,
                       float* d_weights, float* d_bias, int channels, float* first_d_weights,
                       float* first_d_bias, int first_rows, float* shortcut_d_weights,
                       float* shortcut_d_bias, int shortcut_rows, int shortcut_channel,
                       u32 addend_stride, Divisor tiles_n, const float* norm_scale,
                       const float* mean, const float* inverse_std, const float* d_shift,
                       const float* d_scale, const Step* step) {
  wait_for_predecessors();
  const WgradBlock own(d_weights, d_bias, channels, shape.destination.c, tiles_n);
  const int m0 = own.tile_m * TILE_M;
  const int k_tiles = (shape.pixels + 63u) / 64;
  const Addend added = {shape, addend_stride};
  const Buffers stages = {dynamic_shared() + WEIGHT_BYTES, STAGE_BYTES, STAGES};
  const Buffers zeros = {stages.end(), ROW_BYTES, 1};
  Pipeline pipeline{stages, (u64*)zeros.end()};
  zeros.clear(0, ROW_BYTES);
  pipeline.init(own.bias_warps());
  const int warp = warp_index();

  if (warp >= CONSUMER_WARPS) {
    const bool is_producer = become_producer();
    own.sum_bias(warp, pipeline, own.count_of(k_tiles), DY, 64);
    if (!is_producer) return;
    #pragma unroll 1
    for (int k_tile = own.first_of(k_tiles); k_tile >= 0; k_tile -= gridDim.y) {
      const bool with_weights = k_tile == own.first_of(k_tiles);
      const int pixel = 64 * k_tile, addend_pixel = added.before(pixel);
      pipeline.acquire(STAGE_BYTES - (added.stride ? 0 : A_BYTES) + with_weights * WEIGHT_BYTES);
      u64* const full = pipeline.full();
      UNROLLED for (int i = 0; i < 2; ++i) {
        char* const to = pipeline.stage() + i * BLOCK_BYTES;
        tma_load(to + X, x, full, m0 + 64 * i, pixel, 0);
        if (added.stride) tma_load(to + ADDEND, addend, full, m0 + 64 * i, addend_pixel, 0);
        tma_load(to + DY, dy, full, 64 * i, pixel, 0);
        if (THROUGH_NORM) tma_load(to + NORM_INPUT, norm_input, full, 64 * i, pixel, 0);
        tma_load(to + FIRST_X, i ? shortcut_x : first_x, full, i * shortcut_channel, pixel, 0);
      }
      #pragma unroll 1
      for (int i = 0; i < 4 * with_weights; ++i) {
        tma_load(dynamic_shared() + i * BLOCK_BYTES, weights, full, i % 2 * 64, m0 + i / 2 * 64, 0);
      }
      pipeline.advance();
    }
  } else {
    become_consumer();
    const int consumer = warp / 4;
    NormGradient norm = {};
    if (const int c = 64 * consumer + pack_column(); THROUGH_NORM && c < shape.destination.c) {
      norm.scale = load_pack(norm_scale + c);
      norm.live_pixels = step->live * shape.source.h * shape.source.w;
      norm.batch = BatchGradient::of(load_pack(d_shift + c), load_pack(d_scale + c), norm.scale,
                                     load_pack(mean + c), load_pack(inverse_std + c),
                                     norm.live_pixels);
    }
    Accumulators second = {};
    float first[2][32] = {}, sums[2] = {};
    #pragma unroll 1
    for (int k_tile = own.first_of(k_tiles); k_tile >= 0; k_tile -= gridDim.y) {
      const u32 first_pixel = 64 * k_tile;
      const char* const stage = pipeline.stage();
      char* const own_blocks = pipeline.stage() + consumer * BLOCK_BYTES;
      char* const staged = own_blocks + ADDEND;
      float acc[1][32];
      fence_accumulators(first);
      fence_accumulators(second);
      pipeline.wait();
      if constexpr (THROUGH_NORM) {
        norm.apply(own_blocks + DY, own_blocks + NORM_INPUT, first_pixel);
        fence_async_proxy();
        join_consumers();
      }
      wgmma_fence();
      UNROLLED for (int k = 0; k < 2; ++k) {
        const char* const filters = dynamic_shared() + (2 * consumer + k) * BLOCK_BYTES;
        issue_wgmmas<Major::K, Major::K, 4>(acc, filters, stage + DY + k * BLOCK_BYTES, 0, 0, k);
      }
      wgmma_commit();
      issue_wgmmas<Major::MN, Major::MN, 4>(second, own_blocks + X, stage + DY);
      wgmma_commit();

      // Each lane names a pixel and a pack of channels, for ldmatrix and stmatrix to transpose.
      const u32 lane = volatile_lane();
      const u32 row = lane / 16 * 8 + lane % 8, column = warp % 4 * 16 + lane / 8 % 2 * 8;
      const u32 own_chunk = Block::offset(row, column);
      BlockFragments pairs;
      UNROLLED for (int step = 0; step < 4; ++step) {
        const u32 pixel = first_pixel + 16 * step + row;
        const u32 addend_row = added.before(pixel) - added.before(first_pixel);
        const char* const from = staged + opaque(Block::offset(addend_row, column));
        ldmatrix_x4_trans(pairs[step], added.has(pixel) ? from : zeros[0] + own_chunk % ROW_BYTES);
      }
      __syncwarp();  // dx overwrites rows of a strided addend that later steps read
      wgmma_wait<1>();
      fence_accumulators(acc);

      UNROLLED for (int step = 0; step < 4; ++step) {
        const u32 chunk = own_chunk + 16 * step * ROW_BYTES;
        u32 activated[4] = {};
        if (!AT_PREACTIVATION) ldmatrix_x4_trans(activated, own_blocks + X + chunk);
        UNROLLED for (int i = 0; i < 4; ++i) {
          const auto gradient = [&](float value, float other, float y) {
            if (AT_PREACTIVATION) return value * derivative_from_input(other);
            return (value + other) * derivative_from_output(y);
          };
          const float* const values = &acc[0][8 * step + 2 * i];
          u32& pair = pairs[step][i];
          pair = round_pair<Format::bf16>(
              gradient(values[0], bf16::low(pair), bf16::low(activated[i])),
              gradient(values[1], bf16::high(pair), bf16::high(activated[i])));
          sums[i % 2] += bf16::low(pair) + bf16::high(pair);
        }
        stmatrix_x4_trans(staged + chunk, pairs[step]);
      }
      wgmma_fence();
      issue_wgmmas(first, pairs, stage + FIRST_X);
      wgmma_commit();

      join_warpgroup(consumer);
      uint4 packs[4];
      UNROLLED for (int pass = 0; pass < 4; ++pass) {
        packs[pass] = *(const uint4*)(staged + pack_offset(pass));
      }
      fence_async_proxy();  // later, it would wait for the stores
      UNROLLED for (int pass = 0; pass < 4; ++pass) {
        const int pixel = first_pixel + pack_row(pass);
        const int channel = m0 + 64 * consumer + pack_column();
        if (pixel >= shape.pixels || channel >= channels) continue;
        *(uint4*)(dx + u32(pixel * channels + channel)) = packs[pass];
      }
      wgmma_wait<0>();
      fence_accumulators(first);
      fence_accumulators(second);
      pipeline.release();
    }

    const int channel = m0 + 16 * warp;
    own.gradients.store(second[0], channel, channels, 0);
    auto to = Gradients::of_block(first_d_weights, first_d_bias, first_rows, channels);
    store_transposed(to, first[0], sums, 0, channel);
    to = Gradients::of_block(shortcut_d_weights, shortcut_d_bias, shortcut_rows, channels);
    store_transposed(to, first[1], sums, shortcut_channel, channel);
  }
}
