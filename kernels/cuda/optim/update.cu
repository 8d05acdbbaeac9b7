// The optimiser's step for every parameter, in one launch. It also writes the 16-bit copy of the
// master weights, and their exponential moving average (EMA). ops.Rule has the formulas.
//
// Layout: flat arenas that share their offsets. Their padding is zero, and every rule keeps it so.
// Threads: a block for each entry of `chunks`, and a thread for every 8 elements of the chunk.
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

// A thread's 8 elements are two groups of 4, a stripe apart. So each fp32 access of a warp covers
// whole sectors, where 8 consecutive floats a thread would write every sector in two halves.
constexpr int STRIPE = 64;  // parameters are padded to a multiple of two stripes

DEVICE Pack load_striped(const float* from) {
  const float4 a = *(const float4*)from, b = *(const float4*)(from + STRIPE);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store_striped(float* to, const Pack& p) {
  *(float4*)to = make_float4(p[0], p[1], p[2], p[3]);
  *(float4*)(to + STRIPE) = make_float4(p[4], p[5], p[6], p[7]);
}

template <Format F> DEVICE void store_striped(Half<F>* to, const Pack& p) {
  *(uint2*)to = make_uint2(round_pair<F>(p[0], p[1]), round_pair<F>(p[2], p[3]));
  *(uint2*)(to + STRIPE) = make_uint2(round_pair<F>(p[4], p[5]), round_pair<F>(p[6], p[7]));
}

DEVICE Pack load_striped(const Absent*) { return {}; }
DEVICE void store_striped(Absent*, const Pack&) {}

extern "C" __global__ void __launch_bounds__(THREADS)
update(const Chunk* __restrict__ chunks, const Rate* __restrict__ rates,
       const Step* __restrict__ step, const LossScale* __restrict__ loss_scale,
       const float* __restrict__ gradients, float* __restrict__ values,
       WORKING_TYPE* __restrict__ working, float* __restrict__ momenta,
       SECOND_MOMENT_TYPE* __restrict__ second_moments, AVERAGE_TYPE* __restrict__ averages) {
  wait_for_predecessors();
  const Chunk chunk = chunks[blockIdx.x];
  const int at = chunk.start + threadIdx.x / 16 * 2 * STRIPE + threadIdx.x % 16 * 4;
  if (at >= chunk.end || step_is_skipped(loss_scale)) return;
  const bool trainable = chunk.rule != Rule::none;
  const bool has_momentum = trainable && chunk.rule != Rule::descend;
  const bool is_adam = given<SECOND_MOMENT_TYPE> && chunk.rule == Rule::adamw;

  Pack value = load_striped(values + at);
  Pack average = load_striped(averages + at);
  if (trainable) {
    const Pack gradient = load_striped(gradients + at);
    Pack m = {};  // the momentum
    Pack v = {};  // Adam's second moment
    if (has_momentum) m = load_striped(momenta + at);
    if (is_adam) v = load_striped(second_moments + at);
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
    store_striped(values + at, value);
    store_striped(working + at, value);
    if (has_momentum) store_striped(momenta + at, m);
    if (is_adam) store_striped(second_moments + at, v);
  }
  FOR_PACK(k) average[k] += (1 - step->average) * (value[k] - average[k]);
  store_striped(averages + at, average);
}
