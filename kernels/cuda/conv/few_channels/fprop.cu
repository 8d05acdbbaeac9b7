// fprop of a two-dimensional convolution of few channels, by halo tiles (see halo.cuh).
//
// Layout: as in conv/fprop_dgrad.cu. Shared memory holds the staging buffers, the block's weights
// and one halo tile. The next tile is copied during the epilogue.
// Threads: a warp computes 32 pixels, and a block has as many warps as its tile needs. blockIdx.x
// is (M block, N tile). Blocks are persistent, and take every `blocks_m`-th halo tile.
// Defines: only those of the headers.
#include "conv/few_channels/halo.cuh"
#include "conv/warp_epilogue.cuh"

constexpr int BLOCKS = 2;  // of 16 rows, for each warp
constexpr int STEPS = ceil_div(WINDOW_CHUNKS, 2);
using Output = WarpEpilogue<BLOCKS, 16, TILE_N>;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2)
fprop_few_channels(const Working* x, const Working* weights, const Halo halo, const Shape shape,
                   EPILOGUE_PARAMETERS, const Step* step, float* partials, Divisor tiles_n,
                   int blocks_m) {
  const int warp = threadIdx.x / 32;
  const int warps = blockDim.x / 32;
  const int m0 = warp * BLOCKS * 16;
  const int block_m = blockIdx.x / tiles_n;
  const int n0 = blockIdx.x % tiles_n * TILE_N;
  const int tiles = shape.batch * halo.tiles_per_image.value;
  char* const filters = dynamic_shared() + warps * Output::STAGING_BYTES;
  char* const pixels = filters + 16 * STEPS * MATRIX_ROW_BYTES;
  start_matrix_copy(filters, weights, 16 * STEPS, 8 * WINDOW_CHUNKS, shape.destination.c, n0);

  const char* windows[BLOCKS];  // of the rows whose addresses this lane gives to ldmatrix
  UNROLLED for (int m = 0; m < BLOCKS; ++m) {
    const u32 pixel = pixel_of_row(shape, m0 + 16 * m, threadIdx.x % 16);
    windows[m] = pixels + halo.window_offset(shape, pixel);
  }

  Output out{shape, EPILOGUE, u32(warp * Output::STAGING_BYTES), n0, step};
  HaloTile(shape, halo, block_m).start_copy(pixels, x, shape, halo);
  #pragma unroll 1
  for (int index = block_m; index < tiles; index += blocks_m) {
    finish_copies();
    Output::Accumulators acc = {};
    #pragma unroll 1
    for (int k = 0; k < STEPS; ++k) {
      // After an odd number of chunks, the last is read again, and meets weights of zero.
      const int offset = halo.chunk_offset(min(2 * k + threadIdx.x % 32 / 16, WINDOW_CHUNKS - 1u));
      u32 a[BLOCKS][4];
      UNROLLED for (int m = 0; m < BLOCKS; ++m) ldmatrix_x4(a[m], windows[m] + offset);
      multiply<BLOCKS, TILE_N>(acc, a, filters + 16 * k * MATRIX_ROW_BYTES);
    }

    __syncthreads();  // every warp has read the tile
    if (const int next = index + blocks_m; next < tiles) {
      HaloTile(shape, halo, next).start_copy(pixels, x, shape, halo);
    }
    out.store(acc, HaloTile(shape, halo, index), m0);
  }
  out.store_block_sums(partials, block_m, warps, 1, [] { __syncthreads(); });
}
