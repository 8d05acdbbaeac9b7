// A convolution as a matrix product. Its rows are destination pixels; its depth runs through
// the taps and, within each, the source's channels. The source is x, or dy when BACKWARD.
//
// Backward, pixels with the same remainder by the stride form a class. A class meets only every
// so-manyth tap, and is a convolution of stride 1 with just those: no zeros are multiplied.
//
// Defines, from conv/geometry.py: BACKWARD, BATCH, IN_C and OUT_C (as stored), AXIS_D, _H and _W.
#pragma once
#include "common/numbers.cuh"

constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int common_factor(int a, int b) { return b ? common_factor(b, a % b) : a; }
constexpr int bit_length(int x) { return x ? 1 + bit_length(x / 2) : 0; }

// Tap t of a class's pixel i reads the source at i * STEP + origin + t * REACH, and is the
// filter's tap first + t * TAP_STEP.
template <int In, int Out, int Size, int Stride, int Padding, int Dilation> struct Axis {
  static constexpr int SIZE = Size, SOURCE = BACKWARD ? Out : In, DESTINATION = BACKWARD ? In : Out;
  static constexpr int CLASSES = BACKWARD ? Stride : 1, STEP = BACKWARD ? 1 : Stride;
  static constexpr int COUNT = ceil_div(DESTINATION, CLASSES);
  static constexpr int TAP_STEP = CLASSES / common_factor(CLASSES, Dilation);
  static constexpr int REACH = BACKWARD ? -Dilation * TAP_STEP / Stride : Dilation;

  // Bounds on the coordinates read. An axis that stays inside the source needs no test.
  static constexpr int SPAN = (Size - 1) * Dilation;
  static constexpr int LOWEST = BACKWARD ? (Padding - SPAN) / Stride : -Padding;
  static constexpr int HIGHEST = (COUNT - 1) * STEP + (BACKWARD ? ceil_div(Padding, Stride) : SPAN - Padding);
  static constexpr int BITS = LOWEST >= 0 && HIGHEST < SOURCE
      ? 0 : 1 + bit_length(larger(HIGHEST, SOURCE) + larger(-LOWEST, 0));

  int phase, first = 0, taps = Size, origin = BACKWARD ? Padding : -Padding;
  u32 reciprocal = 0;

  DEVICE Axis(u32 index) : phase(index % CLASSES) {
    if constexpr (CLASSES > 1) {
      while (first < TAP_STEP && (phase + Padding - first * Dilation) % Stride) ++first;
      taps = first < TAP_STEP ? ceil_div(Size - first, TAP_STEP) : 0;
      origin = (phase + Padding - first * Dilation) / Stride;
      reciprocal = (1u << 31) / max(taps, 1) + 1;
    }
  }

  // Takes this axis's digit off a tap's number.
  DEVICE int take_tap(u32& number) const {
    const u32 whole = number;
    number = CLASSES == 1 ? whole / Size : __umulhi(2 * whole, reciprocal);
    return whole - number * taps;
  }
};

using AxisD = Axis<AXIS_D>;
using AxisH = Axis<AXIS_H>;
using AxisW = Axis<AXIS_W>;

constexpr int SOURCE_C = BACKWARD ? OUT_C : IN_C, COLUMNS = BACKWARD ? IN_C : OUT_C;
constexpr int CLASSES = AxisD::CLASSES * AxisH::CLASSES * AxisW::CLASSES;
constexpr int TAPS = AxisD::SIZE * AxisH::SIZE * AxisW::SIZE;
constexpr int PIXELS = BATCH * AxisD::COUNT * AxisH::COUNT * AxisW::COUNT;  // of one class

struct Point { int n, d, h, w; };

DEVICE Point point_of(u32 pixel) {
  const u32 row = pixel / AxisW::COUNT, plane = row / AxisH::COUNT;
  return {int(plane / AxisD::COUNT), int(plane % AxisD::COUNT), int(row % AxisH::COUNT),
          int(pixel % AxisW::COUNT)};
}

