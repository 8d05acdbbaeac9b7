// One backward pass of pointwise.cu; ops.PointwiseGradient has the formulas.
//
// It computes g, the gradient before pooling: dy times the derivatives of dropout and of the
// activation, unpooled. From g it writes any of d_addend, dx and the per-channel sums of g and
// g * (x - mean) * inverse_std. The activation's derivative comes from y if that is given, and
// otherwise from x.
//
// Layout: every tensor is N x D x H x W x padded channels. y and argmax have the shape of dy.
// Threads: as in per_channel.cuh, over unpooling.cuh's cells of x. Each thread gathers from the
// windows that cover its cell, so no atomics are needed.
// Defines:
//   DY_TYPE, Y_TYPE, X_TYPE, ADDEND_TYPE, SCALE_TYPE, SHIFT_TYPE, MEAN_TYPE   the inputs' types
//   DX_TYPE, D_ADDEND_TYPE   the outputs' types
//   REDUCES                  whether to write partial sums for d_shift and d_scale
//   BATCH_STATISTICS         whether dx includes the gradient through the batch's mean and
//                            variance, for which an earlier kernel has summed d_shift and d_scale
//   FINISHES_SUMS            whether that kernel's partial sums are yet to be added up. If they are
//                            few, it is quicker for every block to do that than for a launch.
//   UNPOOLS                  whether dx goes on through the gradient of a 2 x 2 max pooling that
//                            gave x
#include "common/divisor.cuh"
#include "common/functions.cuh"
#include "common/per_channel.cuh"
#include "elementwise/unpooling.cuh"
#include "norm/batch_gradient.cuh"

static_assert(!UNPOOLS || CELL == 1);
constexpr int WINDOWS_IN_FLIGHT = CANDIDATES <= 4 ? CANDIDATES : 3;

#define FOR_CELL(p) UNROLLED for (int p = 0; p < CELL_PIXELS; ++p)

// Sums the gradients that each pixel of a cell gets from the windows that cover it.
DEVICE void unpool(Pack (&g)[CELL_PIXELS], const ChannelThread& thread, Row row, const DY_TYPE* dy,
                   const Y_TYPE* y, const ArgmaxIndex* argmax, const Target* targets) {
  const u32 image = row.index / IMAGE_CELLS, cell = row.index % IMAGE_CELLS;
  FOR_CELL(p) FOR_PACK(k) g[p][k] = -0.0f;  // adding to -0, unlike to +0, compiles to nothing
  #pragma unroll WINDOWS_IN_FLIGHT
  for (int candidate = 0; candidate < CANDIDATES; ++candidate) {
    const int window = output_of(cell, 0, candidate).index;
    const u32 at = thread.offset(POOLS ? image * OUTPUT_PIXELS + window : row.index);
    Pack term = load_pack(dy + at);
    const Pack output = load_pack(y + at);
    const auto indices = HAS_ARGMAX ? load_argmax(argmax + at) : ArgmaxPack<ArgmaxIndex>{};
    const float weight = tap_weight(window);
    FOR_PACK(k) {
      term[k] *= weight;
      term[k] *= dropout_factor(targets, image, window * thread.channels() + thread.channel + k);
      if (given<Y_TYPE>) term[k] *= derivative_from_output(output[k]);
    }
    FOR_CELL(p) {
      const PoolTap link = output_of(cell, p, candidate);
      FOR_PACK(k) {
        if (link.valid & (!HAS_ARGMAX || indices[k] == link.tap)) g[p][k] += term[k];
      }
    }
  }
}

// Returns the totals of this thread's channels, which the first row of threads also writes out.
DEVICE ChannelSums finish_sums(const ChannelThread& thread, const float* partials, int count,
                               float* d_shift, float* d_scale) {
  ChannelSums sums = {thread.block};
  #pragma unroll 4
  for (int i = threadIdx.y; i < count; i += blockDim.y) {
    const Pack sum = load_pack(partials + thread.offset(2 * i));
    const Pack dot = load_pack(partials + thread.offset(2 * i + 1));
    FOR_PACK(k) sums.sum[k] += sum[k];
    FOR_PACK(k) sums.dot[k] += dot[k];
  }
  sums.all_reduce(threadIdx.x);
  if (blockIdx.y == 0 && threadIdx.y == 0) {
    store_pack(d_shift + thread.channel, sums.sum);
    store_pack(d_scale + thread.channel, sums.dot);
  }
  return sums;
}

