// fprop of a two-dimensional convolution of few channels, by halo tiles (see halo.cuh).
//
// Layout: as in conv/fprop_dgrad.cu. Shared memory holds the block's weights, the staging buffers
// and one halo tile. The next tile is copied during the epilogue.
// Threads: a warp computes 32 pixels, and a block has as many warps as its tile needs. blockIdx.y
// is the N tile. Blocks are persistent, and share out the halo tiles by blockIdx.x.
// Defines: only those of the headers.
#include "conv/few_channels/halo.cuh"
#include "conv/warp_epilogue.cuh"

constexpr int BATCH = WGMMA ? 2 : 1;  // of k-steps; mma.sync needs the registers for B
constexpr int BLOCKS = 2;  // of 16 rows, for each warp
constexpr int STEPS = ceil_div(WINDOW_CHUNKS, 2);
using Output = WarpEpilogue<BLOCKS, 16, TILE_N>;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2)
fprop_few_channels(const Working* x, const Working* weights, const Halo halo, const Shape shape,
                   EPILOGUE_PARAMETERS, const Step* step, float* partials) {
  wait_for_predecessors();
  const int warp = threadIdx.x / 32;
  const int m0 = warp * BLOCKS * 16;
  const int n0 = blockIdx.y * TILE_N;
  const Range tiles = partition(shape.batch * halo.tiles_per_image.value, gridDim.x, blockIdx.x);
  const auto staging = [](u32 of) { return STEPS * Matrix::BYTES + of * Output::STAGING_BYTES; };
  SourceRows source{x, shape, halo, dynamic_shared() + staging(blockDim.x / 32)};
  start_matrix_copy(weights, 16 * STEPS, 8 * WINDOW_CHUNKS, shape.destination.c, n0);

  Output out{shape, EPILOGUE, staging(warp), n0, step};
  source.start_copy(HaloTile(shape, halo, tiles.begin), false);
  #pragma unroll 1
  for (int index = tiles.begin; index < tiles.end; ++index) {
    if (index + 1 < tiles.end) source.prefetch(HaloTile(shape, halo, index));
    const u32 lane = volatile_lane();  // or these offsets would hold registers in the epilogue
    u32 windows[BLOCKS];  // whose addresses this lane gives to ldmatrix
    UNROLLED for (int m = 0; m < BLOCKS; ++m) {
      const u32 pixel = pixel_of_row(shape, m0 + 16 * m, lane % 16);
      windows[m] = source.window(halo.window_offset(shape, pixel));
    }
    finish_copies();
    Output::Accumulators acc = {};
    multiply<BATCH>(acc, STEPS, 0, [&](u32 (&a)[BLOCKS][4], u32 step) {
      // After an odd number of chunks, the last is read again, and meets weights of zero.
      const u32 chunk = min(2 * step + lane / 16, WINDOW_CHUNKS - 1u);
      UNROLLED for (int m = 0; m < BLOCKS; ++m) {
        ldmatrix_x4(a[m], source.chunk(windows[m], halo.chunk_offset(chunk)));
      }
    });

    __syncthreads();  // every warp has read the tile
    if (index + 1 < tiles.end) source.start_copy(HaloTile(shape, halo, index + 1), true);
    out.store(acc, HaloTile(shape, halo, index), m0);
  }
  out.store_block_sums(partials, blockIdx.x, blockDim.x / 32, 1, [] { __syncthreads(); });
}
