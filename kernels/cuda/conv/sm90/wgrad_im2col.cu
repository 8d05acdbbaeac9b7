// Two-dimensional wgrad in the wgmma tier, with TMA's im2col mode gathering the windows.
//
// Layout: the GEMM is that of conv/wgrad.cu, except that M comes in blocks of 64 channels of one
// tap, and has no row for the bias. A consumer takes one such block. A stage holds 64 pixels.
// Threads: as in pipeline.cuh. blockIdx.x is (M tile, N tile), and blockIdx.y the split of K.
// Defines:
//   STAGES   buffers in the ring
#include "conv/sm90/wgrad.cuh"

static_assert(MMAS_M == 1);
constexpr int STAGE_BYTES = A_BYTES + B_BYTES;

// wgrad_tiles.py's FILTER. Only TMA's coordinates depend on it, so all filters share a kernel.
struct Filter {
  Divisor width;
  int taps;
  int stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
             const Filter filter, const Shape shape, float* d_weights, float* d_bias,
             int weight_rows, Divisor tiles_n) {
  wait_for_predecessors();
  const WgradBlock own(d_weights, d_bias, weight_rows, shape.destination.c, tiles_n);
  const int tile_block = own.tile_m * CONSUMERS;  // the tile's first block of M
  const int k_tiles = (shape.pixels + 63u) / 64;
  const u32 tap_blocks = channel_blocks(shape);
  const int weight_blocks = filter.taps * tap_blocks;
  const int loaded_blocks = min(weight_blocks - tile_block, CONSUMERS);

  const Buffers stages = {dynamic_shared(), STAGE_BYTES, STAGES};
  Pipeline pipeline{stages, (u64*)stages.end()};
  pipeline.init(own.bias_warps() - 4 * (CONSUMERS - loaded_blocks));
  const int warp = warp_index();

  if (warp >= CONSUMER_WARPS) {
    const bool is_producer = become_producer();
    own.sum_bias(warp, pipeline, own.count_of(k_tiles), A_BYTES, 64);
    if (!is_producer) return;
    // Each block's first channel, and its tap's place in a window.
    int channels[CONSUMERS], tap_h[CONSUMERS], tap_w[CONSUMERS];
    UNROLLED for (int m = 0; m < CONSUMERS; ++m) {
      const u32 tap = (tile_block + m) / tap_blocks;
      channels[m] = (tile_block + m) % tap_blocks * 64;
      tap_h[m] = tap / filter.width * filter.dilation_h;
      tap_w[m] = tap % filter.width * filter.dilation_w;
    }
    #pragma unroll 1
    for (int k_tile = own.first_of(k_tiles); k_tile >= 0; k_tile -= gridDim.y) {
      const Point first = shape.unravel(64 * k_tile);
      const int h = first.h * filter.stride_h - filter.padding_h;
      const int w = first.w * filter.stride_w - filter.padding_w;
      pipeline.acquire(loaded_blocks * BLOCK_BYTES + B_BYTES);
      UNROLLED for (int m = 0; m < CONSUMERS; ++m) {
        char* to = pipeline.stage() + m * BLOCK_BYTES;
        if (m >= loaded_blocks) continue;
        tma_load_im2col(to, x, pipeline.full(), channels[m], w, h, first.n, tap_w[m], tap_h[m]);
      }
      UNROLLED for (int n = 0; n < TILE_N; n += 64) {
        char* to = pipeline.stage() + A_BYTES + n * ROW_BYTES;
        tma_load(to, dy, pipeline.full(), own.n0 + n, 64 * k_tile, 0);
      }
      pipeline.advance();
    }
  } else {
    become_consumer();
    if (warp / 4 >= loaded_blocks) return;
    Accumulators acc = {};
    pipeline.consume(warp / 4, acc, own.count_of(k_tiles), [&](const char* stage, int) {
      const char* a = stage + warp / 4 * BLOCK_BYTES;
      issue_wgmmas<Major::MN, Major::MN, 4>(acc, a, stage + A_BYTES);
    });
    const int block = tile_block + warp / 4;
    const int tap_start = block / tap_blocks * shape.source.c;
    const int m0 = tap_start + block % tap_blocks * 64 + warp % 4 * 16;
    own.gradients.store(acc[0], m0, tap_start + shape.source.c, own.n0);
  }
}
