// fprop or dgrad of a depthwise convolution, with the fused epilogue and batch-norm moments.
//
// Layout: as in strips.cuh.
// Threads: as in depthwise.cuh. A thread's window holds the sums of the destination's unfinished
// rows. A step adds its source rows' products to them all, and so finishes the oldest.
// Defines:
//   ACTIVATES_SOURCE   whether the function applies to the source, in place of any epilogue
#include "conv/epilogue.cuh"
#include "conv/grouped/depthwise.cuh"

// At a step, the window's first row is step * FINISHED_ROWS - LAG.
constexpr int LAG = DGRAD ? AxisH::PADDING : WINDOW_STEPS - 1;

using Window = float[TILE_H][TILE_W];

// Where FMAs follow, sliding costs nothing: the first of each sum writes to the sum's new register.
// `Alone`, it adds zeros, or the compiler would share its moves with the steps that need none.
template <bool Alone> DEVICE void slide(Window& window) {
  UNROLLED for (int row = 0; row < TILE_H; ++row) {
    const int from = row + FINISHED_ROWS;
    UNROLLED for (int i = 0; i < TILE_W; ++i) {
      window[row][i] = from >= TILE_H ? 0 : Alone ? window[from][i] + 0 : window[from][i];
    }
  }
}

DEVICE void convolve(Window& window, const SourceStream& stream, int step,
                     const float (&filter)[TAPS]) {
  UNROLLED for (int r = 0; r < SOURCE_ROWS; ++r) {
    float values[SOURCE_COLUMNS];
    stream.read(step, r, values);
    if constexpr (ACTIVATES_SOURCE) {
      UNROLLED for (float& value : values) value = activate(value);
    }
    UNROLLED for (int row = 0; row < TILE_H; ++row) {
      const int tap_h = DGRAD ? row : (TILE_H - 1 - row) * SOURCE_ROWS + r;
      if (tap_h >= AxisH::SIZE) continue;
      for_each_product([&](int i, int tap, int column) {
        window[row][i] += values[column] * filter[tap_h * AxisW::SIZE + tap];
      });
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_depthwise(const Working* __restrict__ source, const Working* __restrict__ weights,
                      const Shape shape, EPILOGUE_PARAMETERS, const Step* batch, float* moments,
                      const Tiling tiling) {
  wait_for_predecessors();
  const Extent& size = shape.destination;
  const int channel = tiling.loaded_channel(size);
  const Epilogue epilogue = EPILOGUE;
  const Epilogue::Affine affine = epilogue.load_affine(channel);
  PartialSums<THREADS> sums = {tiling.block(size)};
  SourceStream stream(source, shape.source, 0);
  const Transposer transposer(SourceStream::BYTES);
  float filter[TAPS];
  load_filter(filter, weights, size.c, channel);

  #pragma unroll 1
  for (int tile = blockIdx.y; tile < tiling.tiles; tile += gridDim.y) {
    const Strip strip(shape, tiling, tile);
    const OutputColumn column(size, strip, channel);
    const bool is_counted = MOMENTS && strip.image < batch->live;

    // `y` counts from the strip's top, so it wraps around while the window fills. The epilogue's
    // inputs are loaded a step ahead. Prefetching them to L2 is slower, as it takes whole lines.
    Epilogue::Inputs inputs[FINISHED_ROWS] = {};
    const auto load_inputs = [&](u32 y) {
      UNROLLED for (int row = 0; row < FINISHED_ROWS; ++row, ++y) {
        if (y < column.rows) inputs[row] = epilogue.load_inputs(column.offset(y));
      }
    };
    const auto finish = [&](int row, u32 y) {
      Pack values = transposer.read(row);
      if (y >= column.rows) return;
      const u32 at = column.offset(y);
      if (!ACTIVATES_SOURCE) values = epilogue.apply(values, at, affine, inputs[row]);
      store_pack(output + at, values);
      if (is_counted) sums.add_moments(true, as_stored(output, values));
    };

    // The steps before the one that finishes the top row fill the window, unless they read padding.
    const int first_finishing = (strip.top + LAG) / FINISHED_ROWS;
    const int first_reading = min(first_finishing, SOURCE_PADDING / SOURCE_ROWS);
    const int first = max(first_finishing - (WINDOW_STEPS - 1), first_reading);
    const int end = (strip.bottom - 1 + LAG) / FINISHED_ROWS + 1;
    start_source(stream, strip, channel, first, end);
    u32 y = in_register(first * FINISHED_ROWS - LAG - strip.top);
    load_inputs(y);
    Window window = {};
    const auto visit = [&](int step) {
      if (step * SOURCE_ROWS - SOURCE_PADDING < shape.source.h) {
        slide<false>(window);
        convolve(window, stream, step, filter);
      } else {  // below the source's last row
        slide<true>(window);
      }
      transposer.write(window);
      UNROLLED for (int row = 0; row < FINISHED_ROWS; ++row) finish(row, y++);
      load_inputs(y);
    };
    for_each_step(first, end, visit, stream);
  }
  if constexpr (MOMENTS) sums.write(moments);
}
