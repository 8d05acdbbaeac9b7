// One backward pass of pointwise.cu; ops.PointwiseGradient has the formulas.
//
// It computes g, the gradient before pooling: dy times the derivatives of dropout and of the
// activation, unpooled. From g it writes any of d_addend, dx and the per-channel sums of g and
// g * (x - mean) * inverse_std. The activation's derivative comes from y if that is given, and
// otherwise from x.
//
// Layout: every tensor is N x D x H x W x PADDED_CHANNELS. y and argmax have the shape of dy.
// Threads: as in per_channel.cuh, over the pixels of x. Each thread gathers from the windows that
// cover its pixel, so no atomics are needed.
// Defines:
//   DY_TYPE, Y_TYPE, X_TYPE, ADDEND_TYPE, SCALE_TYPE, SHIFT_TYPE, MEAN_TYPE   the inputs' types
//   DX_TYPE, D_ADDEND_TYPE   the outputs' types
//   REDUCES                  whether to write partial sums for d_shift and d_scale
//   BATCH_STATISTICS         whether dx includes the gradient through the batch's mean and
//                            variance, for which an earlier kernel has summed d_shift and d_scale
//   FINISHES_SUMS            whether that kernel's partial sums are yet to be added up. If they are
//                            few, it is quicker for every block to do that than for a launch.
//   UNPOOLS, UNPOOLED_PLANE  whether dx goes on through the gradient of a 2 x 2 max pooling that
//                            gave x, and the height and width of that pooling's input
#include "common/functions.cuh"
#include "common/per_channel.cuh"
#include "elementwise/pooling.cuh"

constexpr int WINDOWS_IN_FLIGHT = CANDIDATES <= 4 ? CANDIDATES : 3;

// Sums the gradients that one input pixel gets from the windows that cover it.
DEVICE Pack unpool(const ChannelThread& thread, Row row, const DY_TYPE* dy, const Y_TYPE* y,
                   const ArgmaxIndex* argmax, const Target* targets) {
  Pack g;
  FOR_PACK(k) g[k] = -0.0f;  // adding to -0, unlike to +0, compiles to nothing
  #pragma unroll WINDOWS_IN_FLIGHT
  for (int candidate = 0; candidate < CANDIDATES; ++candidate) {
    const PoolTap window = output_of(row.pixel(), candidate);
    const int at = thread.offset(POOLS ? row.image() * OUTPUT_PIXELS + window.index : row.index);
    const Pack upstream = load_pack(dy + at);
    const Pack output = load_pack(y + at);
    const auto indices = HAS_ARGMAX ? load_argmax(argmax + at) : ArgmaxPack<ArgmaxIndex>{};
    const int tap = window.valid ? window.tap : -1;
    const float weight = tap_weight(window.index);
    FOR_PACK(k) {
      float term = upstream[k] * weight;
      term *= dropout_factor(targets, row.image(), window.index * CHANNELS + thread.channel + k);
      if (given<Y_TYPE>) term *= derivative_from_output(output[k]);
      if (HAS_ARGMAX ? indices[k] == tap : window.valid) g[k] += term;
    }
  }
  return g;
}

// Returns the totals of this thread's channels, which the first row of threads also writes out.
DEVICE ChannelSums finish_sums(const ChannelThread& thread, const float* partials, int count,
                               float* d_shift, float* d_scale) {
  ChannelSums sums;
  #pragma unroll 4
  for (int i = thread.first_row; i < count; i += BLOCK_ROWS) {
    const Pack sum = load_pack(partials + thread.offset(2 * i));
    const Pack dot = load_pack(partials + thread.offset(2 * i + 1));
    FOR_PACK(k) sums.sum[k] += sum[k];
    FOR_PACK(k) sums.dot[k] += dot[k];
  }
  sums.all_reduce(thread.channel);
  if (blockIdx.y == 0 && thread.first_row == 0) {
    store_pack(d_shift + thread.channel, sums.sum);
    store_pack(d_scale + thread.channel, sums.dot);
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
pointwise_gradient(const DY_TYPE* __restrict__ dy, const Y_TYPE* __restrict__ y,
                   const ArgmaxIndex* __restrict__ argmax, const Target* __restrict__ targets,
                   const X_TYPE* __restrict__ x, const ADDEND_TYPE* __restrict__ addend,
                   const SCALE_TYPE* __restrict__ scales, const SHIFT_TYPE* __restrict__ shifts,
                   const MEAN_TYPE* __restrict__ means, const float* __restrict__ inverse_stds,
                   const Step* __restrict__ step, float* __restrict__ d_shift,
                   float* __restrict__ d_scale, const u8* __restrict__ x_argmax,
                   DX_TYPE* __restrict__ dx, D_ADDEND_TYPE* __restrict__ d_addend,
                   float* __restrict__ partials, int partial_count) {
  const ChannelThread thread;
  const int c = thread.channel;
  const int live_rows = BATCH_STATISTICS ? step->live * PIXELS : 0;
  const Pack shift = load_pack(shifts + c);
  const Pack mean = load_pack(means + c);
  Pack scale = load_pack(scales + c);
  if (!given<SCALE_TYPE>) {
    FOR_PACK(k) scale[k] = 1;
  }

  // dx = scale * g + variance_term * (x - mean) + mean_term
  Pack variance_term = {};
  Pack mean_term = {};
  if (BATCH_STATISTICS) {
    const ChannelSums totals = FINISHES_SUMS
                                   ? finish_sums(thread, partials, partial_count, d_shift, d_scale)
                                   : ChannelSums{load_pack(d_shift + c), load_pack(d_scale + c)};
    const Pack inverse_std = load_pack(inverse_stds + c);
    const float factor = -1.0f / max(live_rows, 1);
    FOR_PACK(k) {
      variance_term[k] = totals.dot[k] * factor * scale[k] * inverse_std[k];
      mean_term[k] = totals.sum[k] * factor * scale[k];
    }
  }
  ChannelSums sums;

  const auto process = [&](int tile) {
    // Load all of the tile's rows before storing any.
    Pack gs[UNROLL], xs[UNROLL], added[UNROLL];
    ArgmaxPack<u8> selected[UNROLL];
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      xs[u] = load_pack(x + thread.offset(row.index));
      added[u] = load_pack(addend + thread.offset(row.index));
      if (UNPOOLS) selected[u] = load_argmax(x_argmax + thread.offset(row.index));
      gs[u] = unpool(thread, row, dy, y, argmax, targets);
    }
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      Pack g = gs[u];
      Pack centred, result;
      FOR_PACK(k) {
        if (!given<Y_TYPE>) {
          const float normalised = xs[u][k] * scale[k] + shift[k];
          g[k] *= derivative_from_input(given<ADDEND_TYPE> ? normalised + added[u][k] : normalised);
        }
        if (!thread.is_channel(k)) g[k] = 0;
        centred[k] = xs[u][k] - mean[k];
        result[k] = scale[k] * g[k];
        if (BATCH_STATISTICS) {
          const bool live = row.index < live_rows;
          result[k] = live ? result[k] + (variance_term[k] * centred[k] + mean_term[k]) : 0;
        }
      }
      const int at = thread.offset(row.index);
      store_pack(d_addend + at, g);
      if (UNPOOLS) {
        store_unpooled<PADDED_CHANNELS, UNPOOLED_PLANE>(dx, at, result, selected[u]);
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
