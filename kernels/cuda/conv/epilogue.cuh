// The fused epilogue of fprop and dgrad, as it applies to one pack of 8 channels.
//
// fprop:  y  = dropout(function(acc * scale + bias + addend))
// dgrad:  dx = (acc + bias + addend) * the derivative of the function and dropout at `activated`
//
// epilogue.py describes the stages. In place of `activated`, dgrad may have the `preactivation`
// that fprop saved, or a `mask`, with a bit for each element that says whether it was positive.
// With none of them, it takes the derivative at norm_input * norm_scale + norm_shift.
//
// Defines:
//   OUTPUT_TYPE, ADDEND_TYPE, NORM_INPUT_TYPE   element types
//   SAVED_TYPE                                  that of `activated` or `preactivation`
//   HAS_SCALE, HAS_BIAS, HAS_ADDEND             which inputs are given
//   HAS_ACTIVATED, HAS_NORM_SCALE, HAS_NORM_SHIFT   the same, of those that only dgrad takes
//   HAS_PREACTIVATION, HAS_MASK                 whether dgrad reads it, or fprop can save it
//   ADDEND_STRIDE   the addend has only the rows and columns that are multiples of this
//   KEEPS_LIVE      whether dgrad zeroes the images that only fill up a short batch
//   ROUND_ONLY      whether the accumulators need nothing but rounding to 16 bits
//   SUMS            whether the kernel writes partial sums for a batch norm; in fprop, y's moments
//   POOLS           whether fprop max-pools 2 x 2 windows, after the bias and before the function
//   UNPOOLS         whether dgrad goes on through the gradient of such a pooling
//   PADDED          whether the last pack may have channels of padding, which must stay zero
#pragma once
#include "common/functions.cuh"
#include "common/max_pooling.cuh"
#include "conv/geometry.cuh"

constexpr bool MOMENTS = SUMS && !DGRAD;
constexpr bool NORM_SUMS = SUMS && DGRAD;
constexpr bool READS_MASK = HAS_MASK && DGRAD;
constexpr bool READS_PREACTIVATION = HAS_PREACTIVATION && DGRAD;
constexpr bool READS_SAVED = READS_PREACTIVATION || HAS_ACTIVATED;

// One image where the function applies; epilogue.py's IMAGE. Its shape differs from the GEMM's
// after pooling, and in a flattened fully connected layer.
struct Image {
  Divisor size, height, width, padded_channels;  // `size` counts elements, with the padding
  u32 channels;
  u32 unpooled_height, unpooled_width;
};

// Every fprop and dgrad kernel takes these parameters, and gathers them with EPILOGUE.
#define EPILOGUE_PARAMETERS                                                                \
  OUTPUT_TYPE *output, const Image image, const float *scale, const float *bias,           \
      const ADDEND_TYPE *addend, SAVED_TYPE *preactivation, const SAVED_TYPE *activated,   \
      u8 *mask, const Target *targets, u8 *argmax, const NORM_INPUT_TYPE *norm_input,      \
      const float *norm_scale, const float *norm_shift, const float *mean,                 \
      const float *inverse_std
#define EPILOGUE                                                                        \
  {output, image, scale, bias, addend, preactivation, activated, mask, targets, argmax, \
   norm_input, norm_scale, norm_shift, mean, inverse_std}

template <class T> DEVICE StoredPack<T> load_if(bool wanted, const T* from) {
  return wanted ? StoredPack<T>::load(from) : StoredPack<T>{};
}

// Loading is separate from `apply`, so that a kernel can start many loads before it needs one.
// `at` is a pack's offset in the tensor that the function applies to.
struct Epilogue {
  OUTPUT_TYPE* output;
  const Image& image;
  const float* scale;
  const float* bias;
  const ADDEND_TYPE* addend;  // may be null if there is a bias
  SAVED_TYPE* preactivation;  // fprop writes it unless it is null, and dgrad reads it
  const SAVED_TYPE* activated;
  u8* mask;  // the same as the preactivation
  const Target* targets;
  u8* argmax;  // written if POOLS, unless it is null, and read if UNPOOLS
  const NORM_INPUT_TYPE* norm_input;
  const float* norm_scale;
  const float* norm_shift;
  const float* mean;
  const float* inverse_std;

  struct Affine {
    Pack scale, bias, norm_scale, norm_shift;

    DEVICE Pack operator()(Pack values) const {
      FOR_PACK(i) {
        if (HAS_SCALE) values[i] *= scale[i];
        if (HAS_BIAS) values[i] += bias[i];
      }
      return values;
    }

    DEVICE float normalised(const Pack& norm_input, int i) const {
      const float scaled = HAS_NORM_SCALE ? norm_input[i] * norm_scale[i] : norm_input[i];
      return HAS_NORM_SHIFT ? scaled + norm_shift[i] : scaled;
    }
  };

  struct Inputs {
    StoredPack<ADDEND_TYPE> addend;
    StoredPack<SAVED_TYPE> saved;  // the preactivation or the activated output
    StoredPack<NORM_INPUT_TYPE> norm_input;
    u32 mask;
    ArgmaxPack<u8> argmax;
  };

