// What becomes of a convolution's sums, in every tier.
//
// Defines, from conv/problem.py: the types OUTPUT, ADDEND and ACTIVATED; SCALED, BIASED, ADDED, HAS_ACTIVATED and
// MOMENTS; BARE if the sums need only rounding to bf16; those of functions.cuh; and the
// destination's CHANNELS, STORED_C and IMAGE_PIXELS, which a flattened product does not show.
#pragma once
#include "conv/geometry.cuh"
#include "common/functions.cuh"

constexpr u32 IMAGE_SIZE = IMAGE_PIXELS * STORED_C;

#define EPILOGUE_PARAMETERS                                                                  \
  OUTPUT *output, const float *scale, const float *bias, const ADDEND *addend, const ACTIVATED *activated, \
      const Target *targets
#define EPILOGUE Epilogue{output, scale, bias, addend, activated, targets}

// Works on packs of 8 channels, `at` elements into the destination.
struct Epilogue {
  OUTPUT* output;
  const float *scale, *bias;
  const ADDEND* addend;
  const ACTIVATED* activated;
  const Target* targets;

  struct Affine { Pack scale, bias; };
  struct Inputs { Pack addend, activated; };

  DEVICE Affine affine(int channel, int position = 0) const {
    return {SCALED ? load_pack(scale + channel) : Pack{},
            BIASED ? load_pack(bias + position * STORED_C + channel) : Pack{}};
  }

  DEVICE Inputs inputs(u32 at) const {
    return {ADDED ? load_pack(addend + at) : Pack{}, HAS_ACTIVATED ? load_pack(activated + at) : Pack{}};
  }

  DEVICE Pack finish(Pack sums, u32 at, const Affine& affine, const Inputs& inputs) const {
    const int channel = at % STORED_C, element = at % IMAGE_SIZE / STORED_C * CHANNELS + channel;
    FOR_PACK(i) {
      float value = SCALED ? sums[i] * affine.scale[i] : sums[i];
      if (BIASED) value += affine.bias[i];
      if (ADDED) value += inputs.addend[i];
      value = BACKWARD ? value * slope_from_output(inputs.activated[i]) : activate(value);
      value *= dropout_factor(targets, at / IMAGE_SIZE, element + i);
      sums[i] = CHANNELS == STORED_C || channel + i < CHANNELS ? value : 0;
    }
    return sums;
  }
};
