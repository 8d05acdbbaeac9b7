// Scales the filter from each input to each output by a mixing coefficient, and the gradient of
// that. The coefficient is 0 where the two are not connected. Otherwise it is 1 or, if `mix` is
// given, the softmax of `mix` over the output's connected inputs, times their number.
//
// Layout: weights are TAPS x PADDED_INPUTS x PADDED_OUTPUTS. `connected`, `mix` and `d_mix` are
// INPUTS x OUTPUTS, with the row strides below.
// Threads: a block for every 8 outputs, which are one 32-byte sector. A thread keeps one output,
// and takes every (THREADS / 8)-th input.
// Defines:
//   MIX_TYPE, MIXED_TYPE                  element types
//   INPUTS, OUTPUTS                       channels, without padding
//   TAPS, PADDED_INPUTS, PADDED_OUTPUTS   the shape of the weights
//   CONNECTED_STRIDE, MIX_STRIDE          row strides
//   MIX_ROWS                              rows of `d_mix`, with padding
//   THREADS                               threads in a block
#include "common/numbers.cuh"
#include "common/reduce.cuh"

#define FOR_INPUTS(i) for (int i = threadIdx.x / 8; i < PADDED_INPUTS; i += THREADS / 8)

// The mixing coefficients of this thread's output. The whole block must construct it together.
struct Coefficients {
  const u8* connected;
  const MIX_TYPE* mix;
  const int output = 8 * blockIdx.x + threadIdx.x % 8;
  float max_logit = -3.4e38f;
  float normaliser = 1;
  int count = 0;  // of connected inputs

  DEVICE Coefficients(const u8* connected, const MIX_TYPE* mix) : connected(connected), mix(mix) {
    if (given<MIX_TYPE>) prepare_softmax();
  }

  DEVICE void prepare_softmax() {
    FOR_INPUTS(i) {
      if (!is_connected(i)) continue;
      max_logit = fmaxf(max_logit, logit(i));
      ++count;
    }
    max_logit = block_reduce<THREADS, 8>(max_logit, Max());
    count = block_sum<THREADS, 8>(count);
    float sum_exp = 0;
    FOR_INPUTS(i) sum_exp += of(i);
    normaliser = count / block_sum<THREADS, 8>(sum_exp);
  }

  DEVICE bool is_connected(int i) const {
    return i < INPUTS && output < OUTPUTS && connected[i * CONNECTED_STRIDE + output];
  }

  DEVICE float logit(int i) const { return load(mix + i * MIX_STRIDE + output); }

  DEVICE float of(int i) const {
    if (!is_connected(i)) return 0;
    return given<MIX_TYPE> ? normaliser * expf(logit(i) - max_logit) : 1;
  }

  DEVICE int weight_index(int tap, int i) const {
    return (tap * PADDED_INPUTS + i) * PADDED_OUTPUTS + output;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
mix_weights(const float* __restrict__ weights, const u8* __restrict__ connected,
            const MIX_TYPE* __restrict__ mix, MIXED_TYPE* __restrict__ mixed) {
  wait_for_predecessors();
  const Coefficients coefficients(connected, mix);
  FOR_INPUTS(i) {
    const float coefficient = coefficients.of(i);
    #pragma unroll 16
    for (int tap = 0; tap < TAPS; ++tap) {
      const int at = coefficients.weight_index(tap, i);
      store(mixed + at, weights[at] * coefficient);
    }
  }
}

// d_weights and d_mix may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
mix_weights_gradient(const float* __restrict__ weights, const u8* __restrict__ connected,
                     const MIX_TYPE* __restrict__ mix, const MIXED_TYPE* __restrict__ d_mixed,
                     float* __restrict__ d_weights, float* __restrict__ d_mix) {
  wait_for_predecessors();
  const Coefficients coefficients(connected, mix);
  const bool writes_d_mix = d_mix && coefficients.output < MIX_STRIDE;
  float weighted_sum = 0;
  FOR_INPUTS(i) {
    const float coefficient = coefficients.of(i);
    float d_coefficient = 0;
    #pragma unroll 16
    for (int tap = 0; tap < TAPS; ++tap) {
      const int at = coefficients.weight_index(tap, i);
      const float upstream = load(d_mixed + at);
      if (d_weights) d_weights[at] = upstream * coefficient;
      d_coefficient += upstream * weights[at];
    }
    weighted_sum += coefficient * d_coefficient;
    // d_mix holds the coefficients' gradients until their weighted mean is known.
    if (writes_d_mix && i < MIX_ROWS) d_mix[i * MIX_STRIDE + coefficients.output] = d_coefficient;
  }

  // The backward pass of the softmax.
  const float mean = block_sum<THREADS, 8>(weighted_sum) / max(coefficients.count, 1);
  FOR_INPUTS(i) {
    if (writes_d_mix && i < MIX_ROWS) {
      float& gradient = d_mix[i * MIX_STRIDE + coefficients.output];
      gradient = coefficients.of(i) * (gradient - mean);
    }
  }
}
