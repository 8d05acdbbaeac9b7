// One head's loss, its gradient, and whether each image was told right.
//
// Layout: logits and their gradient are N x PADDED, with CLASSES real; the log is slots x N x 2.
// Threads: a block for each image, a thread for every THREADS-th pack. Of three sweeps over the
// logits, the later two hit the cache.
#include "common/numbers.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

constexpr int PADDED = 8 * ceil_div(CLASSES, 8);

template <class Visit> DEVICE void for_each_class(const float* logits, Visit visit) {
#pragma unroll 4
  for (int first = 8 * threadIdx.x; first < PADDED; first += 8 * THREADS) {
    const Pack values = load_pack(logits + first);
    FOR_PACK(k) if (first + k < CLASSES) visit(first + k, values[k]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
loss(const float* __restrict__ logits, const Target* __restrict__ targets,
     const Step* __restrict__ step, D_LOGITS_TYPE* __restrict__ d_logits, float* __restrict__ log,
     float smoothing, float weight) {
  logits += blockIdx.x * PADDED, d_logits += blockIdx.x * PADDED;
  const Target target = targets[blockIdx.x];
  const int slot = step->slot;

  float top = logits[0];
  for_each_class(logits, [&](int, float logit) { top = fmaxf(top, logit); });
  top = block_reduce<THREADS>(top, Largest());

  int guess = CLASSES;
  float odds = 0;
  for_each_class(logits, [&](int c, float logit) {
    if (logit == top) guess = min(guess, c);
    odds += expf(logit - top);
  });
  guess = block_reduce<THREADS>(guess, Smallest());
  const float log_odds = SQUARED_ERROR ? 0 : logf(block_sum<THREADS>(odds));

  float total = 0;
  for (int first = 8 * threadIdx.x; first < PADDED; first += 8 * THREADS) {
    const Pack values = load_pack(logits + first);
    Pack slopes = {};
    FOR_PACK(k) if (first + k < CLASSES) {
      const float log_chance = values[k] - top - log_odds;
      const float output = SQUARED_ERROR ? values[k] : expf(log_chance);
      UNROLLED for (int j = 0; j < 2; ++j) {
        const float wanted = smoothing * (1.0f / CLASSES) + (first + k == target.labels[j] ? 1 - smoothing : 0);
        const float error = output - wanted, share = weight * target.weights[j];
        total += share * (SQUARED_ERROR ? error * error * (1.0f / CLASSES) : -wanted * log_chance);
        slopes[k] += share * error * (SQUARED_ERROR ? 2.0f / CLASSES : 1);
      }
    }
    store_pack(d_logits + first, slopes);
  }
  total = block_sum<THREADS>(total);
  if (threadIdx.x == 0)
    ((float2*)log)[slot * gridDim.x + blockIdx.x] = make_float2(total, guess == target.labels[0]);
}
