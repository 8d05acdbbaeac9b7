// Direct fprop or dgrad of a grouped or unshared convolution.
//
// Layout: images are N x D x H x W x C, and weights are as in direct.cuh.
// Threads: one for each pack of the destination, in the order (phase, pixel, pack), so a warp
// reads and writes whole rows of channels.
// Defines: only those of the headers.
#include "conv/epilogue.cuh"
#include "conv/grouped/direct.cuh"

// What one pixel of dy, through one tap's weights, adds to the gradient of one input channel.
DEVICE float input_gradient(const Working* dy, const Working* tap_weights, int outputs,
                            int channel) {
  const int first = channel / GROUP_IN * GROUP_OUT;
  const Working* weights = tap_weights + channel % GROUP_IN * outputs;
  float sum = 0;
  if (GROUPS == 1 || GROUP_OUT % 8 == 0) {
    for (int output = first; output < first + GROUP_OUT; output += 8) {
      const Pack a = load_pack(dy + output);
      const Pack b = load_pack(weights + output);
      FOR_PACK(i) sum += a[i] * b[i];
    }
  } else {
    for (int output = first; output < first + GROUP_OUT; ++output) {
      sum += load(dy + output) * load(weights + output);
    }
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
fprop_dgrad_direct(const Working* __restrict__ source, const Working* __restrict__ weights,
                   const Shape shape, EPILOGUE_PARAMETERS) {
  wait_for_predecessors();
  const int outputs = DGRAD ? shape.source.c : shape.destination.c;
  const u32 packs = shape.destination.c / 8;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 channel = index % packs * 8;
  const u32 row = index / packs;
  if (row >= PHASES * shape.pixels) return;
  const u32 phase_index = PHASES > 1 ? row / shape.pixels : 0;
  const Phase phase(shape, phase_index);
  const int pixel = row - phase_index * shape.pixels;
  const int destination = phase.destination(pixel);
  if (destination < 0) return;

  const Position origin = shape.window_origin(pixel);
  constexpr int TAPS_IN_FLIGHT = DEPTHWISE && PHASES == 1 ? (TAPS <= 9 ? TAPS : AxisW::SIZE) : 1;
  Pack acc = {};
  #pragma unroll TAPS_IN_FLIGHT
  for (int t = 0; t < phase.taps(); ++t) {
    const Position position = origin + phase.displacement(t, 0);
    if (!shape.in_bounds(position)) continue;
    const Working* source_pixel = source + position.offset;
    // Unshared filters belong to the pixels of y.
    const u32 filter = (DGRAD ? position.offset / outputs : pixel) % POSITIONS;
    const Working* tap = weights + (filter * TAPS + phase.tap(t).number) * WEIGHT_INPUTS * outputs;
    if (!DGRAD || DEPTHWISE) {
      for (int input = 0; input < GROUP_IN; ++input) {
        multiply_add(acc.values, load_group_inputs(source_pixel, channel, input),
                     load_pack(tap + input * outputs + channel));
      }
    } else {
      FOR_PACK(i) {
        if (channel + i >= GROUPS * GROUP_IN) continue;
        acc[i] += input_gradient(source_pixel, tap, outputs, channel + i);
      }
    }
  }

  const Epilogue epilogue = EPILOGUE;
  const u32 at = destination * shape.destination.c + channel;
  const Epilogue::Affine affine = epilogue.load_affine(channel, pixel % POSITIONS);
  store_pack(output + at, epilogue.apply(acc, at, affine, epilogue.load_inputs(at)));
}
