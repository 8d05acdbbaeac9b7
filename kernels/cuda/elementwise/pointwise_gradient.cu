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
//                            variance, for which an earlier pass has computed d_shift and d_scale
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
    const ArgmaxPack indices = HAS_ARGMAX ? *(const ArgmaxPack*)(argmax + at) : ArgmaxPack{};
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

extern "C" __global__ void __launch_bounds__(THREADS, 2)
pointwise_gradient(const DY_TYPE* __restrict__ dy, const Y_TYPE* __restrict__ y,
                   const ArgmaxIndex* __restrict__ argmax, const Target* __restrict__ targets,
                   const X_TYPE* __restrict__ x, const ADDEND_TYPE* __restrict__ addend,
                   const SCALE_TYPE* __restrict__ scales, const SHIFT_TYPE* __restrict__ shifts,
                   const MEAN_TYPE* __restrict__ means, const float* __restrict__ inverse_stds,
                   const Step* __restrict__ step, const float* __restrict__ d_shift,
                   const float* __restrict__ d_scale, DX_TYPE* __restrict__ dx,
                   D_ADDEND_TYPE* __restrict__ d_addend, float* __restrict__ partials) {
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
    variance_term = load_pack(d_scale + c);
    mean_term = load_pack(d_shift + c);
    const Pack inverse_std = load_pack(inverse_stds + c);
    const float factor = -1.0f / max(live_rows, 1);
    FOR_PACK(k) {
      variance_term[k] *= factor * scale[k] * inverse_std[k];
      mean_term[k] *= factor * scale[k];
    }
  }
  ChannelSums sums;

  const auto process = [&](int tile) {
    // Load all of the tile's rows before storing any.
    Pack gs[UNROLL], xs[UNROLL], added[UNROLL];
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      xs[u] = load_pack(x + thread.offset(row.index));
      added[u] = load_pack(addend + thread.offset(row.index));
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
      store_pack(d_addend + thread.offset(row.index), g);
      store_pack(dx + thread.offset(row.index), result);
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
