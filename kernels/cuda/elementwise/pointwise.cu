// y = dropout(function(pool(x * scale + shift + addend))), and the moments of y, in one pass.
//
// Layout: N x D x H x W x PADDED throughout; argmax are shaped like y.
// Threads: columns.cuh, over the pixels of y. Where those are few and windows large, SPLIT threads
// (a power of two up to 32) share a window's taps.
#include "common/columns.cuh"
#include "common/functions.cuh"
#include "elementwise/pooling.cuh"
#include "common/reduce.cuh"

constexpr int TAPS_A_THREAD = ceil_div(TAPS, SPLIT);
constexpr int TAPS_IN_FLIGHT = TAPS_A_THREAD <= 9 ? TAPS_A_THREAD : 4;

// Nothing beats a NaN, and a NaN beats all else.
DEVICE bool beats(float value, float best) {
  return best == best && !(MODE == Pooling::max ? value <= best : value >= best);
}

struct Pool {
  Pack values;
  int argmax[8];
  bool empty = true;

  DEVICE Pool() {
    const float infinity = __uint_as_float(0x7F800000);
    FOR_PACK(k) values[k] = !SELECTS ? -0.0f : MODE == Pooling::max ? -infinity : infinity;
    FOR_PACK(k) argmax[k] = TAPS;
  }

  DEVICE void take(const Link& link, const Pack& tap) {
    FOR_PACK(k) {
      if (!SELECTS) values[k] += link.exists ? tap[k] : 0;
      else if (link.exists & (empty | beats(tap[k], values[k]))) values[k] = tap[k], argmax[k] = link.tap;
    }
    empty &= !link.exists;
  }

  // Leaves the whole window's result in each of the threads that shared it.
  DEVICE void join_shares() {
    UNROLLED for (int distance = 1; distance < SPLIT; distance *= 2) FOR_PACK(k) {
      const float value = __shfl_xor_sync(WHOLE_WARP, values[k], distance);
      if constexpr (SELECTS) {
        const int tap = __shfl_xor_sync(WHOLE_WARP, argmax[k], distance);
        if (tap < argmax[k] ? !beats(values[k], value) : beats(value, values[k]))
          values[k] = value, argmax[k] = tap;
      } else {
        values[k] += value;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
pointwise(const X_TYPE* __restrict__ x, const SCALE_TYPE* __restrict__ scales,
          const SHIFT_TYPE* __restrict__ shifts, const ADDEND_TYPE* __restrict__ addend,
          const Target* __restrict__ targets, const Step* __restrict__ step,
          Y_TYPE* __restrict__ y, ArgmaxIndex* __restrict__ argmax, float* __restrict__ partials) {
  const Column column;
  const Pack scale = load_pack(scales + column.channel), shift = load_pack(shifts + column.channel);
  const int live_rows = MOMENTS ? step->live * PIXELS : 0;
  ColumnSums moments;

  FOR_TILES_DOWNWARDS(tile) {
    Pool pools[UNROLL];
    FOR_ROWS(u) {
      const Row row = column.row(tile, u);
#pragma unroll TAPS_IN_FLIGHT
      for (int i = 0; i < TAPS_A_THREAD; ++i) {
        const int tap = i * SPLIT + column.share;
        Link link = input_of(row.pixel(), min(tap, TAPS - 1));
        link.exists &= TAPS % SPLIT == 0 || tap < TAPS;
        const int at = column.at(POOLS ? row.image() * INPUT_PIXELS + link.at : row.index);
        Pack values = load_pack(x + at);
        const Pack added = load_pack(addend + at);
        FOR_PACK(k) {
          if (given<SCALE_TYPE>) values[k] = values[k] * scale[k] + shift[k];
          else if (given<SHIFT_TYPE>) values[k] += shift[k];
          if (given<ADDEND_TYPE>) values[k] += added[k];
        }
        pools[u].take(link, values);
      }
    }

    FOR_ROWS(u) {
      const Row row = column.row(tile, u);
      pools[u].join_shares();
      const float weight = tap_weight(row.pixel());
      Pack values;
      ArgmaxPack won = {};
      FOR_PACK(k) {
        const float factor = dropout_factor(targets, row.image(), row.pixel() * CHANNELS + column.channel + k);
        values[k] = column.real(k) ? activate(pools[u].values[k] * weight) * factor : 0;
        won.add(k, column.real(k) ? pools[u].argmax[k] : 0);
      }
      store_pack(y + column.at(row.index), values);
      if (STORES_ARGMAX) *(ArgmaxPack*)(argmax + column.at(row.index)) = won;
      if (MOMENTS) moments.add_moments(row.own && row.index < live_rows, as_stored(y, values));
    }
  }
  if constexpr (MOMENTS) moments.write(partials);
}
