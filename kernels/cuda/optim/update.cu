// Every parameter's optimiser step, its narrow copy and its moving average, in one launch.
//
// Layout: flat arenas with the same offsets. Their padding is zeros, which every rule keeps.
// Threads: a block for each chunk of a part that has something to do, a thread for each pack.
#include "common/numbers.cuh"
#include "common/records.cuh"

enum class Rule { none, descend, sgd, nesterov, adamw };

struct Chunk {
  int start, end;
  Rule rule;
  int group;
  float decay, forgetting;  // 1 - beta2, which keeps more digits than beta2 would
};

extern "C" __global__ void __launch_bounds__(THREADS)
update(const Chunk* __restrict__ chunks, const Rate* __restrict__ rates,
       const Step* __restrict__ step, const float* __restrict__ gradients,
       float* __restrict__ values, WORKING_TYPE* __restrict__ working, float* __restrict__ firsts,
       SECOND_TYPE* __restrict__ seconds, AVERAGE_TYPE* __restrict__ averages) {
  const Chunk chunk = chunks[blockIdx.x];
  const int at = chunk.start + 8 * threadIdx.x;
  if (at >= chunk.end) return;
  const bool moves = chunk.rule != Rule::none, remembers = moves && chunk.rule != Rule::descend;
  const bool adapts = given<SECOND_TYPE> && chunk.rule == Rule::adamw;

  Pack value = load_pack(values + at), average = load_pack(averages + at);
  if (moves) {
    const Pack gradient = load_pack(gradients + at);
    Pack first = {}, second = {};
    if (remembers) first = load_pack(firsts + at);
    if (adapts) second = load_pack(seconds + at);
    const Rate rate = rates[chunk.group];
    FOR_PACK(k) {
      const float g = gradient[k], decay = chunk.decay * value[k];
      float direction = g + decay;
      if (adapts) {
        first[k] = rate.momentum * first[k] + (1 - rate.momentum) * g;
        second[k] += chunk.forgetting * (g * g - second[k]);
        const float spread = sqrtf(second[k] * rate.bias_correction2) + ADAM_EPSILON;
        direction = __fdividef(first[k] * rate.bias_correction1, spread) + decay;
      } else if (remembers) {
        first[k] = rate.momentum * first[k] + direction;
        direction = chunk.rule == Rule::nesterov ? direction + rate.momentum * first[k] : first[k];
      }
      value[k] -= rate.rate * direction;
    }
    store_pack(values + at, value);
    store_pack(working + at, value);
    if (remembers) store_pack(firsts + at, first);
    if (adapts) store_pack(seconds + at, second);
  }
  FOR_PACK(k) average[k] += (1 - step->average) * (value[k] - average[k]);
  store_pack(averages + at, average);
}
