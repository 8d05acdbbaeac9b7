// One pass of ops.PointwiseGradient. It makes g = unpool(dy * gate), and from that any of
// d_addend, dx, and partial sums of g and g * z (with SUMS). With CENTRES, dx is that of batch
// normalisation, and needs those sums finished by an earlier pass.
//
// Layout: N x D x H x W x PADDED throughout; y and argmax are shaped like dy.
// Threads: columns.cuh, over the pixels of x. Each gathers from the windows that hold its pixel,
// so nothing is added to memory. The function's slope comes from y if that is given, else from x.
#include "common/columns.cuh"
#include "common/functions.cuh"
#include "elementwise/pooling.cuh"

constexpr int HOLDERS_IN_FLIGHT = HOLDERS <= 4 ? HOLDERS : 3;

DEVICE Pack unpool(const Column& column, Row row, const DY_TYPE* dy, const Y_TYPE* y,
                   const ArgmaxIndex* argmax, const Target* targets) {
  Pack g;
  FOR_PACK(k) g[k] = -0.0f;  // adding to this, unlike to 0, compiles to nothing
#pragma unroll HOLDERS_IN_FLIGHT
  for (int number = 0; number < HOLDERS; ++number) {
    const Link link = holder_of(row.pixel(), number);
    const int at = column.at(POOLS ? row.image() * OUTPUT_PIXELS + link.at : row.index);
    const Pack upstream = load_pack(dy + at), output = load_pack(y + at);
    const ArgmaxPack won = SELECTS ? *(const ArgmaxPack*)(argmax + at) : ArgmaxPack{};
    const int tap = link.exists ? link.tap : -1;
    const float weight = tap_weight(link.at);
    FOR_PACK(k) {
      float share = upstream[k] * weight;
      share *= dropout_factor(targets, row.image(), link.at * CHANNELS + column.channel + k);
      if (given<Y_TYPE>) share *= slope_from_output(output[k]);
      if (SELECTS ? won[k] == tap : link.exists) g[k] += share;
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
  const Column column;
  const int c = column.channel, live_rows = CENTRES ? step->live * PIXELS : 0;
  const Pack shift = load_pack(shifts + c), mean = load_pack(means + c);
  Pack scale = load_pack(scales + c);
  if (!given<SCALE_TYPE>) FOR_PACK(k) scale[k] = 1;

  Pack tilt = {}, offset = {};  // dx = scale * g + tilt * (x - mean) + offset
  if (CENTRES) {
    tilt = load_pack(d_scale + c), offset = load_pack(d_shift + c);
    const Pack inverse_std = load_pack(inverse_stds + c);
    const float each = -1.0f / max(live_rows, 1);
    FOR_PACK(k) tilt[k] *= each * scale[k] * inverse_std[k], offset[k] *= each * scale[k];
  }
  ColumnSums sums;

  const auto sweep = [&](int tile) {
    Pack gs[UNROLL], xs[UNROLL], added[UNROLL];
    FOR_ROWS(u) {
      const Row row = column.row(tile, u);
      xs[u] = load_pack(x + column.at(row.index));
      added[u] = load_pack(addend + column.at(row.index));
      gs[u] = unpool(column, row, dy, y, argmax, targets);
    }
    FOR_ROWS(u) {
      const Row row = column.row(tile, u);
      Pack g = gs[u], centred, result;
      FOR_PACK(k) {
        const float input = xs[u][k] * scale[k] + shift[k];
        if (!given<Y_TYPE>) g[k] *= slope_from_input(given<ADDEND_TYPE> ? input + added[u][k] : input);
        if (!column.real(k)) g[k] = 0;
        centred[k] = xs[u][k] - mean[k];
        result[k] = scale[k] * g[k];
        if (CENTRES) result[k] = row.index < live_rows ? result[k] + (tilt[k] * centred[k] + offset[k]) : 0;
      }
      store_pack(d_addend + column.at(row.index), g);
      store_pack(dx + column.at(row.index), result);
      if (SUMS) sums.add(row.own, g, centred);
    }
  };

  if constexpr (SUMS) {
    FOR_TILES_UPWARDS(tile) sweep(tile);
    if (given<MEAN_TYPE>) {
      const Pack inverse_std = load_pack(inverse_stds + c);
      FOR_PACK(k) sums.products[k] *= inverse_std[k];
    }
    sums.write(partials);
  } else {
    FOR_TILES_DOWNWARDS(tile) sweep(tile);
  }
}
