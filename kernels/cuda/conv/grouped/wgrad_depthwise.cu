// Partial weight and bias gradients of a depthwise convolution, for wgrad_reduce.cu to add up.
//
// Layout: as in strips.cuh. `workspace` is gridDim.y x (TAPS + HAS_BIAS) x C; the bias is last.
// Threads: as in depthwise.cuh. A thread accumulates every tap of its channel, and its window holds
// the rows of dy that the step's rows of x reach.
// Defines:
//   HAS_BIAS   whether there is a bias gradient
#include "conv/grouped/depthwise.cuh"

constexpr int GRADIENTS = TAPS + HAS_BIAS;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_depthwise(const Working* __restrict__ x, const Working* __restrict__ dy, const Shape shape,
                float* __restrict__ workspace, const Tiling tiling) {
  wait_for_predecessors();
  const int channel = tiling.channel();
  SourceStream x_stream(x, shape.source, 0);
  RowStream<1, TILE_W> dy_stream(dy, shape.destination, SourceStream::BYTES);
  float acc[GRADIENTS] = {};

  #pragma unroll 1
  for (int tile = blockIdx.y; tile < tiling.tiles; tile += gridDim.y) {
    const Strip strip(shape, tiling, tile);
    // After the bottom row of dy, the steps go on for as long as x has rows that it reaches.
    const int after_x = ceil_div(shape.source.h + SOURCE_PADDING, SOURCE_ROWS);
    const int end = max(min(strip.bottom + TILE_H - 1, after_x), strip.bottom);
    start_source(x_stream, strip, channel, strip.top, end);
    dy_stream.start(strip, channel, strip.x, strip.top, strip.bottom);
    float window[TILE_H][TILE_W] = {};

    const auto visit = [&](int step) {
      push_row(window, dy_stream, step);
      UNROLLED for (int i = 0; i < (HAS_BIAS ? TILE_W : 0); ++i) acc[GRADIENTS - 1] += window[0][i];
      if ((step + 1) * SOURCE_ROWS <= SOURCE_PADDING) return;

      UNROLLED for (int r = 0; r < SOURCE_ROWS; ++r) {
        float values[SOURCE_COLUMNS];
        x_stream.read(step, r, values);
        UNROLLED for (int tap_h = r; tap_h < AxisH::SIZE; tap_h += SOURCE_ROWS) {
          for_each_product([&](int i, int tap, int column) {
            acc[tap_h * AxisW::SIZE + tap] += values[column] * window[tap_h / SOURCE_ROWS][i];
          });
        }
      }
    };
    for_each_step(strip.top, end, visit, x_stream, dy_stream);
  }
  write_block_sums(acc, workspace, shape.destination.c, tiling.log_packs);
}
