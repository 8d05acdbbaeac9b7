// The fused epilogue of fprop and dgrad, as it applies to one pack of 8 channels.
//
// fprop:  y  = dropout(function(acc * scale + bias + addend))
// dgrad:  dx = (acc + addend) * the derivative of the function and dropout that gave `activated`
//
// Defines:
//   OUTPUT_TYPE, ADDEND_TYPE, ACTIVATED_TYPE          element types
//   HAS_SCALE, HAS_BIAS, HAS_ADDEND, HAS_ACTIVATED    which inputs are given
//   MOMENTS      whether the kernel writes partial moments of y, for a batch norm that follows
//   ROUND_ONLY   whether the accumulators need nothing but rounding to 16 bits
//   CHANNELS, PADDED_CHANNELS, IMAGE_PIXELS   the shape of one image of the destination. It differs
//                from the GEMM's where a fully connected layer has been flattened.
#pragma once
#include "common/functions.cuh"
#include "conv/geometry.cuh"

constexpr u32 IMAGE_SIZE = IMAGE_PIXELS * PADDED_CHANNELS;

// Every fprop and dgrad kernel takes these parameters, and gathers them with EPILOGUE.
#define EPILOGUE_PARAMETERS                                                              \
  OUTPUT_TYPE *output, const float *scale, const float *bias, const ADDEND_TYPE *addend, \
      const ACTIVATED_TYPE *activated, const Target *targets
#define EPILOGUE Epilogue{output, scale, bias, addend, activated, targets}

// Loading is separate from `apply`, so that a kernel can start many loads before it needs one.
// `at` is a pack's offset in the destination.
struct Epilogue {
  OUTPUT_TYPE* output;
  const float* scale;
  const float* bias;
  const ADDEND_TYPE* addend;
  const ACTIVATED_TYPE* activated;
  const Target* targets;

  struct Affine {
    Pack scale, bias;
  };

  struct Inputs {
    Pack addend, activated;
  };

  // An unshared convolution has a bias for each `position`.
  DEVICE Affine load_affine(int channel, int position = 0) const {
    return {HAS_SCALE ? load_pack(scale + channel) : Pack{},
            HAS_BIAS ? load_pack(bias + position * PADDED_CHANNELS + channel) : Pack{}};
  }

  DEVICE Inputs load_inputs(u32 at) const {
    return {HAS_ADDEND ? load_pack(addend + at) : Pack{},
            HAS_ACTIVATED ? load_pack(activated + at) : Pack{}};
  }

  DEVICE Pack apply(Pack acc, u32 at, const Affine& affine, const Inputs& inputs) const {
    const int channel = at % PADDED_CHANNELS;
    const int element = at % IMAGE_SIZE / PADDED_CHANNELS * CHANNELS + channel;
    FOR_PACK(i) {
      float value = HAS_SCALE ? acc[i] * affine.scale[i] : acc[i];
      if (HAS_BIAS) value += affine.bias[i];
      if (HAS_ADDEND) value += inputs.addend[i];
      value = DGRAD ? value * derivative_from_output(inputs.activated[i]) : activate(value);
      value *= dropout_factor(targets, at / IMAGE_SIZE, element + i);
      acc[i] = CHANNELS == PADDED_CHANNELS || channel + i < CHANNELS ? value : 0;
    }
    return acc;
  }
};
