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
//   WGMMA           whether whole warpgroups multiply by wgmma, rather than warps by mma.sync
#pragma once
#include "common/partition.cuh"
#include "conv/geometry.cuh"
#include "gemm/swizzle.cuh"

using Working = WORKING_TYPE;
constexpr int MAX_THREADS = 256;  // of which an SM must hold two blocks, so 128 registers each
constexpr int PIXEL_CHUNKS = CHANNELS / 8;
constexpr int WINDOW_CHUNKS = TAPS * PIXEL_CHUNKS;
// With a pitch of an odd number of chunks, 8 consecutive rows cover all the banks.
constexpr int PIXEL_BYTES = 16 * (PIXEL_CHUNKS | 1);

// One k-step of the GEMM's B, which starts shared memory. Its swizzle is also one of wgmma's.
using Matrix = Swizzled<Working, 16, TILE_N>;

// The tiles' sizes; tiles.py's HALO.
struct Halo {
  Divisor tiles_per_image;
  Divisor row_chunks;  // that are copied for one row of x
  int rows;            // of y
  int row_bytes;       // of x, in shared memory
  u32 bytes;           // of all the rows of x that a tile reads
  u32 chunks;          // in those rows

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
  int image, top, rows;
  int first_pixel, pixels;  // of y

  DEVICE HaloTile(const Shape& shape, const Halo& halo, u32 index)
      : image(index / halo.tiles_per_image),
        top(index % halo.tiles_per_image * halo.rows),
        rows(min(halo.rows, shape.destination.h - top)),
        first_pixel((image * shape.destination.h + top) * shape.destination.w),
        pixels(rows * shape.destination.w) {}

  // For the epilogue: the pixel of row `m` of the GEMM's tile, or -1 if it has none.
  DEVICE int destination(int m) const { return m < pixels ? first_pixel + m : -1; }

  DEVICE int pooled_destination(int window) const {
    return 4 * window < pixels ? first_pixel / 4 + window : -1;
  }
};

// Brings `count` rows of a batch of images into L2, from row `top` of an image on, as far as they
// exist. Prefetching more than the next tile would overflow L2.
template <class T>
DEVICE void prefetch_rows(const T* images, const Extent& size, int batch, int image, int top,
                          int count) {
  constexpr u32 CHUNK = 16 / sizeof(T);
  const u32 row = size.w * size.c;
  const int first = image * size.h + top;
  const u32 begin = max(first, 0) * row & -CHUNK;
  const u32 end = min(max(first + count, 0), batch * size.h) * row & -CHUNK;
#if WGMMA
  if (threadIdx.x == 0 && begin < end) bulk_prefetch_l2(images + begin, (end - begin) * sizeof(T));
#else
  #pragma unroll 1
  for (u32 i = begin + 8 * CHUNK * threadIdx.x; i < end; i += 8 * CHUNK * blockDim.x) {
    prefetch_l2(images + i);
  }
#endif
}

// The rows of x that a tile reads, as a ring in shared memory. A block takes consecutive tiles, so
// each keeps the rows that it shares with the one above.
struct SourceRows {
  const Working* x;
  const Shape& shape;
  const Halo& halo;
  char* ring;
  u32 start = 0;  // of the tile's first row

  DEVICE u32 wrap(u32 offset) const { return min(offset, offset - halo.bytes); }

  // Where a window of the tile starts in the ring, and where one of its chunks lies.
  DEVICE u32 window(u32 offset) const { return wrap(start + offset); }
  DEVICE const char* chunk(u32 window, u32 offset) const { return ring + wrap(window + offset); }

  // `follows` says whether the ring has the tile before.
  DEVICE void start_copy(const HaloTile& tile, bool follows) {
    const Extent& size = shape.source;
    const u32 kept = follows && tile.top > 0 ? max(AxisH::SPAN + 1 - AxisH::STRIDE, 0) : 0;
    start = kept ? wrap(start + halo.rows * AxisH::STRIDE * halo.row_bytes) : 0;
    #pragma unroll 1
    for (u32 i = kept * halo.row_chunks.value + threadIdx.x; i < halo.chunks; i += blockDim.x) {
      const u32 row = i / halo.row_chunks;
      const u32 column = i % halo.row_chunks / PIXEL_CHUNKS;
      const u32 chunk = i % halo.row_chunks % PIXEL_CHUNKS;
      const u32 h = tile.top * AxisH::STRIDE - AxisH::PADDING + row;
      const u32 w = column - AxisW::PADDING;
      const u32 at = ((tile.image * size.h + h) * size.w + w) * CHANNELS + 8 * chunk;
      cp_async(ring + window(row * halo.row_bytes) + column * PIXEL_BYTES + 16 * chunk, x + at,
               h < size.h && w < size.w);
    }
  }

