// What may happen to gradients before the optimiser sees them.
//
// Layout: flat fp32, `packs` packs long, with zeros in all padding.
// Threads: one for each pack; the norm's two kernels stride by their grid, which is the same.
#include "common/numbers.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

DEVICE int own_pack() { return blockIdx.x * THREADS + threadIdx.x; }

extern "C" __global__ void __launch_bounds__(THREADS)
accumulate(const float* __restrict__ gradients, float* __restrict__ totals,
           const Step* __restrict__ step, int packs) {
  if (own_pack() >= packs) return;
  Pack sum = load_pack(gradients + 8 * own_pack());
  if (step->keep != 0) {
    const Pack total = load_pack(totals + 8 * own_pack());
    FOR_PACK(k) sum[k] += total[k];
  }
  store_pack(totals + 8 * own_pack(), sum);
}

extern "C" __global__ void __launch_bounds__(THREADS)
dual_step(float* __restrict__ gradients, float* __restrict__ duals, const Step* __restrict__ step,
          const Rate* __restrict__ rates, int group, float pull, int packs) {
  if (own_pack() >= packs) return;
  duals += 8 * (step->batch * packs + own_pack());
  Pack gradient = load_pack(gradients + 8 * own_pack()), dual = load_pack(duals);
  FOR_PACK(k) gradient[k] += dual[k], dual[k] -= rates[group].rate * pull * gradient[k];
  store_pack(gradients + 8 * own_pack(), gradient);
  store_pack(duals, dual);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sum_squares(const float* __restrict__ gradients, float* __restrict__ partials, int packs) {
  float sum = 0;
#pragma unroll 4
  for (int pack = own_pack(); pack < packs; pack += gridDim.x * THREADS) {
    const Pack gradient = load_pack(gradients + 8 * pack);
    FOR_PACK(k) sum += gradient[k] * gradient[k];
  }
  sum = block_sum<THREADS>(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// Every block finishes the sum for itself, which is quicker than a launch between the two.
extern "C" __global__ void __launch_bounds__(THREADS)
limit_norm(float* __restrict__ gradients, const float* __restrict__ partials, int packs, float norm,
           int exactly) {
  float sum = 0;
  for (int part = threadIdx.x; part < gridDim.x; part += THREADS) sum += partials[part];
  const float factor = norm / (sqrtf(block_sum<THREADS>(sum)) + 1e-6f);
  if (!exactly && !(factor < 1)) return;
#pragma unroll 4
  for (int pack = own_pack(); pack < packs; pack += gridDim.x * THREADS) {
    Pack gradient = load_pack(gradients + 8 * pack);
    FOR_PACK(k) gradient[k] *= factor;
    store_pack(gradients + 8 * pack, gradient);
  }
}
