// Halo tiling, for convolutions of stride 1: it loads each pixel once instead of once for each tap.
//
// A halo tile is some rows of one image, plus the border that their windows read. In shared memory
// each pixel is one row of a wgmma operand, and an image row takes `pitch` pixels. The operand of
// every tap is then the same tile, starting at a later pixel. Such a start need not be a multiple
// of 8 rows, because the hardware derives the swizzle from the address alone.
//
// A tile usually has the image's full width, and the GEMM's rows are its pixels in order. The zeros
// to the left of an image row then also serve as the right padding of the row above.
//
// To pool, a tile is instead a row of 8 x 8 patches, with one wgmma for each. A warp's 16 rows of
// the GEMM are then two rows of a patch, which hold whole windows.
#pragma once
#include "conv/sm90/pipeline.cuh"

constexpr int PATCH = 8;

// The tiles' sizes; halo.py's HALO. As an argument, they let images of any size share a kernel.
struct Halo {
  Divisor pitch, tiles_per_image, tiles_across;
  int row_bytes;  // the pitch again, so that wgmma's descriptors stay in uniform registers
  int rows;       // of the destination
  int bytes;      // of a buffer, including what the last taps read past the loaded part
  int stages;     // in the pipeline's ring

  DEVICE int loaded_bytes() const { return (rows + AxisH::SPAN) * row_bytes; }

  // Where a tap's operand starts in the tile, in bytes.
  DEVICE int tap_offset(Tap tap) const {
    return (tap.h - CORNER_H) * row_bytes + (tap.w - CORNER_W) * ROW_BYTES;
  }
};

struct HaloTile {
  const Shape& shape;
  const Halo& halo;
  int image, top, left;

  DEVICE HaloTile(const Shape& shape, const Halo& halo, u32 index)
      : shape(shape),
        halo(halo),
        image(index / halo.tiles_per_image),
        top(index % halo.tiles_per_image / halo.tiles_across * halo.rows),
        left(index % halo.tiles_across * (MMAS_M * PATCH)) {}

  // TMA fills the padding with zeros.
  DEVICE void load(char* to, const TensorMap& source, u64* barrier, int channel) const {
    tma_load(to, source, barrier, channel, left + CORNER_W, top + CORNER_H, image);
  }

  // The destination pixel of row `m` of the GEMM's tile, or -1 if it has none.
  DEVICE int destination(u32 m) const {
    const int row = m / halo.pitch;
    const int column = m % halo.pitch;
    const Extent& size = shape.destination;
    const bool exists = column < size.w && row < min(halo.rows, size.h - top);
    return exists ? (image * size.h + top + row) * size.w + column : -1;
  }

  // The same for a pooled pixel. A patch has 4 x 4 windows.
  DEVICE int pooled_destination(u32 window) const {
    const int row = top / 2 + window / 4 % 4;
    const int column = left / 2 + window / 16 * 4 + window % 4;
    const int height = shape.destination.h / 2;
    const int width = shape.destination.w / 2;
    return row < height && column < width ? (image * height + row) * width + column : -1;
  }
};
