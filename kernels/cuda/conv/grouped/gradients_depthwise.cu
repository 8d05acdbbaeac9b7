// dgrad and wgrad of a depthwise convolution, in one pass; see ops.DepthwiseGradients.
//
// Layout: as in wgrad_depthwise.cu. The geometry is dgrad's, so the source is dy.
// Threads: as in depthwise.cuh. A thread's window holds the rows of dy that the step's rows of x
// reach. Each product that adds dy * filter to dx has a twin, which adds dy * x to that tap's sum.
// Defines:
//   ACTIVATES_X   whether `x` is the function's input, rather than its output
#include "common/functions.cuh"
#include "conv/grouped/depthwise.cuh"

using XStream = RowStream<FINISHED_ROWS, TILE_W>;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
gradients_depthwise(const Working* __restrict__ x, const Working* __restrict__ dy,
                    const Working* __restrict__ weights, const Shape shape,
                    Working* __restrict__ dx, float* __restrict__ workspace, const Tiling tiling) {
  wait_for_predecessors();
  const Extent& size = shape.destination;
  const int channel = tiling.loaded_channel(size);
  SourceStream dy_stream(dy, shape.source, 0);
  XStream x_stream(x, size, SourceStream::BYTES);
  const Transposer transposer(SourceStream::BYTES + XStream::BYTES);
  float filter[TAPS], sums[TAPS] = {};
  load_filter(filter, weights, size.c, channel);

  #pragma unroll 1
  for (int tile = blockIdx.y; tile < tiling.tiles; tile += gridDim.y) {
    const Strip strip(shape, tiling, tile);
    const OutputColumn column(size, strip, channel);
    const u32 rows = strip.bottom - strip.top;

    const int first_finishing = (strip.top + AxisH::PADDING) / FINISHED_ROWS;
    const int first = max(first_finishing - (WINDOW_STEPS - 1), 0);
    const int end = (strip.bottom - 1 + AxisH::PADDING) / FINISHED_ROWS + 1;
    const int first_row = first * FINISHED_ROWS - AxisH::PADDING;
    start_source(dy_stream, strip, channel, first, end);
    x_stream.start(strip, channel, strip.x, first_row, strip.bottom);
    u32 y = first_row - strip.top;  // it wraps around while the window fills
    float window[WINDOW_STEPS][SOURCE_COLUMNS] = {};

    const auto visit = [&](int step) {
      push_row(window, dy_stream, step);
      float finished[FINISHED_ROWS][TILE_W] = {};
      UNROLLED for (int row = 0; row < FINISHED_ROWS; ++row) {
        if (y + row >= rows) continue;
        float stored[TILE_W], inputs[TILE_W];
        x_stream.read(step, row, stored);
        UNROLLED for (int i = 0; i < TILE_W; ++i) {
          inputs[i] = ACTIVATES_X ? activate(stored[i]) : stored[i];
        }
        UNROLLED for (int tap_h = row; tap_h < AxisH::SIZE; tap_h += FINISHED_ROWS) {
          for_each_product([&](int i, int tap, int source) {
            const float gradient = window[tap_h / FINISHED_ROWS][source];
            finished[row][i] += gradient * filter[tap_h * AxisW::SIZE + tap];
            sums[tap_h * AxisW::SIZE + tap] += gradient * inputs[i];
          });
        }
        UNROLLED for (int i = 0; i < TILE_W; ++i) {
          finished[row][i] *=
              ACTIVATES_X ? derivative_from_input(stored[i]) : derivative_from_output(stored[i]);
        }
      }
      transposer.write(finished);
      UNROLLED for (int row = 0; row < FINISHED_ROWS; ++row, ++y) {
        const Pack values = transposer.read(row);
        if (y < column.rows) store_pack(dx + column.offset(y), values);
      }
    };
    for_each_step(first, end, visit, dy_stream, x_stream);
  }
  write_block_sums(sums, workspace, size.c, tiling.log_packs);
}
