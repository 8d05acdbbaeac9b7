// Builds a 256-entry lookup table for each view and channel, which augment.cu then applies:
// posterize, solarize, contrast stretching or histogram equalisation.
//
// Layout: `images` is M x PIXELS x CHANNELS, unpadded. `curves` is views x CHANNELS x 256 bytes.
// Threads: a block for each view (x) and channel (y), and a thread for each level. The histogram
// uses integer atomics, whose order does not change the result.
// Defines:
//   PIXELS   pixels in a stored image
#include "common/records.cuh"
#include "common/reduce.cuh"
#include "input/pixels.cuh"

extern "C" __global__ void __launch_bounds__(LEVELS)
tone_curves(const IMAGE_TYPE* __restrict__ images, const EditedView* __restrict__ views,
            u8* __restrict__ curves) {
  wait_for_predecessors();
  const EditedView& view = views[blockIdx.x];
  const int level = threadIdx.x;
  int mapped = level;
  if (view.tone == TONE_POSTERIZE) mapped = level & -(LEVELS >> view.tone_level);
  if (view.tone == TONE_SOLARIZE && level >= view.tone_level) mapped = 255 - level;
  if (view.tone == TONE_STRETCH || view.tone == TONE_EQUALIZE) {
    __shared__ int histogram[LEVELS];
    histogram[level] = 0;
    __syncthreads();
    const IMAGE_TYPE* plane = images + u64(view.image) * PIXELS * CHANNELS + blockIdx.y;
    #pragma unroll 8
    for (int pixel = level; pixel < PIXELS; pixel += LEVELS) {
      atomicAdd(&histogram[to_level(plane[pixel * CHANNELS])], 1);
    }
    __syncthreads();

    const int lowest = block_reduce<LEVELS>(histogram[level] ? level : 255, Min());
    const int highest = block_reduce<LEVELS>(histogram[level] ? level : 0, Max());
    u64 cumulative = 0;  // pixels above the lowest level, up to this thread's
    for (int i = lowest + 1; i <= level; ++i) cumulative += histogram[i];
    if (lowest < highest && view.tone == TONE_STRETCH) {
      mapped = (level - lowest) * 255 / (highest - lowest);
    }
    if (lowest < highest && view.tone == TONE_EQUALIZE) {
      mapped = cumulative * 255 / (PIXELS - histogram[lowest]);
    }
  }
  curves[(blockIdx.x * CHANNELS + blockIdx.y) * LEVELS + level] = mapped;
}
