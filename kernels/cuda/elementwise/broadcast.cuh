// Index arithmetic between a large tensor and a small one that is broadcast to it.
//
// Layout: both are pixels x padded channels. The pixels have up to four axes, and the small tensor
// has a length of 1 on some of them. It has either all the channels or just one.
// Defines:
//   LARGE_AXES, SMALL_AXES     the lengths of the pixel axes, innermost first
//   CHANNELS, SMALL_CHANNELS   of the large and of the small tensor
#pragma once
#include "common/numbers.cuh"

constexpr u32 PACKS = ceil_div(CHANNELS, 8);
constexpr u32 SMALL_PACKS = ceil_div(SMALL_CHANNELS, 8);
constexpr bool ONE_CHANNEL = SMALL_CHANNELS < CHANNELS;

// The pixel of the small tensor that a pixel of the large one corresponds to.
DEVICE u32 small_pixel(u32 pixel) {
  constexpr u32 large[] = {LARGE_AXES}, small[] = {SMALL_AXES};
  u32 result = 0, stride = 1;
  UNROLLED for (u32 axis = 0; axis < sizeof(large) / sizeof(u32); ++axis) {
    if (small[axis] > 1) result += pixel % large[axis] * stride;
    pixel /= large[axis];
    stride *= small[axis];
  }
  return result;
}

// The inverse: the `copy`-th pixel of the large tensor that corresponds to a small one's `pixel`.
DEVICE u32 large_pixel(u32 pixel, u32 copy) {
  constexpr u32 large[] = {LARGE_AXES}, small[] = {SMALL_AXES};
  u32 result = 0, stride = 1;
  UNROLLED for (u32 axis = 0; axis < sizeof(large) / sizeof(u32); ++axis) {
    const bool kept = small[axis] > 1;
    result += (kept ? pixel : copy) % large[axis] * stride;
    pixel /= kept ? large[axis] : 1;
    copy /= kept ? 1 : large[axis];
    stride *= large[axis];
  }
  return result;
}
