// What this folder's two GEMMs share: a square tile, which is stored straight from its registers.
#pragma once
#include "gemm/gemm.cuh"

static_assert(TILE_M == TILE_N);

// Calls visit(row, column, value, next column's value) for each pair of this lane's accumulators,
// where the block's tile starts at (m0, n0).
template <class Visit>
DEVICE void for_each_pair(const Accumulators& acc, int m0, int n0, Visit visit) {
  UNROLLED for (int block = 0; block < WARP_M / 16; ++block) {
    UNROLLED for (int i = 0; i < WARP_N / 4; ++i) {
      const int row = m0 + warp_m0() + 16 * block + i % 2 * 8 + threadIdx.x % 32 / 4;
      const int column = n0 + warp_n0() + i / 2 * 8 + threadIdx.x % 4 * 2;
      visit(row, column, acc[block][2 * i], acc[block][2 * i + 1]);
    }
  }
}
