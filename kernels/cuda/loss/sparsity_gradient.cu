// Broadcasts each channel's gradient, from sparsity.cu, to every pixel of the live images.
//
// Layout: dx is IMAGES x PIXELS x PADDED_CHANNELS.
// Threads: one for each pack of dx.
// Defines:
//   DX_TYPE                    the element type of dx
//   IMAGES, PIXELS, CHANNELS   its shape, without padding
//   THREADS                    threads in a block
#include "common/numbers.cuh"
#include "common/records.cuh"

constexpr int PADDED_CHANNELS = 8 * ceil_div(CHANNELS, 8);

extern "C" __global__ void __launch_bounds__(THREADS)
sparsity_gradient(const float* __restrict__ gradients, const Step* __restrict__ step,
                  DX_TYPE* __restrict__ dx) {
  wait_for_predecessors();
  const u32 pack = blockIdx.x * THREADS + threadIdx.x;
  const u32 image = pack / (PIXELS * PADDED_CHANNELS / 8);
  if (image >= IMAGES) return;
  const bool live = image < step->live;
  store_pack(dx + 8 * pack, live ? load_pack(gradients + 8 * pack % PADDED_CHANNELS) : Pack{});
}
