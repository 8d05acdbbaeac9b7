// Converts a stored pixel to the range [0, 1], or to the 8-bit level that a tone curve acts on.
//
// Defines:
//   IMAGE_TYPE   the element type of the stored images
//   FULL_SCALE   the stored value that stands for 1
//   CHANNELS     channels of a pixel
#pragma once
#include "common/numbers.cuh"

constexpr int LEVELS = 256;

DEVICE float to_unit(float stored) { return stored * (1 / FULL_SCALE); }
DEVICE int to_level(float stored) { return fminf(fmaxf(rintf(255 * to_unit(stored)), 0), 255); }
