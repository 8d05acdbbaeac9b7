// Partial weight and bias gradients of narrow groups, on the tensor cores, for wgrad_reduce.cu to
// add up. A warp computes the dense 32 x 32 gradient of each of its taps, and keeps the groups.
//
// Layout: as in block_diagonal.cuh. `workspace` is splits x (TAPS x GROUP_SIZE + HAS_BIAS) x C. M
// is the inputs, N the outputs and K the pixels. In a k-step, quad q loads channels 4q to 4q + 3 of
// four pixels, from x and dy alike, and pairs the pixels in its registers.
// Threads: a warp for each (split, block of 32 channels, set of TILE_TAPS taps), so that the warps
// that read the same pixels are neighbours.
// Defines:
//   TILE_TAPS   taps that a warp accumulates: a divisor of TAPS
//   HAS_BIAS    whether there is a bias gradient
#include "common/partition.cuh"
#include "common/reduce.cuh"
#include "conv/grouped/block_diagonal.cuh"

constexpr int TAP_SETS = TAPS / TILE_TAPS;

// Loads four channels of one pixel, or zeros unless `valid`.
DEVICE uint2 load_if(bool valid, const Working* from) {
  return valid ? __ldg((const uint2*)from) : make_uint2(0, 0);
}

// Four channels of four pixels, transposed: channels[c] holds pixels 0 and 1, and then 2 and 3.
struct Fragment {
  u32 channels[4][2];

  template <class LoadPixel> DEVICE Fragment(LoadPixel load_pixel) {
    UNROLLED for (int half = 0; half < 2; ++half) {
      const uint2 first = load_pixel(2 * half);
      const uint2 second = load_pixel(2 * half + 1);
      channels[0][half] = __byte_perm(first.x, second.x, 0x5410);
      channels[1][half] = __byte_perm(first.x, second.x, 0x7632);
      channels[2][half] = __byte_perm(first.y, second.y, 0x5410);
      channels[3][half] = __byte_perm(first.y, second.y, 0x7632);
    }
  }

  // M tile m has the quad's channel 2m in its upper rows, and channel 2m + 1 in its lower ones.
  // N tile n has the quad's channel n.
  DEVICE void multiply(float (&acc)[2][4][4], const Fragment& dy) const {
    UNROLLED for (int m = 0; m < 2; ++m) {
      const u32* upper = channels[2 * m];
      const u32* lower = channels[2 * m + 1];
      UNROLLED for (int n = 0; n < 4; ++n) {
        mma(acc[m][n], {upper[0], lower[0], upper[1], lower[1]}, dy.channels[n][0],
            dy.channels[n][1]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_block_diagonal(const Working* __restrict__ x, const Working* __restrict__ dy,
                     const Shape shape, float* __restrict__ workspace, int splits,
                     Divisor channel_blocks) {
  wait_for_predecessors();
  const int channels = shape.source.c;
  const u32 warp = blockIdx.x * WARPS + threadIdx.x / 32;
  const int first_tap = warp % TAP_SETS * TILE_TAPS;
  const int first_channel = warp / TAP_SETS % channel_blocks * 32;
  const int split = warp / TAP_SETS / channel_blocks;
  if (split >= splits) return;
  const bool has_channels = EVEN_N || first_channel + 4 * quad() < channels;
  const int channel = first_channel + (has_channels ? 4 * quad() : 0);

  Position displacements[TILE_TAPS];
  UNROLLED for (int t = 0; t < TILE_TAPS; ++t) {
    displacements[t] = Phase(shape).displacement(first_tap + t, channel);
  }

  // Each lane finds the window of one pixel of a k-tile, one k-tile ahead. It also brings that
  // pixel into L2, since the few loads in flight could not hide the latency of DRAM.
  const auto look_ahead = [&](int k_tile) {
    const int pixel = min(32 * k_tile + int(threadIdx.x % 32), shape.pixels - 1);
    const Position origin = shape.window_origin(pixel);
    const Position position = origin + displacements[0];
    if (shape.in_bounds(position)) prefetch_l2(x + position.offset);
    prefetch_l2(dy + (pixel * channels + channel));
    return origin;
  };

  float acc[TILE_TAPS][2][4][4] = {};
  float d_bias[4][4] = {};
  const Range k_tiles = partition((shape.pixels + 31u) / 32, splits, split);
  Position next = look_ahead(k_tiles.begin);
  #pragma unroll 1
  for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
    const Position lane_origin = next;
    next = look_ahead(k_tile + 1);
    UNROLLED for (int step = 0; step < 2; ++step) {
      Position origins[4];
      int pixels[4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int lane = 16 * step + 4 * i + quad_lane();
        origins[i] = {__shfl_sync(FULL_MASK, lane_origin.offset, lane),
                      __shfl_sync(FULL_MASK, lane_origin.coordinates, lane)};
        pixels[i] = 32 * k_tile + lane;
      }
      const Fragment upstream([&](int i) {
        const bool exists = has_channels && pixels[i] < shape.pixels;
        return load_if(exists, dy + u32(pixels[i] * channels + channel));
      });
      UNROLLED for (int t = 0; t < TILE_TAPS; ++t) {
        const Fragment inputs([&](int i) {
          const Position position = origins[i] + displacements[t];
          return load_if(has_channels && shape.in_bounds(position), x + position.offset);
        });
        inputs.multiply(acc[t], upstream);
      }
      // The bias gradient is the weight gradient of an input that is always 1.
      UNROLLED for (int n = 0; n < (HAS_BIAS ? 4 : 0); ++n) {
        constexpr u32 ONES = Working::TWO_ONES;
        mma(d_bias[n], {ONES, ONES, ONES, ONES}, upstream.channels[n][0], upstream.channels[n][1]);
      }
    }
  }

  // Element e of an accumulator tile is in row quad() + 8 (e / 2) and column 2 quad_lane() + e % 2.
  float* partial = workspace + split * (TAPS * GROUP_SIZE + HAS_BIAS) * channels;
  UNROLLED for (int n = 0; n < 4; ++n) {
    UNROLLED for (int e = 0; e < 4; ++e) {
      const int output = first_channel + 4 * (2 * quad_lane() + e % 2) + n;
      UNROLLED for (int m = 0; m < 2; ++m) {
        const int at = weight_offset(first_channel + 4 * quad() + 2 * m + e / 2, output, channels);
        UNROLLED for (int t = 0; t < TILE_TAPS; ++t) {
          if (at >= 0) partial[(first_tap + t) * GROUP_SIZE * channels + at] = acc[t][m][n][e];
        }
      }
      const bool in_first_row = first_tap == 0 && quad() == 0 && e < 2;
      if (HAS_BIAS && in_first_row && output < channels) {
        partial[TAPS * GROUP_SIZE * channels + output] = d_bias[n][e];
      }
    }
  }
}
