// Local response normalisation across channels, and its gradient.
//
// Layout: pixels x PACKS packs, with CHANNELS real. A window reaches BEFORE and AFTER channels.
// Threads: one for each pack of the flat tensor; they pass values to their neighbours through
// shared memory. The HALO threads at either end of a block only serve the others.
#include "common/numbers.cuh"

constexpr int PACKS = ceil_div(CHANNELS, 8);

struct Place {
  const int wanted = blockIdx.x * (THREADS - 2 * HALO) + threadIdx.x - HALO;
  const u32 pack = min(max(wanted, 0), ALL_PACKS - 1);
  const int channel = pack % PACKS * 8;
  const bool own = threadIdx.x - HALO < THREADS - 2 * HALO && wanted < ALL_PACKS;
};

template <int Before, int After> DEVICE Pack window_sums(const Place& place, const Pack& terms) {
  __shared__ float staged[8][THREADS];
  FOR_PACK(k) staged[k][threadIdx.x] = terms[k];
  __syncthreads();
  Pack sums = {};
#pragma unroll 32
  for (int offset = -Before; offset < 8 + After; ++offset) {
    const int thread = min(max(int(threadIdx.x) + (offset >> 3), 0), THREADS - 1);
    const float term = u32(place.channel + offset) < CHANNELS ? staged[offset & 7][thread] : 0;
    FOR_PACK(k) if (offset >= k - Before && offset <= k + After) sums[k] += term;
  }
  return sums;
}

// What x is divided by a power of. It is 1 in the padding, where OFFSET may be 0.
DEVICE Pack energy_of(const Place& place, const Pack& x) {
  Pack squares;
  FOR_PACK(k) squares[k] = x[k] * x[k];
  Pack energy = window_sums<BEFORE, AFTER>(place, squares);
  FOR_PACK(k) energy[k] = place.channel + k < CHANNELS ? OFFSET + ALPHA_EACH * energy[k] : 1;
  return energy;
}

extern "C" __global__ void __launch_bounds__(THREADS)
response_norm(const X_TYPE* __restrict__ xs, Y_TYPE* __restrict__ ys) {
  const Place place;
  Pack x = load_pack(xs + 8 * place.pack);
  const Pack energy = energy_of(place, x);
  FOR_PACK(k) x[k] *= __powf(energy[k], -BETA);
  if (place.own) store_pack(ys + 8 * place.pack, x);
}

extern "C" __global__ void __launch_bounds__(THREADS)
response_norm_gradient(const X_TYPE* __restrict__ xs, const Y_TYPE* __restrict__ dys,
                       DX_TYPE* __restrict__ dxs) {
  const Place place;
  const Pack x = load_pack(xs + 8 * place.pack);
  Pack dx = load_pack(dys + 8 * place.pack), pulls;
  const Pack energy = energy_of(place, x);
  FOR_PACK(k) {
    dx[k] *= __powf(energy[k], -BETA);
    pulls[k] = __fdividef(dx[k] * x[k], energy[k]);
  }
  __syncthreads();  // a symmetric window stages both sums in the same memory
  pulls = window_sums<AFTER, BEFORE>(place, pulls);
  FOR_PACK(k) dx[k] -= place.channel + k < CHANNELS ? 2 * ALPHA_EACH * BETA * x[k] * pulls[k] : 0;
  if (place.own) store_pack(dxs + 8 * place.pack, dx);
}
