// Halo tiling, for 3 x 3 convolutions of stride 1: it loads each pixel once instead of nine times.
//
// A halo tile is HALO_ROWS full rows of one image, plus the border that their windows read. In
// shared memory each pixel is one row of a wgmma operand, and an image row takes PITCH pixels. The
// operand of every tap is then the same tile, starting at a later pixel. The zeros to the left of
// an image row also serve as the right padding of the row above.
//
// Such operands do not start at a multiple of 8 rows. That is correct only if the hardware derives
// the swizzle from the address alone, which no GPU has confirmed yet.
//
// Defines:
//   HALO_ROWS    destination rows in a tile
//   PITCH        pixels from one image row to the next
//   HALO_BYTES   a tile's shared memory, including what the last taps read past the loaded part
#pragma once
#include "conv/sm90/pipeline.cuh"

constexpr int HALO_TILES_PER_IMAGE = ceil_div(AxisH::COUNT, HALO_ROWS);
constexpr int HALO_TILES = BATCH * HALO_TILES_PER_IMAGE;
constexpr int LOADED_BYTES = (HALO_ROWS + AxisH::SPAN) * PITCH * ROW_BYTES;

// Where a tap's operand starts in the tile, in bytes.
DEVICE int tap_offset(Tap tap) {
  return ((tap.h - CORNER_H) * PITCH + tap.w - CORNER_W) * ROW_BYTES;
}

struct HaloTile {
  int image, top;

  DEVICE HaloTile(u32 index)
      : image(index / HALO_TILES_PER_IMAGE), top(index % HALO_TILES_PER_IMAGE * HALO_ROWS) {}

  // TMA fills the padding with zeros.
  DEVICE void load(char* to, const TensorMap& source, u64* barrier, int channel) const {
    tma_load(to, source, barrier, channel, CORNER_W, top + CORNER_H, image);
  }

  // The destination pixel of row `m` of the GEMM's tile, or -1 if it has none.
  DEVICE int destination(u32 m) const {
    const int row = m / PITCH;
    const int column = m % PITCH;
    const bool exists = column < AxisW::COUNT && row < min(HALO_ROWS, AxisH::COUNT - top);
    return exists ? (image * AxisH::COUNT + top + row) * AxisW::COUNT + column : -1;
  }
};
