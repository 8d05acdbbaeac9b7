// A 3 x 3 convolution of stride 1 can copy each pixel once instead of nine times. A strip of
// STRIP_ROWS image rows and their surroundings lies in shared memory, a pixel to a row of the
// operand and PITCH pixels to a row of the image. Every tap is that same strip from a later pixel
// on. The zeros before an image row also pad the end of the row above.
//
// This starts operands between multiples of eight rows, and so relies on the swizzle depending
// on the address alone. Defines, from strip.py: those named, and the strip's STRIP_BYTES.
#pragma once
#include "conv/sm90/hopper.cuh"

constexpr int STRIPS_AN_IMAGE = ceil_div(AxisH::COUNT, STRIP_ROWS), STRIPS = BATCH * STRIPS_AN_IMAGE;
constexpr int COPIED_BYTES = (STRIP_ROWS + AxisH::SPAN) * PITCH * ROW_BYTES;

DEVICE int tap_bytes(Tap tap) { return ((tap.h - CORNER_H) * PITCH + tap.w - CORNER_W) * ROW_BYTES; }

struct Strip {
  int image, top;

  DEVICE Strip(u32 index) : image(index / STRIPS_AN_IMAGE), top(index % STRIPS_AN_IMAGE * STRIP_ROWS) {}

  DEVICE void load(char* to, const TensorMap& source, u64* barrier, int channel) const {
    tma_load(to, source, barrier, channel, CORNER_W, top + CORNER_H, image);
  }

  // As PixelClass::destination.
  DEVICE int destination(u32 pixel) const {
    const int row = pixel / PITCH, column = pixel % PITCH;
    const bool exists = column < AxisW::COUNT && row < min(STRIP_ROWS, AxisH::COUNT - top);
    return exists ? (image * AxisH::COUNT + top + row) * AxisW::COUNT + column : -1;
  }
};
