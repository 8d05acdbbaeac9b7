// Counter-based random numbers. kernels/random.py computes the same bits on the host.
#pragma once
#include "common/ptx.cuh"

// Hashes a key and a counter into a new key.
DEVICE u32 derive(u32 key, u32 counter) {
  u32 bits = key ^ (counter + 1) * 0x9E3779B9u;
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}

// Uniform in [0, 1), from the top 24 bits of the hash.
DEVICE float uniform(u32 key, u32 counter) { return (derive(key, counter) >> 8) * 0x1p-24f; }
