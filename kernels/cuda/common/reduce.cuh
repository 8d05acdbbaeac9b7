// All-reduce over a warp or a one-dimensional block. The order is fixed, so results are
// deterministic. Every thread must make the call, and every thread gets the result.
//
// `Ways`, a power of two up to 32, runs that many independent reductions at once. Thread t takes
// part in reduction t % Ways.
#pragma once
#include "common/numbers.cuh"

constexpr u32 FULL_MASK = 0xFFFFFFFF;

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

struct Min {
  template <class T> DEVICE T operator()(T a, T b) const { return min(a, b); }
};

template <int Ways = 1, class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine) {
  UNROLLED for (int distance = 16; distance >= Ways; distance /= 2) {
    value = combine(value, __shfl_xor_sync(FULL_MASK, value, distance));
  }
  return value;
}

template <int Threads, int Ways = 1, class T, class Combine>
DEVICE T block_reduce(T value, Combine combine) {
  static_assert(Threads % 32 == 0);
  value = warp_reduce<Ways>(value, combine);
  if constexpr (Threads > 32) {
    __shared__ T warp_results[Threads / 32][Ways];
    if (threadIdx.x % 32 < Ways) warp_results[threadIdx.x / 32][threadIdx.x % 32] = value;
    __syncthreads();
    value = warp_results[0][threadIdx.x % Ways];
    UNROLLED for (int warp = 1; warp < Threads / 32; ++warp) {
      value = combine(value, warp_results[warp][threadIdx.x % Ways]);
    }
    __syncthreads();  // the next call reuses warp_results
  }
  return value;
}

template <int Ways = 1, class T> DEVICE T warp_sum(T value) {
  return warp_reduce<Ways>(value, Sum());
}

// Adds up each of a pack's values over a group of 8 lanes, and gives lane k the k-th total.
DEVICE float reduce_scatter(Pack values) {
  UNROLLED for (int half = 4; half > 0; half /= 2) {
    const bool upper = threadIdx.x & half;
    UNROLLED for (int k = 0; k < half; ++k) {
      const float kept = upper ? values[k + half] : values[k];
      values[k] = kept + __shfl_xor_sync(FULL_MASK, upper ? values[k] : values[k + half], half);
    }
  }
  return values[0];
}

template <int Threads, int Ways = 1, class T> DEVICE T block_sum(T value) {
  return block_reduce<Threads, Ways>(value, Sum());
}
