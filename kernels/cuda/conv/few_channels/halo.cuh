// Halo tiling for pixels of few channels, which TMA and the implicit GEMMs both gather slowly.
//
// A tile is some whole rows of one image of y. The pixels of x that their windows read are copied
// to shared memory once, with the padding as zeros. ldmatrix takes an address for each chunk of 8
// channels, so it then gathers the windows from there. The GEMM's K is (tap, chunk).
//
// Defines:
//   WORKING_TYPE    the operands' element type
//   CHANNELS        those of x, with their padding
//   TILE_N          the channels of y that a block takes
#pragma once
#include "conv/geometry.cuh"

using Working = WORKING_TYPE;
constexpr int MAX_THREADS = 256;  // of which an SM must hold two blocks, so 128 registers each
constexpr int PIXEL_CHUNKS = CHANNELS / 8;
constexpr int WINDOW_CHUNKS = TAPS * PIXEL_CHUNKS;
// With a pitch of an odd number of chunks, 8 consecutive rows cover all the banks.
constexpr int PIXEL_BYTES = 16 * (PIXEL_CHUNKS | 1);
constexpr int MATRIX_ROW_BYTES = 2 * TILE_N + 16;

// The tiles' sizes; tiles.py's HALO.
struct Halo {
  Divisor tiles_per_image;
  Divisor row_chunks;  // that are copied for one row of x
  int rows;            // of y
  int row_bytes;       // of x, in shared memory

  DEVICE int source_rows() const { return (rows - 1) * AxisH::STRIDE + AxisH::SPAN + 1; }

  // Where the window of one of the tile's pixels starts. Pixels past the end repeat the last.
  DEVICE int window_offset(const Shape& shape, u32 pixel) const {
    pixel = min(pixel, rows * shape.count_w.value - 1);
    const int row = pixel / shape.count_w * AxisH::STRIDE;
    return row * row_bytes + pixel % shape.count_w * (AxisW::STRIDE * PIXEL_BYTES);
  }

  // Where a chunk of K lies in a window.
  DEVICE int chunk_offset(u32 chunk) const {
    const u32 tap = chunk / PIXEL_CHUNKS;
    return tap / AxisW::SIZE * AxisH::TAP_STRIDE * row_bytes +
           tap % AxisW::SIZE * (AxisW::TAP_STRIDE * PIXEL_BYTES) + chunk % PIXEL_CHUNKS * 16;
  }
};

struct HaloTile {
  int image, top;
  int first_pixel, pixels;  // of y

  DEVICE HaloTile(const Shape& shape, const Halo& halo, u32 index)
      : image(index / halo.tiles_per_image),
        top(index % halo.tiles_per_image * halo.rows),
        first_pixel((image * shape.destination.h + top) * shape.destination.w),
        pixels(min(halo.rows, shape.destination.h - top) * shape.destination.w) {}

  DEVICE void start_copy(char* to, const Working* x, const Shape& shape, const Halo& halo) const {
    const Extent& size = shape.source;
    #pragma unroll 1
    for (u32 i = threadIdx.x; i < halo.source_rows() * halo.row_chunks.value; i += blockDim.x) {
      const u32 row = i / halo.row_chunks;
      const u32 column = i % halo.row_chunks / PIXEL_CHUNKS;
      const u32 chunk = i % halo.row_chunks % PIXEL_CHUNKS;
      const u32 h = top * AxisH::STRIDE - AxisH::PADDING + row;
      const u32 w = column - AxisW::PADDING;
      const u32 at = ((image * size.h + h) * size.w + w) * CHANNELS + 8 * chunk;
      cp_async(to + row * halo.row_bytes + column * PIXEL_BYTES + 16 * chunk, x + at,
               h < size.h && w < size.w);
    }
  }

  // For the epilogue: the pixel of row `m` of the GEMM's tile, or -1 if it has none.
  DEVICE int destination(int m) const { return m < pixels ? first_pixel + m : -1; }

  DEVICE int pooled_destination(int window) const {
    return 4 * window < pixels ? first_pixel / 4 + window : -1;
  }
};

// Starts to copy columns [n0, n0 + TILE_N) of `count` rows of a matrix, as the GEMM's B. What lies
// past its `rows` or its `width` becomes zeros.
DEVICE void start_matrix_copy(char* to, const Working* from, int count, int rows, int width,
                              int n0) {
  #pragma unroll 1
  for (u32 i = threadIdx.x; i < count * (TILE_N / 8); i += blockDim.x) {
    const int row = i / (TILE_N / 8);
    const int column = i % (TILE_N / 8) * 8;
    cp_async(to + row * MATRIX_ROW_BYTES + 2 * column, from + (row * width + n0 + column),
             row < rows && n0 + column < width);
  }
}

DEVICE void finish_copies() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// One k-step of 16. `a` has this lane's fragments, and `b` is the corner of the warp's part of B.
template <int Blocks, int Columns>
DEVICE void multiply(float (&acc)[Blocks][Columns / 2], const u32 (&a)[Blocks][4], const char* b) {
  b += threadIdx.x % 16 * MATRIX_ROW_BYTES + threadIdx.x % 32 / 16 * 16;
  UNROLLED for (int n = 0; n < Columns; n += 16) {
    u32 fragments[4];
    ldmatrix_x4_trans(fragments, b + 2 * n);
    UNROLLED for (int m = 0; m < Blocks; ++m) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        float (&d)[4] = (float (&)[4])acc[m][n / 2 + 4 * half];
        mma_m16n8k16<Working::FORMAT>(d, a[m], fragments[2 * half], fragments[2 * half + 1]);
      }
    }
  }
}
