// y = scale * x * factor + addend, where x is broadcast. It is the excitation of a
// squeeze-and-excitation block, or a drop-path and the residual add after it.
//
// Layout: as in broadcast.cuh; x is the small tensor.
// Threads: one for each pack of y.
// Defines:
//   X_TYPE, FACTOR_TYPE, ADDEND_TYPE, Y_TYPE   element types
//   THREADS                                    threads in a block
#include "elementwise/broadcast.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
broadcast(const X_TYPE* __restrict__ xs, const FACTOR_TYPE* __restrict__ factors,
          const ADDEND_TYPE* __restrict__ addends, Y_TYPE* __restrict__ ys, int packs, float scale,
          u32 channels, Divisor pixel_packs, Divisor axis0, Divisor axis1, Divisor axis2,
          Divisor axis3) {
  wait_for_predecessors();
  const u32 pack = blockIdx.x * THREADS + threadIdx.x;
  if (pack >= u32(packs)) return;
  const u32 pixel = small_pixel({axis0, axis1, axis2, axis3}, pack / pixel_packs);
  const u32 channel = 8 * (pack % pixel_packs);
  const u32 in_x = ONE_CHANNEL ? 8 * pixel : 8 * pixel * pixel_packs.value + channel;
  const Pack x = load_pack(xs + in_x);
  const Pack factor = load_pack(factors + 8 * pack);
  const Pack addend = load_pack(addends + 8 * pack);
  Pack y;
  FOR_PACK(k) {
    float value = scale * x[ONE_CHANNEL ? 0 : k];
    if (given<FACTOR_TYPE>) value *= factor[k];
    if (given<ADDEND_TYPE>) value += addend[k];
    y[k] = !ONE_CHANNEL || channel + k < channels ? value : 0;
  }
  store_pack(ys + 8 * pack, y);
}
