// y = dropout(function(pool(x * scale + shift + addend))) and the moments of y, in one pass.
//
// Layout: every tensor is N x D x H x W x padded channels. The argmax indices and pooled_x have the
// shape of y, and the mask has a byte for each pack of y. `argmax` is null in evaluation.
// Threads: as in per_channel.cuh, over the pixels of y. Where those are few and the windows are
// large, THREADS_PER_PACK threads (a power of two up to 32) divide a window's taps among them.
// Defines:
//   X_TYPE, SCALE_TYPE, SHIFT_TYPE, ADDEND_TYPE, Y_TYPE, POOLED_X_TYPE   element types
//   NORMALIZES_ADDEND   whether the addend has a scale and a shift too, as a shortcut's batch norm
//   STORES_MASK         whether to save a ReLU's mask for the backward pass
//   MOMENTS             whether to write partial moments of y, for a batch norm that follows
#include "common/functions.cuh"
#include "common/per_channel.cuh"
#include "common/reduce.cuh"
#include "elementwise/pooling.cuh"

constexpr int TAPS_PER_THREAD = ceil_div(TAPS, THREADS_PER_PACK);
constexpr int TAPS_IN_FLIGHT = TAPS_PER_THREAD <= 9 ? TAPS_PER_THREAD : 4;
constexpr float SIGN = MODE == Pooling::min ? -1 : 1;  // min pooling takes the maximum of -x

// The running maximum or sum of one window.
struct PoolAccumulator {
  Pack values;
  Pack selected_x = {};
  int argmax[8];

  DEVICE void start(int first_tap) {
    // A sum starts at -0, because adding to -0, unlike to +0, compiles to nothing.
    FOR_PACK(k) values[k] = HAS_ARGMAX ? minus_infinity() : -0.0f;
    FOR_PACK(k) argmax[k] = first_tap;
  }

  DEVICE void add(const PoolTap& input, const Pack& x, const Pack& normalised) {
    FOR_PACK(k) {
      if (!HAS_ARGMAX) {
        values[k] += input.valid ? normalised[k] : 0;
      } else if (update_max(values[k], SIGN * normalised[k])) {
        selected_x[k] = x[k];
        argmax[k] = input.tap;
      }
    }
  }

  // Leaves the result of the whole window in each of the threads that share it.
  DEVICE void reduce_across_threads() {
    UNROLLED for (int distance = 1; distance < THREADS_PER_PACK; distance *= 2) {
      const auto other = [&](auto value) { return __shfl_xor_sync(FULL_MASK, value, distance); };
      FOR_PACK(k) {
        if constexpr (HAS_ARGMAX) {
          const int tap = other(argmax[k]);
          const float x = given<POOLED_X_TYPE> ? other(selected_x[k]) : 0;
          // A tie goes to the earlier tap.
          const bool other_is_earlier = tap < argmax[k];
          const float value = other(values[k]);
          const float later = other_is_earlier ? values[k] : value;
          if (other_is_earlier) values[k] = value;
          if (update_max(values[k], later) != other_is_earlier) {
            selected_x[k] = x;
            argmax[k] = tap;
          }
        } else {
          values[k] += other(values[k]);
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
pointwise(u32 rows, u32 padded_channels, int tiles, u32 pixels,
          const X_TYPE* __restrict__ x, const SCALE_TYPE* __restrict__ scales,
          const SHIFT_TYPE* __restrict__ shifts, const ADDEND_TYPE* __restrict__ addend,
          const float* __restrict__ addend_scales, const float* __restrict__ addend_shifts,
          const Target* __restrict__ targets, const Step* __restrict__ step,
          Y_TYPE* __restrict__ y, ArgmaxIndex* __restrict__ argmax, u8* __restrict__ mask,
          POOLED_X_TYPE* __restrict__ pooled_x, float* __restrict__ partials) {
  wait_for_predecessors();
  const ChannelThread thread = {rows, padded_channels};
  const Pack scale = load_pack(scales + thread.channel);
  Pack shift = load_pack(shifts + thread.channel);
  Pack addend_scale = {};
  if (NORMALIZES_ADDEND) {
    addend_scale = load_pack(addend_scales + thread.channel);
    const Pack addend_shift = load_pack(addend_shifts + thread.channel);
    FOR_PACK(k) shift[k] += addend_shift[k];
  }
  const u32 live_rows = MOMENTS ? step->live * pixels : rows;
  ChannelSums moments = {thread.block};

  FOR_TILES_DESCENDING(tile) {
    // Load, normalise and pool all of the tile's rows before storing any.
    PoolAccumulator pools[UNROLL];
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      const u32 image = row.index / OUTPUT_PIXELS, pixel = row.index % OUTPUT_PIXELS;
      const PoolTap first = input_of(pixel, first_valid_tap(pixel));
      pools[u].start(first.tap);
      #pragma unroll TAPS_IN_FLIGHT
      for (int i = 0; i < TAPS_PER_THREAD; ++i) {
        const int tap = i * THREADS_PER_PACK + thread.rank_in_pack;
        PoolTap input = input_of(pixel, min(tap, TAPS - 1));
        input.valid &= TAPS % THREADS_PER_PACK == 0 || tap < TAPS;
        // A tap outside the input repeats the first, which spares max pooling a test per channel.
        if (HAS_ARGMAX && !input.valid) input = first;
        const u32 at = thread.offset(POOLS ? image * INPUT_PIXELS + input.index : row.index);
        const Pack loaded = load_pack(x + at);
        const Pack added = load_pack(addend + at);
        Pack values = loaded;
        FOR_PACK(k) {
          if (given<SCALE_TYPE>) {
            values[k] = values[k] * scale[k] + shift[k];
          } else if (given<SHIFT_TYPE>) {
            values[k] += shift[k];
          }
          if (given<ADDEND_TYPE>) values[k] += added[k] * (NORMALIZES_ADDEND ? addend_scale[k] : 1);
        }
        pools[u].add(input, loaded, values);
      }
    }

    // Activate, apply dropout and store.
    FOR_ROWS(u) {
      const Row row = thread.row(tile, u);
      const u32 image = row.index / OUTPUT_PIXELS, pixel = row.index % OUTPUT_PIXELS;
      pools[u].reduce_across_threads();
      const float weight = SIGN * tap_weight(pixel);
      Pack values;
      ArgmaxPack<ArgmaxIndex> indices = {};
      FOR_PACK(k) {
        const int element = pixel * thread.channels() + thread.channel + k;
        const float dropout = dropout_factor(targets, image, element);
        values[k] = thread.is_channel(k) ? activate(pools[u].values[k] * weight) * dropout : 0;
        indices.set(k, thread.is_channel(k) ? pools[u].argmax[k] : 0);
      }
      const u32 at = thread.offset(row.index);
      store_pack(y + at, values);
      store_pack(pooled_x + at, pools[u].selected_x);
      if (HAS_ARGMAX && argmax) store_argmax(argmax + at, indices);
      if (STORES_MASK) mask[at / 8] = positive_bits(as_stored(y, values));
      if (MOMENTS) moments.add_moments(row.in_range && row.index < live_rows, as_stored(y, values));
    }
  }
  if constexpr (MOMENTS) moments.write(partials);
}
