// Stored pixels as fractions, and as the levels that tone curves act on. Defines: FULL_SCALE.
#pragma once
#include "common/numbers.cuh"

constexpr int LEVELS = 256;

DEVICE float fraction_of(float stored) { return stored * (1 / FULL_SCALE); }
DEVICE int level_of(float stored) { return fminf(fmaxf(rintf(255 * fraction_of(stored)), 0), 255); }
