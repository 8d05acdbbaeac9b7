// Reductions over a warp or a one-dimensional block, in a fixed order, so that runs repeat.
// Every thread must call, and every thread gets the result. With `Columns`, a power of two up to
// 32, there are that many separate reductions: thread t takes part in number t % Columns.
#pragma once
#include "common/ptx.cuh"

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

struct Sum { template <class T> DEVICE T operator()(T a, T b) const { return a + b; } };
struct Largest { template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); } };
struct Smallest { template <class T> DEVICE T operator()(T a, T b) const { return min(a, b); } };

template <int Columns = 1, class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance >= Columns; distance /= 2)
    value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
}

template <int Threads, int Columns = 1, class T, class Combine>
DEVICE T block_reduce(T value, Combine combine) {
  static_assert(Threads % 32 == 0);
  value = warp_reduce<Columns>(value, combine);
  if constexpr (Threads > 32) {
    __shared__ T of_warp[Threads / 32][Columns];
    if (threadIdx.x % 32 < Columns) of_warp[threadIdx.x / 32][threadIdx.x % 32] = value;
    __syncthreads();
    value = of_warp[0][threadIdx.x % Columns];
#pragma unroll
    for (int warp = 1; warp < Threads / 32; ++warp)
      value = combine(value, of_warp[warp][threadIdx.x % Columns]);
    __syncthreads();  // the next call writes the same memory
  }
  return value;
}

template <int Columns = 1, class T> DEVICE T warp_sum(T value) {
  return warp_reduce<Columns>(value, Sum());
}

template <int Threads, int Columns = 1, class T> DEVICE T block_sum(T value) {
  return block_reduce<Threads, Columns>(value, Sum());
}
