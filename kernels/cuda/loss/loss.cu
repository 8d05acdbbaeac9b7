// One head's loss, its gradient, and whether each image's top class is its label, in one kernel.
//
// Layout: the logits and their gradient are N x PADDED_CLASSES. `log` is slots x N x 2.
// Threads: a block for each image, whose threads stride over the packs of its logits. It makes
// three passes over them, of which the last two hit the cache.
// Defines:
//   D_LOGITS_TYPE   the element type of the gradient
//   NUM_CLASSES     classes, without padding
//   SQUARED_ERROR   whether the loss is the mean squared error rather than cross-entropy
//   THREADS         threads in a block
#include "common/numbers.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

constexpr int PADDED_CLASSES = 8 * ceil_div(NUM_CLASSES, 8);

// Calls visit(class, logit) for each of this thread's classes.
template <class Visit> DEVICE void for_each_class(const float* logits, Visit visit) {
  #pragma unroll 4
  for (int first = 8 * threadIdx.x; first < PADDED_CLASSES; first += 8 * THREADS) {
    const Pack values = load_pack(logits + first);
    FOR_PACK(k) {
      if (first + k < NUM_CLASSES) visit(first + k, values[k]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
loss(const float* __restrict__ logits, const Target* __restrict__ targets,
     const Step* __restrict__ step, const LossScale* __restrict__ loss_scale,
     D_LOGITS_TYPE* __restrict__ d_logits, float* __restrict__ log, float smoothing, float weight) {
  logits += blockIdx.x * PADDED_CLASSES;
  d_logits += blockIdx.x * PADDED_CLASSES;
  const Target target = targets[blockIdx.x];
  const int slot = step->slot;
  const float scale = scale_of(loss_scale);

  float max_logit = logits[0];
  for_each_class(logits, [&](int, float logit) { max_logit = fmaxf(max_logit, logit); });
  max_logit = block_reduce<THREADS>(max_logit, Max());

  int prediction = NUM_CLASSES;
  float sum_exp = 0;
  for_each_class(logits, [&](int c, float logit) {
    if (logit == max_logit) prediction = min(prediction, c);
    sum_exp += expf(logit - max_logit);
  });
  prediction = block_reduce<THREADS>(prediction, Min());
  const float log_sum_exp = SQUARED_ERROR ? 0 : logf(block_sum<THREADS>(sum_exp));

  constexpr float PER_CLASS = 1.0f / NUM_CLASSES;
  float total = 0;
  for (int first = 8 * threadIdx.x; first < PADDED_CLASSES; first += 8 * THREADS) {
    const Pack values = load_pack(logits + first);
    Pack gradient = {};
    FOR_PACK(k) {
      if (first + k >= NUM_CLASSES) continue;
      const float log_probability = values[k] - max_logit - log_sum_exp;
      const float output = SQUARED_ERROR ? values[k] : expf(log_probability);
      // With mixup or CutMix, an image has a second label.
      UNROLLED for (int j = 0; j < 2; ++j) {
        const bool is_label = first + k == target.labels[j];
        const float smoothed = smoothing * PER_CLASS + (is_label ? 1 - smoothing : 0);
        const float error = output - smoothed;
        const float factor = weight * target.weights[j];
        total += factor * (SQUARED_ERROR ? error * error * PER_CLASS : -smoothed * log_probability);
        gradient[k] += factor * error * (SQUARED_ERROR ? 2.0f / NUM_CLASSES : 1);
      }
    }
    FOR_PACK(k) gradient[k] *= scale;
    store_pack(d_logits + first, gradient);
  }
  total = block_sum<THREADS>(total);
  if (threadIdx.x == 0) {
    const bool correct = prediction == target.labels[0];
    ((float2*)log)[slot * gridDim.x + blockIdx.x] = make_float2(total, correct);
  }
}
