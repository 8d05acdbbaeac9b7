// Dynamic loss scaling for fp16, entirely on the device, so that a captured step never waits for
// the host. ops.UnscaleGradients has the rules.
//
// Layout: the gradients are a flat fp32 array of `packs` packs.
// Threads: the first kernel is a grid-stride loop over the packs. The second is a single block.
// Defines:
//   MIN_SCALE, MAX_SCALE   the bounds of the scale
//   GROWTH_STEPS           steps without an overflow after which the scale doubles
//   THREADS                threads in a block
#include "common/numbers.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

// Each block also writes whether it met a gradient that is not finite.
extern "C" __global__ void __launch_bounds__(THREADS)
unscale_gradients(float* __restrict__ gradients, const LossScale* __restrict__ state,
                  int* __restrict__ overflows, int packs) {
  wait_for_predecessors();
  const float inverse_scale = 1 / state->scale;  // exact, for a power of two
  int overflow = 0;
  #pragma unroll 4
  for (int pack = blockIdx.x * THREADS + threadIdx.x; pack < packs; pack += gridDim.x * THREADS) {
    Pack gradient = load_pack(gradients + 8 * pack);
    FOR_PACK(k) {
      // A NaN must not reach clipping, which would spread it to the gradients of frozen
      // parameters. No backward pass overwrites those.
      const bool finite = isfinite(gradient[k]);
      gradient[k] = finite ? gradient[k] * inverse_scale : 0;
      overflow |= !finite;
    }
    store_pack(gradients + 8 * pack, gradient);
  }
  overflow = block_reduce<THREADS>(overflow, Max());
  if (threadIdx.x == 0) overflows[blockIdx.x] = overflow;
}

extern "C" __global__ void __launch_bounds__(THREADS)
update_loss_scale(LossScale* __restrict__ state, const int* __restrict__ overflows, int blocks) {
  wait_for_predecessors();
  int overflow = 0;
  for (int i = threadIdx.x; i < blocks; i += THREADS) overflow |= overflows[i];
  overflow = block_reduce<THREADS>(overflow, Max());
  if (threadIdx.x > 0) return;

  const LossScale old = *state;
  if (overflow) {
    *state = {fmaxf(old.scale / 2, MIN_SCALE), 0, old.bad_steps + 1, old.skipped_steps + 1};
  } else if (old.good_steps + 1 >= GROWTH_STEPS) {
    *state = {fminf(old.scale * 2, MAX_SCALE), 0, 0, old.skipped_steps};
  } else {
    *state = {old.scale, old.good_steps + 1, 0, old.skipped_steps};
  }
}
