// The tone curve of each view and channel, as a table that augment.cu looks levels up in.
//
// Layout: images are M x PIXELS x CHANNELS, unpadded; curves are views x CHANNELS x 256 bytes.
// Threads: a block for each view (x) and channel (y), a thread for each level. The histogram's
// atomics are on integers, so their order does not matter.
#include "input/levels.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(LEVELS)
tone_curves(const IMAGE_TYPE* __restrict__ images, const View* __restrict__ views, u8* __restrict__ curves) {
  const View& view = views[blockIdx.x];
  const int level = threadIdx.x;
  int toned = level;
  if (view.tone == TONE_POSTERIZE) toned = level & -(LEVELS >> view.tone_level);
  if (view.tone == TONE_SOLARIZE && level >= view.tone_level) toned = 255 - level;
  if (view.tone == TONE_STRETCH || view.tone == TONE_EQUALIZE) {
    __shared__ int counts[LEVELS];
    counts[level] = 0;
    __syncthreads();
    const IMAGE_TYPE* plane = images + u64(view.image) * PIXELS * CHANNELS + blockIdx.y;
#pragma unroll 8
    for (int pixel = level; pixel < PIXELS; pixel += LEVELS)
      atomicAdd(&counts[level_of(plane[pixel * CHANNELS])], 1);
    __syncthreads();
    const int lowest = block_reduce<LEVELS>(counts[level] ? level : 255, Smallest());
    const int highest = block_reduce<LEVELS>(counts[level] ? level : 0, Largest());
    u64 rank = 0;  // of the pixels above the lowest level
    for (int below = lowest + 1; below <= level; ++below) rank += counts[below];
    if (lowest < highest && view.tone == TONE_STRETCH) toned = (level - lowest) * 255 / (highest - lowest);
    if (lowest < highest && view.tone == TONE_EQUALIZE) toned = rank * 255 / (PIXELS - counts[lowest]);
  }
  curves[(blockIdx.x * CHANNELS + blockIdx.y) * LEVELS + level] = toned;
}
