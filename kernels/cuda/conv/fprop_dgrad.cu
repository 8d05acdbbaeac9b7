// A convolution or its input gradient as an implicit GEMM, in the plain and mma tiers.
// Images are NDHWC and weights taps x IN_C x OUT_C; channels are multiples of 8.
//
// blockIdx.x is (walker, class, column tile), so that blocks which run together read the same
// pixels, and blockIdx.y is a part of the depth. A block takes every WALKERS-th tile of pixels:
// just one, unless it sums moments and has the whole depth.
#include "conv/tile_writer.cuh"
#include "gemm/gemm.cuh"
#include "gemm/split_k.cuh"

using Windows = Operand<Major::K, TILE_M>;
using Weights = Operand<BACKWARD ? Major::K : Major::MN, TILE_N>;
using WarpWriter = Writer<WARP_M / 16, 16, WARP_N>;
constexpr int ROW_TILES = ceil_div(PIXELS, TILE_M), COLUMN_TILES = ceil_div(COLUMNS, TILE_N);
static_assert(Windows::PANELS == 1 && (PARTS == 1 || WALKERS == ROW_TILES));

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
conv(const Working* source, const Working* weights, EPILOGUE_PARAMETERS, const Step* step,
     float* moments, float4* partials, int* counters) {
  const int warp = threadIdx.x / 32, walker = blockIdx.x / COLUMN_TILES / CLASSES;
  const int left = blockIdx.x % COLUMN_TILES * TILE_N;
  const PixelClass pixels(blockIdx.x / COLUMN_TILES % CLASSES);
  const int depth = pixels.taps() * SOURCE_C, slices = ceil_div(depth, TILE_K);
  WarpWriter writer{EPILOGUE, dynamic_shared() + warp * WarpWriter::SLAB_BYTES, int(left + warp_column()), step};

  for (int top = walker * TILE_M;;) {
    Place corners[Windows::PASSES];  // rows past the end repeat the last, and are not written
#pragma unroll
    for (int pass = 0; pass < Windows::PASSES; ++pass)
      corners[pass] = corner_of(min(top + Windows::row(pass), PIXELS - 1));

    const auto fill = [&](char* windows, char* filters, int first) {
      const u32 k = first + Windows::column(0);
      const bool exists = SOURCE_C % TILE_K == 0 || k < depth;
      const Place distance = pixels.distance(k);
      Windows::fill(windows, [&](char* to, int pass, int) {
        const Place place = corners[pass] + distance;
        copy_async(to, source + place.offset, exists && place.inside());
      });
      if (!BACKWARD) return Weights::fill(filters, weights, depth, OUT_C, first, left);
      const Working* tap = weights + ((pixels.tap(k / OUT_C).number * u32(IN_C) + left) * OUT_C + k % OUT_C);
      Weights::fill(filters, [&](char* to, int pass, int) {
        const int row = Weights::row(pass);
        copy_async(to, tap + row * OUT_C, exists && (IN_C % TILE_N == 0 || left + row < IN_C));
      });
    };

    Sums sums = {};
    const int part = PARTS > 1 ? blockIdx.y : 0;
    writer.prefetch(pixels, top + warp_row());
    multiply<Windows, Weights>(sums, part_begin(slices, part), part_begin(slices, part + 1), fill);
    if (!add_parts(sums, blockIdx.x * WARPS + warp, partials, counters)) return;
    writer.write(sums, pixels, top + warp_row());

    top += WALKERS * TILE_M;
    if (WALKERS == ROW_TILES || top >= PIXELS) break;
    __syncthreads();  // the slabs lie in the stages
  }
  writer.write_moments(moments, walker * WARPS_M + warp / WARPS_N);
}
