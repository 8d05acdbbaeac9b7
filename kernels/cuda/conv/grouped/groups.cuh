// What the direct kernels share. Weights are POSITIONS x TAPS x WEIGHT_INPUTS x OUT_C, and a
// group joins GROUP_IN inputs to GROUP_OUT outputs. Defines: those, GROUPS, THREADS and WORKING.
#pragma once
#include "conv/geometry.cuh"

using Working = WORKING;
constexpr bool DEPTHWISE = GROUP_IN == 1 && GROUP_OUT == 1;

// Of one pixel, the `input`-th channel in the group of each of the 8 outputs from `output` on.
DEVICE Pack group_inputs(const Working* pixel, int output, int input) {
  if (DEPTHWISE) return load_pack(pixel + output);
  constexpr bool ONE_GROUP = GROUPS == 1 || GROUP_OUT % 8 == 0;
  Pack values;
  FOR_PACK(i)
    values[i] = load(pixel + min((output + (ONE_GROUP ? 0 : i)) / GROUP_OUT, GROUPS - 1) * GROUP_IN + input);
  return values;
}

DEVICE void add_products(float (&sums)[8], const Pack& a, const Pack& b) {
  FOR_PACK(i) sums[i] += a[i] * b[i];
}
