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
// The filter's window is compiled in. The tensors' sizes are an argument, `Shape`, so layers that
// differ only in their images, batch or channels share one kernel.
//
// Defines:
//   DGRAD                    whether this is the input gradient
//   AXIS_D, AXIS_H, AXIS_W   the template arguments of ConvAxis
//   RANK                     how many of those axes, counting from W, are longer than 1
//   KEEPS_SIZE               whether a phase has a pixel for each of the source's, at stride 1
//   GROUPED                  whether K covers only the source channels of one group
#pragma once
#include "common/divisor.cuh"
#include "common/numbers.cuh"

template <bool First, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };

constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// One axis of one phase. Tap t of the phase's pixel i reads the source at
// i * PIXEL_STRIDE + origin + t * TAP_STRIDE. In the filter, it is first_tap + t * FILTER_STRIDE.
// `Bits` is the width of the axis's field in `Coordinates`, or 0 if it needs no bounds check.
template <int Size, int Stride, int Padding, int Dilation, int Bits> struct ConvAxis {
  static constexpr int SIZE = Size;
  static constexpr int STRIDE = Stride;
  static constexpr int PADDING = Padding;
  static constexpr int BITS = Bits;
  static constexpr int SPAN = (Size - 1) * Dilation;
  static constexpr int PHASES = DGRAD ? Stride : 1;
  static constexpr int PIXEL_STRIDE = DGRAD ? 1 : Stride;
  static constexpr int FILTER_STRIDE = PHASES / gcd(PHASES, Dilation);
  static constexpr int TAP_STRIDE = DGRAD ? -Dilation * FILTER_STRIDE / Stride : Dilation;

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

constexpr int PHASES = AxisD::PHASES * AxisH::PHASES * AxisW::PHASES;
constexpr int TAPS = AxisD::SIZE * AxisH::SIZE * AxisW::SIZE;

// The three coordinates of a source pixel are packed as bit fields into one word. Each field has a
// guard bit on top, which a borrow clears, so one subtraction checks all six bounds.
using Coordinates = Either<(AxisD::BITS + AxisH::BITS + AxisW::BITS > 32), u64, u32>::Type;

constexpr Coordinates pack_coordinates(int d, int h, int w) {
  const Coordinates depth = AxisD::BITS ? d : 0;
  const Coordinates height = AxisH::BITS ? h : 0;
  const Coordinates width = AxisW::BITS ? w : 0;
  return (((depth << AxisH::BITS) + height) << AxisW::BITS) + width;
}

constexpr Coordinates GUARD_BITS =
    pack_coordinates(1ll << AxisD::BITS >> 1, 1ll << AxisH::BITS >> 1, 1ll << AxisW::BITS >> 1);

// A position in the source: a window's origin, a tap's displacement from it, or their sum.
// Negative values wrap around, and come right again in a sum that is in bounds. An origin has its
// guard bits set.
struct Position {
  u32 offset;  // in elements
  Coordinates coordinates;

  DEVICE Position operator+(Position other) const {
    return {offset + other.offset, coordinates + other.coordinates};
  }
};

struct Point {
  int n, d, h, w;
};

struct Extent {
  int d, h, w, c;  // the channels are padded to a multiple of 8

  // The index of a pixel in the whole tensor.
  DEVICE u32 pixel(Point p) const {
    const u32 plane = RANK > 2 ? u32(p.n) * d + p.d : p.n;
    const u32 row = RANK > 1 ? plane * h + p.h : plane;
    return RANK > 0 ? row * w + p.w : row;
  }
};

// geometry.py's SHAPE.
struct Shape {
  Divisor count_d, count_h, count_w;  // of the pixels in one phase of one image
  Divisor group_source_c, group_destination_c;
  u64 limit;  // the last source pixel's coordinates, plus twice GUARD_BITS
  Extent source, destination;
  int batch;
  int pixels;  // in one phase of the whole batch

  // The group of a destination channel. No tile of a GEMM may span two groups.
  DEVICE u32 group_of(u32 channel) const { return GROUPED ? channel / group_destination_c : 0; }

  DEVICE Point unravel(u32 pixel) const {
    const u32 row = RANK > 0 ? pixel / count_w : pixel;
    const u32 plane = RANK > 1 ? row / count_h : row;
    const u32 image = RANK > 2 ? plane / count_d : plane;
    return {int(image), RANK > 2 ? int(plane - image * count_d.value) : 0,
            RANK > 1 ? int(row - plane * count_h.value) : 0,
            RANK > 0 ? int(pixel - row * count_w.value) : 0};
  }

  DEVICE Position position_of(Point p) const {
    return {source.pixel(p) * source.c, pack_coordinates(p.d, p.h, p.w)};
  }

  // The origin of the window of one of a phase's pixels. Padding is part of a tap's displacement.
  DEVICE Position window_origin(u32 pixel) const {
    const Point p = unravel(pixel);
    Position origin = position_of(
        {p.n, p.d * AxisD::PIXEL_STRIDE, p.h * AxisH::PIXEL_STRIDE, p.w * AxisW::PIXEL_STRIDE});
    if (KEEPS_SIZE) origin.offset = pixel * source.c;  // the same value, in fewer instructions
    origin.coordinates += GUARD_BITS;
    return origin;
  }

  DEVICE bool in_bounds(Position position) const {
    const Coordinates not_after = Coordinates(limit) - position.coordinates;
    return (position.coordinates & not_after & GUARD_BITS) == GUARD_BITS;
  }
};

struct Tap {
  int d, h, w;  // the displacement from the window's origin
  int number;   // the index in the whole filter
};

struct Phase {
  const Shape& shape;
  AxisD d;
  AxisH h;
  AxisW w;

  DEVICE Phase(const Shape& shape, u32 index = 0)
      : shape(shape),
        d(index / AxisW::PHASES / AxisH::PHASES),
        h(index / AxisW::PHASES),
        w(index) {}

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

  // Splits an index into the GEMM's K: returns its tap, and leaves its channel in `k`.
  DEVICE u32 split_tap(u32& k) const {
    const u32 index = TAPS > 1 ? k / shape.group_source_c : 0;
    k -= index * shape.group_source_c.value;
    return index;
  }

  // The displacement from a window's origin to one channel of one of this phase's taps.
  DEVICE Position displacement(u32 index, u32 channel) const {
    const Tap t = tap(index);
    const Position position = shape.position_of({0, t.d, t.h, t.w});
    // Otherwise the compiler may redo the multiplications for each origin that this is added to.
    return {opaque(position.offset + channel), position.coordinates};
  }

  // The index in the whole destination of one of this phase's pixels, or -1 if it has none.
  DEVICE int destination(int pixel) const {
    if (PHASES == 1) return pixel < shape.pixels ? pixel : -1;
    const Point p = shape.unravel(pixel);
    const Point to = {p.n, p.d * AxisD::PHASES + d.phase, p.h * AxisH::PHASES + h.phase,
                      p.w * AxisW::PHASES + w.phase};
    const Extent& size = shape.destination;
    const bool exists = pixel < shape.pixels && to.d < size.d && to.h < size.h && to.w < size.w;
    return exists ? int(size.pixel(to)) : -1;
  }

  // The same, after fprop has pooled its pixels in fours.
  DEVICE int pooled_destination(int window) const {
    return 4 * window < shape.pixels ? window : -1;
  }
};
