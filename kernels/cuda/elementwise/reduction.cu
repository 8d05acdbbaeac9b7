// y = scale * sum(x * factor) over the axes that y lacks. It is the gradient of a broadcast.
//
// Layout: as in broadcast.cuh; y is the small tensor.
// Threads: a block computes WAYS consecutive packs of y. Thread t adds up every (THREADS / WAYS)-th
// term of pack t % WAYS, and a block reduction in a fixed order finishes the sums.
// Defines:
//   X_TYPE, FACTOR_TYPE, Y_TYPE   element types
//   WAYS                          a power of two up to 32
//   THREADS                       threads in a block
#include "common/reduce.cuh"
#include "elementwise/broadcast.cuh"

// A term is one pack of x. Where the channels are summed too, their zero padding adds nothing.
extern "C" __global__ void __launch_bounds__(THREADS)
reduction(const X_TYPE* __restrict__ xs, const FACTOR_TYPE* __restrict__ factors,
          Y_TYPE* __restrict__ ys, int packs, int terms, float scale, Divisor pixel_packs,
          Divisor axis0, Divisor axis1, Divisor axis2, Divisor axis3) {
  wait_for_predecessors();
  const int wanted = blockIdx.x * WAYS + threadIdx.x % WAYS;
  const u32 pack = min(wanted, packs - 1);  // threads past the end still join the reduction
  Pack sums = {};
  #pragma unroll 4
  for (u32 term = threadIdx.x / WAYS; term < u32(terms); term += THREADS / WAYS) {
    const u32 pixel = large_pixel({axis0, axis1, axis2, axis3},
                                  ONE_CHANNEL ? pack : pack / pixel_packs,
                                  ONE_CHANNEL ? term / pixel_packs : term);
    const u32 at = 8 * (pixel * pixel_packs.value + (ONE_CHANNEL ? term : pack) % pixel_packs);
    const Pack x = load_pack(xs + at);
    const Pack factor = load_pack(factors + at);
    FOR_PACK(k) sums[ONE_CHANNEL ? 0 : k] += given<FACTOR_TYPE> ? x[k] * factor[k] : x[k];
  }
  FOR_PACK(k) {
    if (k == 0 || !ONE_CHANNEL) sums[k] = scale * block_sum<THREADS, WAYS>(sums[k]);
  }
  if (threadIdx.x < WAYS && wanted < packs) store_pack(ys + 8 * pack, sums);
}
