// Kernels that change gradients before the optimiser's step: accumulation over batches, dual-free
// SDCA's direction, and clipping by the global norm.
//
// Layout: flat fp32 arrays of `packs` packs, with zeros in all padding.
// Threads: one for each pack. The two clipping kernels use grid-stride loops, with equal grids.
// Defines:
//   THREADS   threads in a block
#include "common/numbers.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

DEVICE int thread_index() { return blockIdx.x * THREADS + threadIdx.x; }

extern "C" __global__ void __launch_bounds__(THREADS)
accumulate(const float* __restrict__ gradients, float* __restrict__ totals,
           const Step* __restrict__ step, int packs) {
  wait_for_predecessors();
  const int pack = thread_index();
  if (pack >= packs) return;
  Pack sum = load_pack(gradients + 8 * pack);
  // A branch rather than a product with `keep`, so that a new sum forgets a NaN in the last.
  if (step->keep != 0) {
    const Pack total = load_pack(totals + 8 * pack);
    FOR_PACK(k) sum[k] += total[k];
  }
  store_pack(totals + 8 * pack, sum);
}

// ops.DualStep has the formulas.
extern "C" __global__ void __launch_bounds__(THREADS)
dual_step(float* __restrict__ gradients, float* __restrict__ duals, const Step* __restrict__ step,
          const Rate* __restrict__ rates, const LossScale* __restrict__ loss_scale, int group,
          float pull, int packs) {
  wait_for_predecessors();
  const int pack = thread_index();
  if (pack >= packs || step_is_skipped(loss_scale)) return;
  duals += 8 * (step->batch * packs + pack);
  Pack gradient = load_pack(gradients + 8 * pack);
  Pack dual = load_pack(duals);
  FOR_PACK(k) {
    gradient[k] += dual[k];
    dual[k] -= rates[group].rate * pull * gradient[k];
  }
  store_pack(gradients + 8 * pack, gradient);
  store_pack(duals, dual);
}

// Writes one partial sum of squares for each block.
extern "C" __global__ void __launch_bounds__(THREADS)
sum_squares(const float* __restrict__ gradients, float* __restrict__ partials, int packs) {
  wait_for_predecessors();
  float sum = 0;
  #pragma unroll 4
  for (int pack = thread_index(); pack < packs; pack += gridDim.x * THREADS) {
    const Pack gradient = load_pack(gradients + 8 * pack);
    FOR_PACK(k) sum += gradient[k] * gradient[k];
  }
  sum = block_sum<THREADS>(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// Every block adds up the partial sums for itself, which saves a launch between the two kernels.
// With `exactly`, a gradient whose norm is too small is scaled up as well.
extern "C" __global__ void __launch_bounds__(THREADS)
clip_grad_norm(float* __restrict__ gradients, const float* __restrict__ partials, int packs,
               float max_norm, int exactly) {
  wait_for_predecessors();
  float sum = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += THREADS) sum += partials[i];
  const float factor = max_norm / (sqrtf(block_sum<THREADS>(sum)) + 1e-6f);
  if (!exactly && !(factor < 1)) return;
  #pragma unroll 4
  for (int pack = thread_index(); pack < packs; pack += gridDim.x * THREADS) {
    Pack gradient = load_pack(gradients + 8 * pack);
    FOR_PACK(k) gradient[k] *= factor;
    store_pack(gradients + 8 * pack, gradient);
  }
}
