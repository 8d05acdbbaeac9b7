// y = dropout(function(pool(x * scale + shift + addend))) and the moments of y, in one pass.
//
// Layout: every tensor is N x D x H x W x PADDED_CHANNELS. The argmax indices have the shape of y.
// Threads: as in per_channel.cuh, over the pixels of y. Where those are few and the windows are
// large, THREADS_PER_PACK threads (a power of two up to 32) divide a window's taps among them.
// Defines:
//   X_TYPE, SCALE_TYPE, SHIFT_TYPE, ADDEND_TYPE, Y_TYPE   element types
//   STORES_ARGMAX   whether to save the argmax indices for the backward pass
//   MOMENTS         whether to write partial moments of y, for a batch norm that follows
#include "common/functions.cuh"
#include "common/per_channel.cuh"
#include "common/reduce.cuh"
#include "elementwise/pooling.cuh"

constexpr int TAPS_PER_THREAD = ceil_div(TAPS, THREADS_PER_PACK);
constexpr int TAPS_IN_FLIGHT = TAPS_PER_THREAD <= 9 ? TAPS_PER_THREAD : 4;

// Whether `value` replaces `best` in max or min pooling. The first NaN of a window is kept.
DEVICE bool replaces(float value, float best) {
  return best == best && !(MODE == Pooling::max ? value <= best : value >= best);
}

// The running maximum, minimum or sum of one window.
struct PoolAccumulator {
  Pack values;
  int argmax[8];
  bool empty = true;

  DEVICE PoolAccumulator() {
    const float infinity = __uint_as_float(0x7F800000);
    // A sum starts at -0, because adding to -0, unlike to +0, compiles to nothing.
    FOR_PACK(k) values[k] = !HAS_ARGMAX ? -0.0f : MODE == Pooling::max ? -infinity : infinity;
    FOR_PACK(k) argmax[k] = TAPS;
  }

  DEVICE void add(const PoolTap& input, const Pack& x) {
    FOR_PACK(k) {
      if (!HAS_ARGMAX) {
        values[k] += input.valid ? x[k] : 0;
      } else if (input.valid & (empty | replaces(x[k], values[k]))) {
        values[k] = x[k];
        argmax[k] = input.tap;
      }
    }
    empty &= !input.valid;
  }

  // Leaves the result of the whole window in each of the threads that share it.
  DEVICE void reduce_across_threads() {
    UNROLLED for (int distance = 1; distance < THREADS_PER_PACK; distance *= 2) {
      FOR_PACK(k) {
        const float value = __shfl_xor_sync(FULL_MASK, values[k], distance);
        if constexpr (HAS_ARGMAX) {
          const int tap = __shfl_xor_sync(FULL_MASK, argmax[k], distance);
          // A tie goes to the earlier tap.
          if (tap < argmax[k] ? !replaces(values[k], value) : replaces(value, values[k])) {
            values[k] = value;
            argmax[k] = tap;
          }
        } else {
          values[k] += value;
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
pointwise(const X_TYPE* __restrict__ x, const SCALE_TYPE* __restrict__ scales,
          const SHIFT_TYPE* __restrict__ shifts, const ADDEND_TYPE* __restrict__ addend,
          const Target* __restrict__ targets, const Step* __restrict__ step,
          Y_TYPE* __restrict__ y, ArgmaxIndex* __restrict__ argmax, float* __restrict__ partials) {
  const ChannelThread thread;
  const Pack scale = load_pack(scales + thread.channel);
  const Pack shift = load_pack(shifts + thread.channel);
  const int live_rows = MOMENTS ? step->live * PIXELS : 0;
  ChannelSums moments;

  FOR_TILES_DESCENDING(tile) {
    // Load, normalise and pool all of the tile's rows before storing any.
    PoolAccumulator pools[UNROLL];
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      #pragma unroll TAPS_IN_FLIGHT
      for (int i = 0; i < TAPS_PER_THREAD; ++i) {
        const int tap = i * THREADS_PER_PACK + thread.rank_in_pack;
        PoolTap input = input_of(row.pixel(), min(tap, TAPS - 1));
        input.valid &= TAPS % THREADS_PER_PACK == 0 || tap < TAPS;
        const int at = thread.offset(POOLS ? row.image() * INPUT_PIXELS + input.index : row.index);
        Pack values = load_pack(x + at);
        const Pack added = load_pack(addend + at);
        FOR_PACK(k) {
          if (given<SCALE_TYPE>) {
            values[k] = values[k] * scale[k] + shift[k];
          } else if (given<SHIFT_TYPE>) {
            values[k] += shift[k];
          }
          if (given<ADDEND_TYPE>) values[k] += added[k];
        }
        pools[u].add(input, values);
      }
    }

    // Activate, apply dropout and store.
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      pools[u].reduce_across_threads();
      const float weight = tap_weight(row.pixel());
      Pack values;
      ArgmaxPack indices = {};
      FOR_PACK(k) {
        const int element = row.pixel() * CHANNELS + thread.channel + k;
        const float dropout = dropout_factor(targets, row.image(), element);
        values[k] = thread.is_channel(k) ? activate(pools[u].values[k] * weight) * dropout : 0;
        indices.set(k, thread.is_channel(k) ? pools[u].argmax[k] : 0);
      }
      store_pack(y + thread.offset(row.index), values);
      if (STORES_ARGMAX) *(ArgmaxPack*)(argmax + thread.offset(row.index)) = indices;
      if (MOMENTS) moments.add_moments(row.in_range && row.index < live_rows, as_stored(y, values));
    }
  }
  if constexpr (MOMENTS) moments.write(partials);
}
