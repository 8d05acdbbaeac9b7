// The index arithmetic of convolution as an implicit GEMM, for fprop and dgrad alike.
//
// The kernel reads a source and writes a destination: x and y in fprop, and dy and dx in dgrad.
// M counts the destination's pixels and N its channels. K runs over the taps and, within each tap,
// over the source's channels.
//
// A strided dgrad is decomposed into phases: the pixels of dx that have the same remainder modulo
// the stride. Each phase uses only a subset of the taps, and is a convolution of stride 1 with that
// subset, so no inserted zeros are multiplied. fprop has a single phase.
//
// Defines:
//   DGRAD                    whether this is the input gradient
//   BATCH                    images
//   IN_C, OUT_C              the channels of x and of y, padded to multiples of 8
//   AXIS_D, AXIS_H, AXIS_W   the template arguments of ConvAxis
//   GEMM_GROUPS              above 1, K covers only the source channels of one of so many groups
#pragma once
#include "common/numbers.cuh"

constexpr int static_max(int a, int b) { return a > b ? a : b; }
constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
constexpr int bit_length(int x) { return x ? 1 + bit_length(x / 2) : 0; }

// One axis of one phase. Tap t of the phase's pixel i reads the source at
// i * PIXEL_STRIDE + origin + t * TAP_STRIDE. In the filter, it is first_tap + t * FILTER_STRIDE.
template <int In, int Out, int Size, int Stride, int Padding, int Dilation> struct ConvAxis {
  static constexpr int SIZE = Size;
  static constexpr int STRIDE = Stride;
  static constexpr int PADDING = Padding;
  static constexpr int SOURCE = DGRAD ? Out : In;
  static constexpr int DESTINATION = DGRAD ? In : Out;
  static constexpr int PHASES = DGRAD ? Stride : 1;
  static constexpr int COUNT = ceil_div(DESTINATION, PHASES);  // pixels in a phase
  static constexpr int PIXEL_STRIDE = DGRAD ? 1 : Stride;
  static constexpr int FILTER_STRIDE = PHASES / gcd(PHASES, Dilation);
  static constexpr int TAP_STRIDE = DGRAD ? -Dilation * FILTER_STRIDE / Stride : Dilation;

  // The range of the coordinates that are read, and the width of the bit field that holds one.
  // An axis that never leaves the source needs no bounds check, and so has no field.
  static constexpr int SPAN = (Size - 1) * Dilation;
  static constexpr int LOWEST = DGRAD ? (Padding - SPAN) / Stride : -Padding;
  static constexpr int HIGHEST =
      (COUNT - 1) * PIXEL_STRIDE + (DGRAD ? ceil_div(Padding, Stride) : SPAN - Padding);
  static constexpr bool STAYS_INSIDE = LOWEST >= 0 && HIGHEST < SOURCE;
  static constexpr int BITS =
      STAYS_INSIDE ? 0 : 1 + bit_length(static_max(HIGHEST, SOURCE) + static_max(-LOWEST, 0));

  int phase;
  int first_tap = 0;
  int taps = Size;
  int origin = DGRAD ? Padding : -Padding;
  u32 reciprocal = 0;  // 2^31 / taps, to divide by a multiplication

  DEVICE ConvAxis(u32 index) : phase(index % PHASES) {
    if constexpr (PHASES > 1) {
      while (first_tap < FILTER_STRIDE && (phase + Padding - first_tap * Dilation) % Stride) {
        ++first_tap;
      }
      taps = first_tap < FILTER_STRIDE ? ceil_div(Size - first_tap, FILTER_STRIDE) : 0;
      origin = (phase + Padding - first_tap * Dilation) / Stride;
      reciprocal = (1u << 31) / max(taps, 1) + 1;
    }
  }

  // Divides `index` by this axis's number of taps, and returns the remainder.
  DEVICE int divmod_taps(u32& index) const {
    const u32 dividend = index;
    index = PHASES == 1 ? dividend / Size : __umulhi(2 * dividend, reciprocal);
    return dividend - index * taps;
  }
};

using AxisD = ConvAxis<AXIS_D>;
using AxisH = ConvAxis<AXIS_H>;
using AxisW = ConvAxis<AXIS_W>;

constexpr int SOURCE_C = DGRAD ? OUT_C : IN_C;
constexpr int DESTINATION_C = DGRAD ? IN_C : OUT_C;
constexpr int GROUP_SOURCE_C = SOURCE_C / GEMM_GROUPS;
constexpr int GROUP_DESTINATION_C = DESTINATION_C / GEMM_GROUPS;
constexpr int PHASES = AxisD::PHASES * AxisH::PHASES * AxisW::PHASES;
constexpr int TAPS = AxisD::SIZE * AxisH::SIZE * AxisW::SIZE;
constexpr int PIXELS = BATCH * AxisD::COUNT * AxisH::COUNT * AxisW::COUNT;  // in one phase

// The group of a destination channel. No tile of a GEMM may span two groups.
DEVICE u32 group_of(u32 channel) { return GEMM_GROUPS > 1 ? channel / GROUP_DESTINATION_C : 0; }

struct Point {
  int n, d, h, w;
};

