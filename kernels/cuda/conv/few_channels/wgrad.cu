// wgrad of a two-dimensional convolution of few channels, by halo tiles (see halo.cuh).
//
// Layout: the GEMM is that of conv/wgrad.cu, and a block has all of its M. Shared memory holds a
// chunk of ones for the bias, a tile of dy and its halo tile of x. Each block is a split of K.
// Threads: WARPS_M x WARPS_N warps. blockIdx.x is the N tile, and blocks stride over the halo tiles
// with blockIdx.y. While one block waits for its tile, the others on its SM multiply.
// Defines:
//   TILE_M             the GEMM's rows, with their padding
//   WARPS_M, WARPS_N   how the warps divide the block's tile
#include "conv/few_channels/halo.cuh"
#include "conv/wgrad.cuh"

constexpr int BLOCKS = TILE_M / WARPS_M / 16;  // of 16 rows, for each warp
constexpr int WARP_N = TILE_N / WARPS_N;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2)
wgrad_few_channels(const Working* x, const Working* dy, const Halo halo, const Shape shape,
                   float* d_weights, float* d_bias, float4* workspace, int* counters) {
  const int lane = threadIdx.x % 32;
  const int m0 = threadIdx.x / 32 / WARPS_N * BLOCKS * 16;
  const int warp_n0 = threadIdx.x / 32 % WARPS_N * WARP_N;
  const int n0 = blockIdx.x * TILE_N;
  const int outputs = shape.destination.c;
  const int tiles = shape.batch * halo.tiles_per_image.value;
  const int tile_k = ceil_div(halo.rows * shape.count_w.value, 16) * 16;
  char* const ones = dynamic_shared();
  char* const gradients = ones + 16;
  char* const pixels = gradients + tile_k * MATRIX_ROW_BYTES;
  if (threadIdx.x == 0) *(uint4*)ones = chunk_of_ones<Working>();

  int offsets[BLOCKS];  // of this lane's chunks in any window, or -1 past the weights' rows
  UNROLLED for (int m = 0; m < BLOCKS; ++m) {
    const int chunk = m0 / 8 + 2 * m + lane / 8 % 2;
    offsets[m] = chunk < WINDOW_CHUNKS ? halo.chunk_offset(chunk) : -1;
  }

  float acc[BLOCKS][WARP_N / 2] = {};
  #pragma unroll 1
  for (int index = blockIdx.y; index < tiles; index += gridDim.y) {
    const HaloTile tile(shape, halo, index);
    tile.start_copy(pixels, x, shape, halo);
    start_matrix_copy(gradients, dy + u32(tile.first_pixel * outputs), tile_k, tile.pixels, outputs,
                      n0);
    finish_copies();
    #pragma unroll 2
    for (int k = 0; k < tile.pixels; k += 16) {
      const char* window = pixels + halo.window_offset(shape, k + lane / 16 * 8 + lane % 8);
      u32 a[BLOCKS][4];
      UNROLLED for (int m = 0; m < BLOCKS; ++m) {
        ldmatrix_x4_trans(a[m], offsets[m] >= 0 ? window + offsets[m] : ones);
      }
      multiply<BLOCKS, WARP_N>(acc, a, gradients + k * MATRIX_ROW_BYTES + 2 * warp_n0);
    }
    __syncthreads();  // every warp has read the tile
  }

  const int tree = blockIdx.x * WARPS_M * WARPS_N + threadIdx.x / 32;
  if (!reduce_splits(acc, tree, workspace, counters)) return;
  const auto result = Gradients::of_block(d_weights, d_bias, 8 * WINDOW_CHUNKS, outputs);
  UNROLLED for (int m = 0; m < BLOCKS; ++m) {
    result.store(acc[m], m0 + 16 * m, result.rows(), n0 + warp_n0);
  }
}
