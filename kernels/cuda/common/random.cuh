// The hash of kernels/random.py, bit for bit.
#pragma once
#include "common/ptx.cuh"

DEVICE u32 derive(u32 key, u32 counter) {
  u32 bits = key ^ (counter + 1) * 0x9E3779B9u;
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}

DEVICE float uniform(u32 key, u32 counter) { return (derive(key, counter) >> 8) * 0x1p-24f; }
