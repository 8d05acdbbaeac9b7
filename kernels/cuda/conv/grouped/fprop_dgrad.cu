// A grouped or unshared convolution, or its input gradient, without tensor cores.
// A thread makes 8 channels of one pixel; threads count through (class, pixel, pack), so a warp
// reads and writes whole rows of channels. Layouts as in conv/grouped/groups.cuh.
#include "conv/epilogue.cuh"
#include "conv/grouped/groups.cuh"

// The gradient of one input channel, from one pixel of dy and one tap's weights.
DEVICE float gather_gradient(const Working* dy, const Working* tap, int channel) {
  const int first = channel / GROUP_IN * GROUP_OUT;
  const Working* weights = tap + channel % GROUP_IN * OUT_C;
  float sum = 0;
  if (GROUPS == 1 || GROUP_OUT % 8 == 0) {
    for (int output = first; output < first + GROUP_OUT; output += 8) {
      const Pack a = load_pack(dy + output), b = load_pack(weights + output);
      FOR_PACK(i) sum += a[i] * b[i];
    }
  } else {
    for (int output = first; output < first + GROUP_OUT; ++output) sum += load(dy + output) * load(weights + output);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
conv_direct(const Working* __restrict__ source, const Working* __restrict__ weights, EPILOGUE_PARAMETERS) {
  constexpr u32 PACKS = COLUMNS / 8;
  const u32 index = blockIdx.x * THREADS + threadIdx.x, channel = index % PACKS * 8;
  if (index / PACKS / PIXELS >= CLASSES) return;
  const PixelClass pixels(index / PACKS / PIXELS);
  const int pixel = index / PACKS % PIXELS, destination = pixels.destination(pixel);
  if (destination < 0) return;

  const Place corner = corner_of(pixel);
  constexpr int AT_ONCE = DEPTHWISE && CLASSES == 1 ? (TAPS <= 9 ? TAPS : AxisW::SIZE) : 1;
  Pack sums = {};
#pragma unroll AT_ONCE
  for (int t = 0; t < pixels.taps(); ++t) {
    const Place place = corner + pixels.distance(t * SOURCE_C);
    if (!place.inside()) continue;
    const u32 position = (BACKWARD ? place.offset / SOURCE_C : pixel) % POSITIONS;
    const Working* tap = weights + (position * TAPS + pixels.tap(t).number) * WEIGHT_INPUTS * OUT_C;
    if (!BACKWARD || DEPTHWISE) {
      for (int input = 0; input < GROUP_IN; ++input)
        add_products(sums.values, group_inputs(source + place.offset, channel, input),
                     load_pack(tap + input * OUT_C + channel));
    } else {
      FOR_PACK(i)
        if (channel + i < CHANNELS) sums[i] += gather_gradient(source + place.offset, tap, channel + i);
    }
  }

  const Epilogue epilogue = EPILOGUE;
  const u32 at = destination * COLUMNS + channel;
  store_pack(output + at, epilogue.finish(sums, at, epilogue.affine(channel, pixel % POSITIONS), epilogue.inputs(at)));
}