DEVICE Point unravel(u32 pixel) {
  const u32 row = pixel / AxisW::COUNT;
  const u32 plane = row / AxisH::COUNT;
  return {int(plane / AxisD::COUNT), int(plane % AxisD::COUNT), int(row % AxisH::COUNT),
          int(pixel % AxisW::COUNT)};
}

// The three coordinates of a source pixel are packed as bit fields into one word. Each field has a
// guard bit on top, which a borrow clears, so two additions check all six bounds.
template <bool Wide> struct Word { using Type = u32; };
template <> struct Word<true> { using Type = u64; };
using Coordinates = Word<(AxisD::BITS + AxisH::BITS + AxisW::BITS > 32)>::Type;

constexpr Coordinates pack_coordinates(int d, int h, int w) {
  const Coordinates depth = AxisD::BITS ? d : 0;
  const Coordinates height = AxisH::BITS ? h : 0;
  const Coordinates width = AxisW::BITS ? w : 0;
  return (((depth << AxisH::BITS) + height) << AxisW::BITS) + width;
}

constexpr Coordinates GUARD_BITS =
    pack_coordinates(1ll << AxisD::BITS >> 1, 1ll << AxisH::BITS >> 1, 1ll << AxisW::BITS >> 1);
constexpr Coordinates LAST_PIXEL =
    pack_coordinates(AxisD::SOURCE - 1, AxisH::SOURCE - 1, AxisW::SOURCE - 1);

// A position in the source: a window's origin, a tap's displacement from it, or their sum.
// Negative values wrap around, and come right again in a sum that is in bounds.
struct Position {
  u32 offset;  // in elements
  Coordinates coordinates;

  DEVICE Position operator+(Position other) const {
    return {offset + other.offset, coordinates + other.coordinates};
  }

  DEVICE bool in_bounds() const {
    const Coordinates not_before = GUARD_BITS + coordinates;
    const Coordinates not_after = GUARD_BITS + LAST_PIXEL - coordinates;
    return (not_before & not_after & GUARD_BITS) == GUARD_BITS;
  }
};

DEVICE Position position_of(u32 n, int d, int h, int w) {
  const u32 pixel = ((n * AxisD::SOURCE + d) * AxisH::SOURCE + h) * AxisW::SOURCE + w;
  return {pixel * SOURCE_C, pack_coordinates(d, h, w)};
}

template <class A> constexpr bool KEEPS_SIZE = A::PIXEL_STRIDE == 1 && A::COUNT == A::SOURCE;

// The origin of the window of one of a phase's pixels. Padding is part of a tap's displacement.
DEVICE Position window_origin(u32 pixel) {
  const Point p = unravel(pixel);
  Position origin = position_of(p.n, p.d * AxisD::PIXEL_STRIDE, p.h * AxisH::PIXEL_STRIDE,
                                p.w * AxisW::PIXEL_STRIDE);
  // The same value with fewer instructions, which the compiler does not find.
  if (KEEPS_SIZE<AxisD> && KEEPS_SIZE<AxisH> && KEEPS_SIZE<AxisW>) origin.offset = pixel * SOURCE_C;
  return origin;
}

struct Tap {
  int d, h, w;  // the displacement from the window's origin
  int number;   // the index in the whole filter
};

struct Phase {
  AxisD d;
  AxisH h;
  AxisW w;

  DEVICE Phase(u32 index)
      : d(index / AxisW::PHASES / AxisH::PHASES), h(index / AxisW::PHASES), w(index) {}

  DEVICE int taps() const { return d.taps * h.taps * w.taps; }

  DEVICE Tap tap(u32 index) const {
    const int x = w.divmod_taps(index);
    const int y = h.divmod_taps(index);
    const int z = AxisD::SIZE > 1 ? index : 0;
    const int plane = d.first_tap + z * AxisD::FILTER_STRIDE;
    const int row = plane * AxisH::SIZE + h.first_tap + y * AxisH::FILTER_STRIDE;
    return {d.origin + z * AxisD::TAP_STRIDE, h.origin + y * AxisH::TAP_STRIDE,
            w.origin + x * AxisW::TAP_STRIDE,
            row * AxisW::SIZE + w.first_tap + x * AxisW::FILTER_STRIDE};
  }

  // The displacement from a window's origin to the element at index `k` of the GEMM's K.
  DEVICE Position displacement(u32 k) const {
    const Tap t = tap(k / GROUP_SOURCE_C);
    return position_of(0, t.d, t.h, t.w) + Position{k % GROUP_SOURCE_C, 0};
  }

  // The index in the whole destination of one of this phase's pixels, or -1 if it has none.
  DEVICE int destination(int pixel) const {
    if (PHASES == 1) return pixel < PIXELS ? pixel : -1;
    const Point p = unravel(pixel);
    const int z = p.d * AxisD::PHASES + d.phase;
    const int y = p.h * AxisH::PHASES + h.phase;
    const int x = p.w * AxisW::PHASES + w.phase;
    const bool exists = pixel < PIXELS && z < AxisD::DESTINATION && y < AxisH::DESTINATION &&
                        x < AxisW::DESTINATION;
    if (!exists) return -1;
    return ((p.n * AxisD::DESTINATION + z) * AxisH::DESTINATION + y) * AxisW::DESTINATION + x;
  }
};
