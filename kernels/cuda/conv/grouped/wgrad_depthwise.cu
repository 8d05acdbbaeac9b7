// Partial weight and bias gradients of a depthwise convolution, for wgrad_reduce.cu to add up.
//
// Layout: as in depthwise.cuh. `workspace` is SPLIT_K x (TAPS + HAS_BIAS) x C, with the bias last.
// Threads: one for each (split, block of channels, row of the filter, pack in that block), so that
// the threads that read the same segments of dy are neighbours. A thread accumulates the taps of
// its row over its split's range of segments.
// Defines:
//   SPLIT_K    the number of splits
//   HAS_BIAS   whether there is a bias gradient
#include "conv/grouped/depthwise.cuh"

constexpr int CHANNEL_BLOCKS = ceil_div(PACKS, BLOCK_PACKS);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_depthwise(const Working* __restrict__ x, const Working* __restrict__ dy,
                float* __restrict__ workspace) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  const u32 split_and_block = thread / (BLOCK_PACKS * AxisH::SIZE);
  const int channel = 8 * (split_and_block % CHANNEL_BLOCKS * BLOCK_PACKS + thread % BLOCK_PACKS);
  const int tap_h = thread / BLOCK_PACKS % AxisH::SIZE;
  const int split = split_and_block / CHANNEL_BLOCKS;
  if (channel >= IN_C || split >= SPLIT_K) return;

  Pack acc[AxisW::SIZE] = {};
  Pack d_bias = {};
  const int end = u64(SEGMENTS) * (split + 1) / SPLIT_K;
  #pragma unroll 1
  for (int index = u64(SEGMENTS) * split / SPLIT_K; index < end; ++index) {
    const Segment segment(index);
    const Working* first = dy + (segment.destination_pixel() * OUT_C + channel);
    Pack upstream[TILE_W];
    UNROLLED for (int i = 0; i < TILE_W; ++i) {
      upstream[i] = load_pack_if(segment.has(i), first + i * OUT_C);
      if (HAS_BIAS) {
        FOR_PACK(k) d_bias[k] += upstream[i][k];
      }
    }
    const int row = segment.y * AxisH::STRIDE - AxisH::PADDING + tap_h;
    if (u32(row) >= AxisH::SOURCE) continue;
    for_each_product(x + channel, segment, row, [&](int i, int tap, const Pack& values) {
      FOR_PACK(k) acc[tap][k] += values[k] * upstream[i][k];
    });
  }

  float* partial = workspace + (split * (TAPS + HAS_BIAS) * OUT_C + channel);
  UNROLLED for (int tap = 0; tap < AxisW::SIZE; ++tap) {
    store_pack(partial + (tap_h * AxisW::SIZE + tap) * OUT_C, acc[tap]);
  }
  if (HAS_BIAS && tap_h == 0) store_pack(partial + TAPS * OUT_C, d_bias);
}