// The three coordinates of a place share one word, each under a guard bit that a borrow clears,
// so that two additions test all six bounds.
template <bool Wide> struct Word { using Type = u32; };
template <> struct Word<true> { using Type = u64; };
using Fields = Word<(AxisD::BITS + AxisH::BITS + AxisW::BITS > 32)>::Type;

constexpr Fields fields(int d, int h, int w) {
  return (((Fields(AxisD::BITS ? d : 0) << AxisH::BITS) + Fields(AxisH::BITS ? h : 0)) << AxisW::BITS) +
         Fields(AxisW::BITS ? w : 0);
}
constexpr Fields GUARDS = fields(1ll << AxisD::BITS >> 1, 1ll << AxisH::BITS >> 1, 1ll << AxisW::BITS >> 1);
constexpr Fields LIMITS = fields(AxisD::SOURCE - 1, AxisH::SOURCE - 1, AxisW::SOURCE - 1);

// A window's corner, a tap's distance from it, or their sum. Offsets wrap around on the way.
struct Place {
  u32 offset;
  Fields coordinates;

  DEVICE Place operator+(Place other) const { return {offset + other.offset, coordinates + other.coordinates}; }
  DEVICE bool inside() const {
    return ((GUARDS + coordinates) & (GUARDS + LIMITS - coordinates) & GUARDS) == GUARDS;
  }
};

DEVICE Place place_of(u32 n, int d, int h, int w) {
  return {(((n * AxisD::SOURCE + d) * AxisH::SOURCE + h) * AxisW::SOURCE + w) * SOURCE_C, fields(d, h, w)};
}

template <class A> constexpr bool KEEPS_SIZE = A::STEP == 1 && A::COUNT == A::SOURCE;

DEVICE Place corner_of(u32 pixel) {
  const Point p = point_of(pixel);
  Place corner = place_of(p.n, p.d * AxisD::STEP, p.h * AxisH::STEP, p.w * AxisW::STEP);
  if (KEEPS_SIZE<AxisD> && KEEPS_SIZE<AxisH> && KEEPS_SIZE<AxisW>) corner.offset = pixel * SOURCE_C;
  return corner;
}

struct Tap { int d, h, w, number; };  // its distance from the corner, and its number in the filter

struct PixelClass {
  AxisD d;
  AxisH h;
  AxisW w;

  DEVICE PixelClass(u32 index)
      : d(index / AxisW::CLASSES / AxisH::CLASSES), h(index / AxisW::CLASSES), w(index) {}

  DEVICE int taps() const { return d.taps * h.taps * w.taps; }

  DEVICE Tap tap(u32 index) const {
    const int k = w.take_tap(index), j = h.take_tap(index), i = AxisD::SIZE > 1 ? index : 0;
    const int row = (d.first + i * AxisD::TAP_STEP) * AxisH::SIZE + h.first + j * AxisH::TAP_STEP;
    return {d.origin + i * AxisD::REACH, h.origin + j * AxisH::REACH, w.origin + k * AxisW::REACH,
            row * AxisW::SIZE + w.first + k * AxisW::TAP_STEP};
  }

  // How far index `k` of the product's depth lies from a window's corner.
  DEVICE Place distance(u32 k) const {
    const Tap t = tap(k / SOURCE_C);
    return place_of(0, t.d, t.h, t.w) + Place{k % SOURCE_C, 0};
  }

  // A pixel's number in the whole destination, or -1 past its end.
  DEVICE int destination(int pixel) const {
    if (CLASSES == 1) return pixel < PIXELS ? pixel : -1;
    const Point p = point_of(pixel);
    const int i = p.d * AxisD::CLASSES + d.phase, j = p.h * AxisH::CLASSES + h.phase;
    const int k = p.w * AxisW::CLASSES + w.phase;
    const bool exists = pixel < PIXELS && i < AxisD::DESTINATION && j < AxisH::DESTINATION && k < AxisW::DESTINATION;
    return exists ? ((p.n * AxisD::DESTINATION + i) * AxisH::DESTINATION + j) * AxisW::DESTINATION + k : -1;
  }
};
