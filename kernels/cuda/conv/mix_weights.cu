// Scales each filter by the share of its input in its output, and the gradient of that.
//
// Layout: weights are TAPS x PADDED_INPUTS x PADDED_OUTPUTS. `connected` and `mix` are INPUTS x
// OUTPUTS, with rows CONNECTED_ROW and MIX_ROW long; d_mix is MIX_ROWS rows like those of mix.
// Threads: a block for every 8 outputs, one 32-byte sector. A thread keeps one of them, and takes
// every (THREADS / 8)-th input.
#include "common/numbers.cuh"
#include "common/reduce.cuh"

#define FOR_INPUTS(i) for (int i = threadIdx.x / 8; i < PADDED_INPUTS; i += THREADS / 8)

// The shares of one output's inputs.
struct Shares {
  const u8* connected;
  const MIX_TYPE* mix;
  const int output = 8 * blockIdx.x + threadIdx.x % 8;
  float top = -3.4e38f, factor = 1;
  int count = 0;

  DEVICE Shares(const u8* connected, const MIX_TYPE* mix) : connected(connected), mix(mix) {
    if (!given<MIX_TYPE>) return;
    FOR_INPUTS(i) if (joined(i)) top = fmaxf(top, logit(i)), ++count;
    top = block_reduce<THREADS, 8>(top, Largest());
    count = block_sum<THREADS, 8>(count);
    float odds = 0;
    FOR_INPUTS(i) odds += of(i);
    factor = count / block_sum<THREADS, 8>(odds);
  }

  DEVICE bool joined(int i) const { return i < INPUTS && output < OUTPUTS && connected[i * CONNECTED_ROW + output]; }
  DEVICE float logit(int i) const { return load(mix + i * MIX_ROW + output); }
  DEVICE float of(int i) const { return !joined(i) ? 0 : given<MIX_TYPE> ? factor * expf(logit(i) - top) : 1; }
  DEVICE int at(int tap, int i) const { return (tap * PADDED_INPUTS + i) * PADDED_OUTPUTS + output; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
mix_weights(const float* __restrict__ weights, const u8* __restrict__ connected,
            const MIX_TYPE* __restrict__ mix, MIXED_TYPE* __restrict__ mixed) {
  const Shares shares(connected, mix);
  FOR_INPUTS(i) {
    const float share = shares.of(i);
#pragma unroll 16
    for (int tap = 0; tap < TAPS; ++tap) store(mixed + shares.at(tap, i), weights[shares.at(tap, i)] * share);
  }
}

// d_weights and d_mix may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
mix_weights_gradient(const float* __restrict__ weights, const u8* __restrict__ connected,
                     const MIX_TYPE* __restrict__ mix, const MIXED_TYPE* __restrict__ d_mixed,
                     float* __restrict__ d_weights, float* __restrict__ d_mix) {
  const Shares shares(connected, mix);
  const bool owns_mix = d_mix && shares.output < MIX_ROW;
  float total = 0;
  FOR_INPUTS(i) {
    const float share = shares.of(i);
    float pull = 0;
#pragma unroll 16
    for (int tap = 0; tap < TAPS; ++tap) {
      const float upstream = load(d_mixed + shares.at(tap, i));
      if (d_weights) d_weights[shares.at(tap, i)] = upstream * share;
      pull += upstream * weights[shares.at(tap, i)];
    }
    total += share * pull;
    if (owns_mix && i < MIX_ROWS) d_mix[i * MIX_ROW + shares.output] = pull;  // until the mean is known
  }
  const float mean = block_sum<THREADS, 8>(total) / max(shares.count, 1);
  FOR_INPUTS(i) if (owns_mix && i < MIX_ROWS) {
    float& pull = d_mix[i * MIX_ROW + shares.output];
    pull = shares.of(i) * (pull - mean);
  }
}
