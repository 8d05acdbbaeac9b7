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
          const ADDEND_TYPE* __restrict__ addends, Y_TYPE* __restrict__ ys, int packs,
          float scale) {
  const u32 pack = blockIdx.x * THREADS + threadIdx.x;
  if (pack >= u32(packs)) return;
  const u32 channel = 8 * (pack % PACKS);
  const Pack x = load_pack(xs + 8 * SMALL_PACKS * small_pixel(pack / PACKS) +
                           (ONE_CHANNEL ? 0 : channel));
  const Pack factor = load_pack(factors + 8 * pack);
  const Pack addend = load_pack(addends + 8 * pack);
  Pack y;
  FOR_PACK(k) {
    float value = scale * x[ONE_CHANNEL ? 0 : k];
    if (given<FACTOR_TYPE>) value *= factor[k];
    if (given<ADDEND_TYPE>) value += addend[k];
    y[k] = CHANNELS % 8 == 0 || channel + k < CHANNELS ? value : 0;
  }
  store_pack(ys + 8 * pack, y);
}