  // Prefetches the rows that follow the tile's.
  DEVICE void prefetch(const HaloTile& tile) const {
    const int last = (tile.top + tile.rows - 1) * AxisH::STRIDE - AxisH::PADDING + AxisH::SPAN;
    const int next = min(last + 1, shape.source.h);
    prefetch_rows(x, shape.source, shape.batch, tile.image, next, halo.rows * AxisH::STRIDE);
  }
};

// Where a pack of the GEMM's B lies.
DEVICE Working* matrix_pack(u32 k, u32 column) {
  return (Working*)(dynamic_shared() + Matrix::offset(k, column));
}

// Starts to copy columns [n0, n0 + TILE_N) of `count` rows of a matrix, as the GEMM's B. What lies
// past its `rows` or its `width` becomes zeros.
DEVICE void start_matrix_copy(const Working* from, int count, int rows, int width, int n0) {
  #pragma unroll 1
  for (u32 i = threadIdx.x; i < count * (TILE_N / 8); i += blockDim.x) {
    const int row = i / (TILE_N / 8);
    const int column = i % (TILE_N / 8) * 8;
    const u32 at = row * width + n0 + column;
    cp_async(matrix_pack(row, column), from + at, row < rows && n0 + column < width);
  }
}

DEVICE void finish_copies() {
  cp_async_commit();
  cp_async_wait<0>();
#if WGMMA
  fence_async_proxy();
#endif
  __syncthreads();
}

// Adds `Count` k-steps of 16 from `first` on. load(a, step) gives this lane's fragments of A, and
// the warp's columns of B start at `n0`.
template <int Count, int Blocks, int Values, class Load>
DEVICE void multiply_steps(float (&acc)[Blocks][Values], u32 first, u32 n0, Load load) {
  u32 a[Count][Blocks][4];
  UNROLLED for (int i = 0; i < Count; ++i) load(a[i], first + i);
  const char* const b = dynamic_shared() + first * Matrix::BYTES;
#if WGMMA
  // A descriptor has the swizzle, the bytes between each 8 rows and the address, in units of 16.
  constexpr u64 LAYOUT = u64(128 / Matrix::ROW_BYTES) << 62 | u64(Matrix::ROW_BYTES / 2) << 32;
  const u32 address = (shared_address(b) & 0x3FFFF) / 16 + n0 / 8;
  wgmma_fence();
  UNROLLED for (int i = 0; i < Count; ++i) {
    UNROLLED for (int m = 0; m < Blocks; ++m) {
      wgmma<2 * Values, Major::MN>(acc[m], a[i][m], LAYOUT | address + i * Matrix::BYTES / 16);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  UNROLLED for (int i = 0; i < Blocks * Values; ++i) fence_register(acc[i / Values][i % Values]);
#else
  const u32 own = Matrix::offset(threadIdx.x % 16, n0 + threadIdx.x % 32 / 16 * 8);
  UNROLLED for (int i = 0; i < Count; ++i) {
    UNROLLED for (int n = 0; n < 2 * Values; n += 16) {
      u32 fragments[4];
      ldmatrix_x4_trans(fragments, b + i * Matrix::BYTES + (own ^ 2 * n));
      UNROLLED for (int j = 0; j < 2 * Blocks; ++j) {
        float (&d)[4] = (float (&)[4])acc[j / 2][n / 2 + j % 2 * 4];
        const u32* half = fragments + j % 2 * 2;
        mma_m16n8k16<Working::FORMAT>(d, a[i][j / 2], half[0], half[1]);
      }
    }
  }
#endif
}

// Steps go `Batch` at a time, so that their loads and the wait for their products overlap.
template <int Batch, class Accumulators, class Load>
DEVICE void multiply(Accumulators& acc, u32 steps, u32 n0, Load load) {
  const u32 batched = steps / Batch * Batch;
  #pragma unroll 1
  for (u32 step = 0; step < batched; step += Batch) multiply_steps<Batch>(acc, step, n0, load);
  #pragma unroll 1
  for (u32 step = batched; step < steps; ++step) multiply_steps<1>(acc, step, n0, load);
}