  // The registers that hold the used parts of those two.
  static constexpr int AFFINE_REGISTERS =
      8 * (HAS_SCALE + HAS_BIAS + HAS_NORM_SCALE + HAS_NORM_SHIFT);
  static constexpr int INPUT_REGISTERS =
      HAS_ADDEND * StoredPack<ADDEND_TYPE>::REGISTERS +
      READS_SAVED * StoredPack<SAVED_TYPE>::REGISTERS +
      NORM_SUMS * StoredPack<NORM_INPUT_TYPE>::REGISTERS + READS_MASK + 2 * UNPOOLS;

  // An unshared convolution has a bias for each `position`.
  DEVICE Affine load_affine(int channel, int position = 0) const {
    return {HAS_SCALE ? load_pack(scale + channel) : Pack{},
            HAS_BIAS ? load_pack(bias + position * image.padded_channels.value + channel) : Pack{},
            HAS_NORM_SCALE ? load_pack(norm_scale + channel) : Pack{},
            HAS_NORM_SHIFT ? load_pack(norm_shift + channel) : Pack{}};
  }

  // The addend's offset for the pack at `at`, or -1 if it lacks that pixel.
  DEVICE int addend_offset(u32 at) const {
    if (ADDEND_STRIDE == 1) return at;
    const u32 pixel = at / image.padded_channels;
    const u32 w = pixel % image.width;
    const u32 h = pixel / image.width % image.height;
    const u32 plane = pixel / image.width / image.height;
    const u32 row = plane * ceil_div(image.height.value, ADDEND_STRIDE) + h / ADDEND_STRIDE;
    const u32 own = row * ceil_div(image.width.value, ADDEND_STRIDE) + w / ADDEND_STRIDE;
    const bool exists = h % ADDEND_STRIDE == 0 && w % ADDEND_STRIDE == 0;
    return exists ? int(at - (pixel - own) * image.padded_channels.value) : -1;
  }

  DEVICE bool adds(int addend_at) const {
    return HAS_ADDEND && (!HAS_BIAS || addend) && (ADDEND_STRIDE == 1 || addend_at >= 0);
  }

  DEVICE Inputs load_inputs(u32 at) const { return load_inputs(at, addend_offset(at)); }

  DEVICE Inputs load_inputs(u32 at, int addend_at) const {
    return {load_if(adds(addend_at), addend + u32(addend_at)),
            load_if(READS_SAVED, (HAS_ACTIVATED ? activated : preactivation) + at),
            load_if(NORM_SUMS, norm_input + at),
            READS_MASK ? mask[at / 8] : 0u,
            UNPOOLS ? load_argmax(argmax + at) : ArgmaxPack<u8>{}};
  }

  DEVICE void prefetch_inputs(u32 at) const {
    if (adds(addend_offset(at))) prefetch_l2(addend + u32(addend_offset(at)));
    if (HAS_ACTIVATED) prefetch_l2(activated + at);
    if (READS_MASK) prefetch_l2(mask + at / 8);
    if (READS_PREACTIVATION) prefetch_l2(preactivation + at);
    if (NORM_SUMS) prefetch_l2(norm_input + at);
    if (UNPOOLS) prefetch_l2(argmax + at);
  }

  // With POOLS, `acc` is a window's maximum, which has had its scale and bias already.
  DEVICE Pack apply(Pack acc, u32 at, const Affine& affine, const Inputs& inputs) const {
    const u32 channel = at % image.padded_channels;
    const u32 element = at % image.size / image.padded_channels * image.channels + channel;
    if (!POOLS) acc = affine(acc);
    const Pack added = inputs.addend.values();
    const Pack saved = inputs.saved.values();
    const Pack unnormalised = inputs.norm_input.values();
    FOR_PACK(i) {
      float value = HAS_ADDEND ? acc[i] + added[i] : acc[i];
      if (!DGRAD) {
        value = activate(value);
      } else if (HAS_ACTIVATED) {
        value *= derivative_from_output(saved[i]);
      } else if (HAS_MASK) {
        value *= inputs.mask & 1 << i ? derivative_from_output(1) : derivative_from_output(0);
      } else if (READS_PREACTIVATION) {
        value *= derivative_from_input(saved[i]);
      } else {
        value *= derivative_from_input(affine.normalised(unnormalised, i));
      }
      value *= dropout_factor(targets, at / image.size, element + i);
      acc[i] = !PADDED || channel + i < image.channels ? value : 0;
    }
    return acc;
  }

  DEVICE void save_preactivation(const Pack& acc, u32 at, const Affine& affine,
                                 const Inputs& inputs) const {
    if (DGRAD || !HAS_PREACTIVATION || !preactivation) return;
    Pack values = affine(acc);
    const Pack added = inputs.addend.values();
    FOR_PACK(i) {
      if (HAS_ADDEND) values[i] += added[i];
      if (PADDED && at % image.padded_channels + i >= image.channels) values[i] = 0;
    }
    store_pack(preactivation + at, values);
  }

  DEVICE void save_mask(u32 at, const Pack& stored) const {
    if (!DGRAD && HAS_MASK && mask) mask[at / 8] = positive_bits(stored);
  }

  DEVICE void store(u32 at, const Pack& values, const Inputs& inputs) const {
    if constexpr (UNPOOLS) {
      const Unpooling unpooling = {image.height, image.width, image.unpooled_height,
                                   image.unpooled_width, image.padded_channels.value};
      unpooling.store(output, at / image.padded_channels, at, values, inputs.argmax);
    } else {
      store_pack(output + at, values);
    }
  }
};
