// wgrad of a 3 x 3 convolution of stride 1, which loads each pixel once instead of for each tap.
//
// A halo tile is some rows of one image, plus the border that their windows read. In shared memory
// each pixel is one row of a wgmma operand, and image rows are a fixed pitch apart. The operand of
// every tap is then the same tile, starting at a later pixel. Such a start need not be a multiple
// of 8 rows, because the hardware derives the swizzle from the address alone. The zeros to the left
// of an image row also serve as the right padding of the row above.
//
// Layout: as in conv/wgrad.cu. A stage holds a halo tile of x, and then the pixels of dy at the
// same pitch. Those of the pixels that are not in the image, or not in the tile, are zero.
// Threads: as in pipeline.cuh. blockIdx.x is (64 inputs, 64 outputs), and blockIdx.y splits the
// halo tiles. Each of the three consumers accumulates the three taps of one row of the filter.
// Defines: only those of the headers.
#include "conv/sm90/wgrad.cuh"

static_assert(CONSUMERS == AxisH::SIZE && MMAS_M == AxisW::SIZE && TILE_N == 64);

// The tiles' sizes; wgrad_tiles.py's HALO. As an argument, they let any images share a kernel.
struct Halo {
  Divisor tiles_per_image;
  int row_bytes;  // the pitch
  int rows;       // of dy
  int bytes;      // of x's part of a stage, including what the last taps read past the loaded part
  int pixels;     // of dy's part: a multiple of 16
  int stages;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_halo(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
           const Halo halo, const Shape shape, float* d_weights, float* d_bias, int weight_rows,
           Divisor tiles_n) {
  wait_for_predecessors();
  const WgradBlock own(d_weights, d_bias, weight_rows, shape.destination.c, tiles_n);
  const int first_input = own.tile_m * 64;
  const int tiles = shape.batch * halo.tiles_per_image.value;
  const int x_bytes = (halo.rows + AxisH::SPAN) * halo.row_bytes;
  const int dy_bytes = halo.rows * halo.row_bytes;

  const Buffers stages = {dynamic_shared(), halo.bytes + halo.pixels * ROW_BYTES, halo.stages};
  Pipeline pipeline{stages, (u64*)stages.end()};
  stages.clear(x_bytes, halo.bytes);
  stages.clear(halo.bytes + dy_bytes, stages.bytes);
  pipeline.init(own.bias_warps());
  const int warp = warp_index();

  if (warp >= CONSUMER_WARPS) {
    const bool is_producer = become_producer();
    own.sum_bias(warp, pipeline, own.count_of(tiles), halo.bytes, halo.pixels);
    if (!is_producer) return;
    #pragma unroll 1
    for (int index = own.first_of(tiles); index >= 0; index -= gridDim.y) {
      const int image = index / halo.tiles_per_image;
      const int top = index % halo.tiles_per_image * halo.rows;
      pipeline.acquire(x_bytes + dy_bytes);
      tma_load(pipeline.stage(), x, pipeline.full(), first_input, CORNER_W, top + CORNER_H, image);
      tma_load(pipeline.stage() + halo.bytes, dy, pipeline.full(), own.n0, 0, top, image);
      pipeline.advance();
    }
  } else {
    become_consumer();
    const int first_tap = warp / 4 * MMAS_M;
    const int a_offset = warp / 4 * AxisH::TAP_STRIDE * halo.row_bytes;
    __builtin_assume(halo.pixels > 0);  // or ptxas would wait after every wgmma
    Accumulators acc = {};
    pipeline.consume(warp / 4, acc, own.count_of(tiles), [&](const char* stage, int) {
      #pragma unroll 1
      for (int pixel = 0; pixel < halo.pixels; pixel += 16) {
        const char* from = stage + pixel * ROW_BYTES;
        issue_wgmmas<Major::MN, Major::MN, 1>(acc, from + a_offset, from + halo.bytes,
                                              AxisW::TAP_STRIDE * ROW_BYTES);
      }
    });
    UNROLLED for (int m = 0; m < MMAS_M; ++m) {
      const int tap_start = (first_tap + m) * shape.source.c;
      const int m0 = tap_start + first_input + warp % 4 * 16;
      own.gradients.store(acc[m], m0, tap_start + shape.source.c, own.n0);
    }
  }
}
