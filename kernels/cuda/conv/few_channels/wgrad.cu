// wgrad of a two-dimensional convolution of few channels, by halo tiles (see halo.cuh).
//
// Layout: the GEMM is that of conv/wgrad.cu, and a block has all of its M. Shared memory holds a
// tile of dy, a chunk of ones for the bias, the norm's constants, the offset of each pixel's window
// and the halo tile of x.
// Threads: WARPS_M x WARPS_N warps. blockIdx.x is the N tile, and blockIdx.y the split of the halo
// tiles. While one block loads its tile, the others on its SM multiply.
// Defines:
//   TILE_M             the GEMM's rows, with their padding
//   WARPS_M, WARPS_N   how the warps divide the block's tile
//   THROUGH_NORM       whether `dy` is instead norm_gradient.cuh's g
#include "conv/few_channels/norm_gradient.cuh"
#include "conv/wgrad.cuh"

static_assert(SEPARATE_REDUCE);
constexpr int BATCH = 3;                       // of k-steps
constexpr int BLOCKS = TILE_M / WARPS_M / 16;  // of 16 rows, for each warp
constexpr int WARP_N = TILE_N / WARPS_N;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2)
wgrad_few_channels(const Working* x, const Working* __restrict__ dy, const Halo halo,
                   const Shape shape, float* d_weights, float* d_bias,
                   const Working* __restrict__ norm_input, const u8* __restrict__ argmax,
                   const float* scale, const float* shift, const float* mean,
                   const float* inverse_std, const float* d_shift, const float* d_scale,
                   const Step* step, int pooled_height, int pooled_width, Divisor cells_across) {
  wait_for_predecessors();
  const int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);  // so it is known to be uniform
  const int m0 = warp % WARPS_M * BLOCKS * 16;
  const int warp_n0 = warp / WARPS_M * WARP_N;
  const int n0 = blockIdx.x * TILE_N;
  const Extent& size = shape.destination;
  const int images = THROUGH_NORM ? step->live : shape.batch;  // a norm gives the others no dy
  const Range tiles = partition(images * halo.tiles_per_image.value, gridDim.y, blockIdx.y);
  const int steps = ceil_div(halo.rows * size.w, 16);
  char* const ones = dynamic_shared() + steps * Matrix::BYTES;
  NormConstants& constants = *(NormConstants*)(ones + 16);
  u32* const windows = (u32*)(&constants + 1);
  SourceRows source{x, shape, halo, (char*)(windows + 16 * steps)};
  if (threadIdx.x == 0) *(uint4*)ones = chunk_of_ones<Working>();
  #pragma unroll 1
  for (u32 pixel = threadIdx.x; pixel < 16 * steps; pixel += blockDim.x) {
    windows[pixel] = halo.window_offset(shape, pixel);
  }

  const Extent pooled_size = {1, pooled_height, pooled_width, size.c};
  NormGradient norm{dy, norm_input, argmax, size, pooled_size, cells_across, n0};
  if constexpr (THROUGH_NORM) {
    if (threadIdx.x < TILE_N / 8) {
      const auto own = [&](const float* vector) { return load_pack(vector + norm.channel()); };
      const Extent& normalised = POOLS_BEFORE ? pooled_size : size;
      Pack dither;
      FOR_PACK(k) dither[k] = DITHER;
      const auto batch = BatchGradient::of(own(d_shift), own(d_scale), dither, own(mean),
                                           own(inverse_std), images * normalised.h * normalised.w);
      store_pack(constants.scale + norm.column(), own(scale));
      if (shift) store_pack(constants.shift + norm.column(), own(shift));
      store_pack(constants.slope + norm.column(), batch.slope);
      store_pack(constants.intercept + norm.column(), batch.intercept);
    }
    __syncthreads();
  }

  float acc[BLOCKS][WARP_N / 2] = {};
  #pragma unroll 1
  for (int index = tiles.begin; index < tiles.end; ++index) {
    const HaloTile tile(shape, halo, index);
    source.start_copy(tile, index > tiles.begin);
    if constexpr (THROUGH_NORM) {
      norm.compute(tile, constants);
    } else {
      start_matrix_copy(dy + u32(tile.first_pixel * size.c), 16 * steps, tile.pixels, size.c, n0);
    }
    if (index + 1 < tiles.end) {
      source.prefetch(tile);
      if constexpr (THROUGH_NORM) {
        norm.prefetch(tile, images, halo.rows);
      } else {
        prefetch_rows(dy, size, images, tile.image, tile.top + tile.rows, halo.rows);
      }
    }
    const u32 lane = volatile_lane();  // or these offsets would hold registers while dy is computed
    int offsets[BLOCKS];  // of this lane's chunks in any window, or -1 past the weights' rows
    UNROLLED for (int m = 0; m < BLOCKS; ++m) {
      const int chunk = m0 / 8 + 2 * m + lane / 8 % 2;
      offsets[m] = chunk < WINDOW_CHUNKS ? halo.chunk_offset(chunk) : -1;
    }
    finish_copies();
    multiply<BATCH>(acc, ceil_div(tile.pixels, 16), warp_n0, [&](u32 (&a)[BLOCKS][4], u32 step) {
      const u32 window = source.window(windows[16 * step + lane / 16 * 8 + lane % 8]);
      UNROLLED for (int m = 0; m < BLOCKS; ++m) {
        ldmatrix_x4_trans(a[m], offsets[m] >= 0 ? source.chunk(window, offsets[m]) : ones);
      }
    });
    __syncthreads();  // every warp has read the tile
  }

  if constexpr (THROUGH_NORM) {
    UNROLLED for (int i = 0; i < WARP_N / 2; ++i) {
      const float scale = constants.scale[warp_n0 + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
      UNROLLED for (int m = 0; m < BLOCKS; ++m) acc[m][i] *= scale * (1 / DITHER);
    }
  }
  const auto result = Gradients::of_block(d_weights, d_bias, 8 * WINDOW_CHUNKS, size.c);
  UNROLLED for (int m = 0; m < BLOCKS; ++m) {
    result.store(acc[m], m0 + 16 * m, result.rows(), n0 + warp_n0);
  }
}