// `rows` and `pixels` count cells. With UNPOOLS, `height` and `width` are those of x.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
pointwise_gradient(u32 rows, u32 padded_channels, int tiles, u32 pixels,
                   const DY_TYPE* __restrict__ dy, const Y_TYPE* __restrict__ y,
                   const ArgmaxIndex* __restrict__ argmax, const Target* __restrict__ targets,
                   const X_TYPE* __restrict__ x, const ADDEND_TYPE* __restrict__ addend,
                   const SCALE_TYPE* __restrict__ scales, const SHIFT_TYPE* __restrict__ shifts,
                   const MEAN_TYPE* __restrict__ means, const float* __restrict__ inverse_stds,
                   const Step* __restrict__ step, float* __restrict__ d_shift,
                   float* __restrict__ d_scale, const u8* __restrict__ x_argmax,
                   DX_TYPE* __restrict__ dx, D_ADDEND_TYPE* __restrict__ d_addend,
                   float* __restrict__ partials, int partial_count, u32 unpooled_height,
                   u32 unpooled_width, Divisor height, Divisor width) {
  wait_for_predecessors();
  const ChannelThread thread = {rows, padded_channels};
  const u32 c = thread.channel;
  const u32 live_rows = BATCH_STATISTICS ? step->live * pixels : rows;
  const Pack shift = load_pack(shifts + c);
  const Pack mean = load_pack(means + c);
  Pack scale = load_pack(scales + c);
  if (!given<SCALE_TYPE>) {
    FOR_PACK(k) scale[k] = 1;
  }

  BatchGradient batch = {};
  if (BATCH_STATISTICS) {
    const ChannelSums totals =
        FINISHES_SUMS ? finish_sums(thread, partials, partial_count, d_shift, d_scale)
                      : ChannelSums{thread.block, load_pack(d_shift + c), load_pack(d_scale + c)};
    const u32 live_pixels = CELL == 1 ? live_rows : step->live * INPUT_PIXELS;
    batch = BatchGradient::of(totals.sum, totals.dot, scale, mean, load_pack(inverse_stds + c),
                              live_pixels);
  }
  ChannelSums sums = {thread.block};

  const auto process = [&](int tile) {
    // Load all of the tile's rows before storing any.
    Pack gs[UNROLL][CELL_PIXELS], xs[UNROLL][CELL_PIXELS], added[UNROLL][CELL_PIXELS];
    ArgmaxPack<u8> selected[UNROLL];
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      FOR_CELL(p) {
        const u32 at = thread.offset(pixel_of(row.index, p).index);
        xs[u][p] = load_pack(x + at);
        added[u][p] = load_pack(addend + at);
      }
      if (UNPOOLS) selected[u] = load_argmax(x_argmax + thread.offset(row.index));
      unpool(gs[u], thread, row, dy, y, argmax, targets);
    }
    FOR_ROWS(u) FOR_CELL(p) {
      const Row row = thread.row(tile, u);
      const PoolTap pixel = pixel_of(row.index, p);
      if (!pixel.valid) continue;
      const Pack& input = xs[u][p];
      Pack g = gs[u][p];
      Pack centred, result;
      FOR_PACK(k) {
        if (!given<Y_TYPE>) {
          float normalised = input[k] * scale[k] + shift[k];
          if (given<ADDEND_TYPE>) normalised += added[u][p][k];
          g[k] *= derivative_from_input(normalised);
        }
        if (!thread.is_channel(k)) g[k] = 0;
        centred[k] = input[k] - mean[k];
        result[k] = scale[k] * g[k];
        if (BATCH_STATISTICS) {
          const bool live = row.index < live_rows;
          result[k] = live ? result[k] + batch.at(input, k) : 0;
        }
      }
      const u32 at = thread.offset(pixel.index);
      store_pack(d_addend + at, g);
      if constexpr (UNPOOLS) {
        const Unpooling unpooling = {height, width, unpooled_height, unpooled_width,
                                     padded_channels};
        unpooling.store(dx, row.index, at, result, selected[u]);
      } else {
        store_pack(dx + at, result);
      }
      if (REDUCES) sums.add(row.in_range, g, centred);
    }
  };

  if constexpr (REDUCES) {
    FOR_TILES_ASCENDING(tile) process(tile);
    if (given<MEAN_TYPE>) {
      const Pack inverse_std = load_pack(inverse_stds + c);
      FOR_PACK(k) sums.dot[k] *= inverse_std[k];
    }
    sums.write(partials);
  } else {
    FOR_TILES_DESCENDING(tile) process(tile);
  }
}
