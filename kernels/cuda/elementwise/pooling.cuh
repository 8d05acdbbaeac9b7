// The geometry of pooling, seen from an output and from an input.
// Defines: POOLING, INDEX_TYPE, and DEPTH_AXIS, HEIGHT_AXIS and WIDTH_AXIS for the template below.
// No pooling is a sum over one tap, which compiles to nothing.
#pragma once
#include "common/numbers.cuh"

enum class Pooling { max, min, average, sum };
constexpr Pooling MODE = Pooling::POOLING;
constexpr bool SELECTS = MODE == Pooling::max || MODE == Pooling::min;

// One end of a tap: a coordinate or a pixel, safe to read even where the tap does not exist.
struct Link { int at, tap; bool exists; };

template <int Inputs, int Outputs, int Size, int Stride, int Padding, int Dilation> struct Axis {
  static constexpr int INPUTS = Inputs, OUTPUTS = Outputs, TAPS = Size;
  static constexpr int SPAN = (Size - 1) * Dilation + 1, REACH = (Outputs - 1) * Stride + SPAN;
  static constexpr bool OVERHANGS = Padding > 0 || REACH - Padding > Inputs;
  static constexpr bool TRIVIAL = Size == 1 && Stride == 1 && Padding == 0 && Inputs == Outputs;

  // The windows that may hold a given input: the nearest few, STEP apart, or else all of them.
  static constexpr int STEP = Stride == 1 ? Dilation : 1, NEAREST = ceil_div(SPAN, Stride * STEP);
  static constexpr int HOLDERS = NEAREST < Outputs ? NEAREST : Outputs;

  static DEVICE Link input(int output, int tap) {
    const int at = output * Stride - Padding + tap * Dilation;
    const bool exists = !OVERHANGS || u32(at) < Inputs;
    return {exists ? at : 0, tap, exists};
  }

  static DEVICE Link holder(int input, int number) {
    const int at = NEAREST < Outputs ? int(u32(input + Padding) / Stride) - number * STEP : number;
    const u32 offset = input + Padding - at * Stride;
    const bool exists = u32(at) < Outputs && offset < SPAN && offset % Dilation == 0;
    return {exists ? at : 0, int(offset / Dilation), exists};
  }

  static DEVICE int taps_inside(int output) {
    if (!OVERHANGS) return Size;
    const int start = output * Stride - Padding;
    const int before = (max(-start, 0) + Dilation - 1) / Dilation;
    return min(Size, (Inputs - start + Dilation - 1) / Dilation) - before;
  }
};

using Depth = Axis<DEPTH_AXIS>;
using Height = Axis<HEIGHT_AXIS>;
using Width = Axis<WIDTH_AXIS>;

constexpr int TAPS = Depth::TAPS * Height::TAPS * Width::TAPS;
constexpr int HOLDERS = Depth::HOLDERS * Height::HOLDERS * Width::HOLDERS;
constexpr int INPUT_PIXELS = Depth::INPUTS * Height::INPUTS * Width::INPUTS;
constexpr int OUTPUT_PIXELS = Depth::OUTPUTS * Height::OUTPUTS * Width::OUTPUTS;
constexpr bool POOLS = !(Depth::TRIVIAL && Height::TRIVIAL && Width::TRIVIAL);

struct Point { int z, y, x; };

template <int Rows, int Columns> DEVICE Point point(u32 index) {
  return {int(index / (Rows * Columns)), int(index / Columns % Rows), int(index % Columns)};
}

template <int Rows, int Columns> DEVICE Link joined(Link z, Link y, Link x) {
  return {(z.at * Rows + y.at) * Columns + x.at, (z.tap * Height::TAPS + y.tap) * Width::TAPS + x.tap,
          z.exists && y.exists && x.exists};
}

// These take and give pixels within one image.
DEVICE Link input_of(int output, int tap) {
  if (!POOLS) return {output, 0, true};
  const Point o = point<Height::OUTPUTS, Width::OUTPUTS>(output), t = point<Height::TAPS, Width::TAPS>(tap);
  return joined<Height::INPUTS, Width::INPUTS>(
      Depth::input(o.z, t.z), Height::input(o.y, t.y), Width::input(o.x, t.x));
}

DEVICE Link holder_of(int input, int number) {
  if (!POOLS) return {input, 0, true};
  const Point i = point<Height::INPUTS, Width::INPUTS>(input);
  const Point n = point<Height::HOLDERS, Width::HOLDERS>(number);
  return joined<Height::OUTPUTS, Width::OUTPUTS>(
      Depth::holder(i.z, n.z), Height::holder(i.y, n.y), Width::holder(i.x, n.x));
}

DEVICE float tap_weight(int output) {
  if (MODE != Pooling::average) return 1;
  const Point o = point<Height::OUTPUTS, Width::OUTPUTS>(output);
  return 1.0f / (Depth::taps_inside(o.z) * Height::taps_inside(o.y) * Width::taps_inside(o.x));
}

// The winning taps of a pack of channels, packed by hand so that they move in one access.
using ArgmaxIndex = INDEX_TYPE;

struct alignas(8 * sizeof(ArgmaxIndex)) ArgmaxPack {
  static constexpr int BITS = 8 * sizeof(ArgmaxIndex), A_WORD = 32 / BITS;
  u32 words[8 / A_WORD];
  DEVICE int operator[](int k) const { return ArgmaxIndex(words[k / A_WORD] >> k % A_WORD * BITS); }
  DEVICE void add(int k, u32 tap) { words[k / A_WORD] |= tap << k % A_WORD * BITS; }
};
