// Local response normalisation across channels, and its gradient:
// y = x / (OFFSET + ALPHA_OVER_SIZE * the sum of x^2 over a window of channels)^BETA.
//
// Layout: pixels x PACKS packs.
// Threads: one for each pack of the flattened tensor. They exchange values with their neighbours
// through shared memory. The HALO threads at each end of a block load values but store nothing.
// Defines:
//   X_TYPE, Y_TYPE, DX_TYPE         element types; dy has y's
//   TOTAL_PACKS                     packs in the whole tensor
//   CHANNELS                        channels, without padding
//   BEFORE, AFTER                   how many channels a window reaches to each side
//   HALO                            packs that a block needs from each of its neighbours
//   THREADS                         threads in a block
//   OFFSET, ALPHA_OVER_SIZE, BETA   the constants of the formula
#include "common/numbers.cuh"

constexpr int PACKS = ceil_div(CHANNELS, 8);

// The pack that this thread loads.
struct ThreadPack {
  const int unclamped = blockIdx.x * (THREADS - 2 * HALO) + threadIdx.x - HALO;
  const u32 index = min(max(unclamped, 0), TOTAL_PACKS - 1);
  const int channel = index % PACKS * 8;
  const bool stores = threadIdx.x - HALO < THREADS - 2 * HALO && unclamped < TOTAL_PACKS;
};

// For each channel c of the pack, the sum of the terms of channels c - Before to c + After.
template <int Before, int After>
DEVICE Pack window_sums(const ThreadPack& pack, const Pack& terms) {
  __shared__ float staged[8][THREADS];
  FOR_PACK(k) staged[k][threadIdx.x] = terms[k];
  __syncthreads();
  Pack sums = {};
  #pragma unroll 32
  for (int offset = -Before; offset < 8 + After; ++offset) {
    const int thread = min(max(int(threadIdx.x) + (offset >> 3), 0), THREADS - 1);
    const float term = u32(pack.channel + offset) < CHANNELS ? staged[offset & 7][thread] : 0;
    FOR_PACK(k) {
      if (offset >= k - Before && offset <= k + After) sums[k] += term;
    }
  }
  return sums;
}

// The denominator before its power is taken. It is 1 in the padding, since OFFSET may be 0.
DEVICE Pack denominator_base(const ThreadPack& pack, const Pack& x) {
  Pack squares;
  FOR_PACK(k) squares[k] = x[k] * x[k];
  Pack base = window_sums<BEFORE, AFTER>(pack, squares);
  FOR_PACK(k) base[k] = pack.channel + k < CHANNELS ? OFFSET + ALPHA_OVER_SIZE * base[k] : 1;
  return base;
}

extern "C" __global__ void __launch_bounds__(THREADS)
response_norm(const X_TYPE* __restrict__ xs, Y_TYPE* __restrict__ ys) {
  wait_for_predecessors();
  const ThreadPack pack;
  Pack x = load_pack(xs + 8 * pack.index);
  const Pack base = denominator_base(pack, x);
  FOR_PACK(k) x[k] *= __powf(base[k], -BETA);
  if (pack.stores) store_pack(ys + 8 * pack.index, x);
}

extern "C" __global__ void __launch_bounds__(THREADS)
response_norm_gradient(const X_TYPE* __restrict__ xs, const Y_TYPE* __restrict__ dys,
                       DX_TYPE* __restrict__ dxs) {
  wait_for_predecessors();
  const ThreadPack pack;
  const Pack x = load_pack(xs + 8 * pack.index);
  Pack dx = load_pack(dys + 8 * pack.index);
  const Pack base = denominator_base(pack, x);

  // The gradient through the numerator, and each output's term of that through the denominator.
  Pack cross_terms;
  FOR_PACK(k) {
    dx[k] *= __powf(base[k], -BETA);
    cross_terms[k] = __fdividef(dx[k] * x[k], base[k]);
  }

  // If BEFORE equals AFTER, both calls of window_sums are one instantiation with one buffer.
  __syncthreads();
  cross_terms = window_sums<AFTER, BEFORE>(pack, cross_terms);
  FOR_PACK(k) {
    dx[k] -= pack.channel + k < CHANNELS ? 2 * ALPHA_OVER_SIZE * BETA * x[k] * cross_terms[k] : 0;
  }
  if (pack.stores) store_pack(dxs + 8 * pack.index, dx);
}
