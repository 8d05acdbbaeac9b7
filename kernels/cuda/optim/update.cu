// The optimiser's step for every parameter, in one launch. It also writes the 16-bit copy of the
// master weights, and their exponential moving average (EMA). ops.Rule has the formulas.
//
// Layout: flat arenas that share their offsets. Their padding is zero, and every rule keeps it so.
// Threads: a block for each entry of `chunks`, and a thread for each pack of the chunk.
// Defines:
//   WORKING_TYPE, SECOND_MOMENT_TYPE, AVERAGE_TYPE   the element types of the optional arenas
//   ADAM_EPSILON                                     added to Adam's denominator
//   THREADS                                          threads in a block
#include "common/numbers.cuh"
#include "common/records.cuh"

enum class Rule { none, descend, sgd, nesterov, adamw };

// A block's piece of one parameter.
struct Chunk {
  int start, end;
  Rule rule;
  int group;
  float decay;
  float one_minus_beta2;  // fp32 keeps more digits of this than of beta2
};

extern "C" __global__ void __launch_bounds__(THREADS)
update(const Chunk* __restrict__ chunks, const Rate* __restrict__ rates,
       const Step* __restrict__ step, const LossScale* __restrict__ loss_scale,
       const float* __restrict__ gradients, float* __restrict__ values,
       WORKING_TYPE* __restrict__ working, float* __restrict__ momenta,
       SECOND_MOMENT_TYPE* __restrict__ second_moments, AVERAGE_TYPE* __restrict__ averages) {
  const Chunk chunk = chunks[blockIdx.x];
  const int at = chunk.start + 8 * threadIdx.x;
  if (at >= chunk.end || step_is_skipped(loss_scale)) return;
  const bool trainable = chunk.rule != Rule::none;
  const bool has_momentum = trainable && chunk.rule != Rule::descend;
  const bool is_adam = given<SECOND_MOMENT_TYPE> && chunk.rule == Rule::adamw;

  Pack value = load_pack(values + at);
  Pack average = load_pack(averages + at);
  if (trainable) {
    const Pack gradient = load_pack(gradients + at);
    Pack m = {};  // the momentum
    Pack v = {};  // Adam's second moment
    if (has_momentum) m = load_pack(momenta + at);
    if (is_adam) v = load_pack(second_moments + at);
    const Rate rate = rates[chunk.group];
    FOR_PACK(k) {
      const float g = gradient[k];
      const float decay = chunk.decay * value[k];
      float direction = g + decay;
      if (is_adam) {
        m[k] = rate.momentum * m[k] + (1 - rate.momentum) * g;
        v[k] += chunk.one_minus_beta2 * (g * g - v[k]);
        const float denominator = sqrtf(v[k] * rate.bias_correction2) + ADAM_EPSILON;
        direction = __fdividef(m[k] * rate.bias_correction1, denominator) + decay;
      } else if (has_momentum) {
        m[k] = rate.momentum * m[k] + direction;
        direction = chunk.rule == Rule::nesterov ? direction + rate.momentum * m[k] : m[k];
      }
      value[k] -= rate.rate * direction;
    }
    store_pack(values + at, value);
    store_pack(working + at, value);
    if (has_momentum) store_pack(momenta + at, m);
    if (is_adam) store_pack(second_moments + at, v);
  }
  FOR_PACK(k) average[k] += (1 - step->average) * (value[k] - average[k]);
  store_pack(averages + at, average);
}
