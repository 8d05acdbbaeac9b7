// The sparsity penalty of each channel and its slope, from partial sums; mapped by partials.cuh.
// The log is slots x CHANNELS.
#include "common/partials.cuh"
#include "common/records.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
sparsity_penalty(const float* __restrict__ partials, const Target* __restrict__ targets,
                 const Step* __restrict__ step, float* __restrict__ log, float* __restrict__ slopes,
                 float wanted, float weight) {
  float weights = 0;
  for (int n = threadIdx.x; n < IMAGES; n += THREADS) weights += targets[n].weights[0] + targets[n].weights[1];
  weight *= block_sum<THREADS>(weights);
  const Totals totals = totals_of(partials);
  if (threadIdx.x >= 8) return;

  const int c = own_channel(), count = max(step->live * PIXELS, 1);
  const double exact = totals.plain / count;
  const double mean = exact < 1e-6 ? 1e-6 : exact > 1 - 1e-6 ? 1 - 1e-6 : exact;
  const float on = wanted / mean, off = (1 - wanted) / (1 - mean);
  slopes[c] = c < CHANNELS ? weight * (off - on) / count : 0;
  if (c < CHANNELS) log[step->slot * CHANNELS + c] = weight * (wanted * logf(on) + (1 - wanted) * logf(off));
}

// Gives every live pixel its channel's slope. A thread for each pack of dx.
extern "C" __global__ void __launch_bounds__(THREADS)
spread_slopes(const float* __restrict__ slopes, const Step* __restrict__ step, DX_TYPE* __restrict__ dx) {
  const u32 pack = blockIdx.x * THREADS + threadIdx.x, image = pack / (PIXELS * PADDED / 8);
  if (image >= IMAGES) return;
  store_pack(dx + 8 * pack, image < step->live ? load_pack(slopes + 8 * pack % PADDED) : Pack{});
}
