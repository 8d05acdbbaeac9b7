// Partial sums of the Gram matrix x^T x, and of x's columns, over the live images of the batch.
//
// This is the wgrad GEMM of x with itself. But the matrix is symmetric, so only the tiles on and
// below its diagonal are computed. The operands pass through registers, where the columns are
// summed, and a tile on the diagonal loads its operand once. On that way they can also go
// through the batch norm and the ReLU that make x, which spares those a pass of their own.
//
// Layout: x is `rows` x padded channels, with `pixels` rows an image. Each split has a matrix in
// `partials`, and then a row of sums, as wgrad_reduce.cu expects.
// Threads: as in gemm.cuh. blockIdx.x is the tile, and blockIdx.y the split of the pixels. The
// splits take k-tiles in turn and from the last, which is the part of `source` that L2 still holds.
// Defines:
//   ONE_TILE   whether the tile is known to cover the whole matrix
#include "common/records.cuh"
#include "common/reduce.cuh"
#include "folding/square_tile.cuh"

using Operand = OperandTile<Major::MN, TILE_M>;
static_assert(TILE_K % Operand::PASS_ROWS == 0);
using ColumnSums = float[Operand::PANELS][Operand::CHUNK];  // of this thread's chunks

DEVICE void add_columns(ColumnSums& sums, const Operand& operand) {
  Operand::for_each_chunk([&](int pass, int panel) {
    const Working* chunk = (const Working*)&operand.held[pass][panel];
    UNROLLED for (int i = 0; i < Operand::CHUNK; i += 2) {
      const float2 pair = load_pair(chunk + i);
      sums[panel][i] += pair.x;
      sums[panel][i + 1] += pair.y;
    }
  });
}

constexpr int PAIRS = Operand::CHUNK / 2;
using Pairs = float2[PAIRS];  // a value for each column of a chunk

DEVICE void normalize_and_rectify(uint4& chunk, const Pairs& scale, const Pairs& shift) {
  UNROLLED for (int i = 0; i < PAIRS; ++i) {
    Working* const pair = (Working*)&chunk + 2 * i;
    const float2 x = load_pair(pair), a = scale[i], b = shift[i];
    store_pair(pair, max_nan(x.x * a.x + b.x, 0), max_nan(x.y * a.y + b.y, 0));
  }
}

// Given a `scale`, the kernel writes x = relu(source * scale + shift). Otherwise `source` is x.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
gram(const Working* __restrict__ source, const float* scale, const float* shift, Working* x,
     const Step* __restrict__ step, float* __restrict__ partials, u32 rows, u32 channels,
     u32 pixels) {
  wait_for_predecessors();
  u32 tile_m = 0, tile_n = ONE_TILE ? 0 : blockIdx.x;
  while (tile_n > tile_m) tile_n -= ++tile_m;
  const u32 m0 = tile_m * TILE_M, n0 = tile_n * TILE_N;
  const bool on_diagonal = m0 == n0;
  const u32 live_rows = step->live * pixels;
  const u32 last_top = ((rows - 1) / TILE_K - blockIdx.y) * TILE_K, stride = gridDim.y * TILE_K;

  const auto fetch = [&](Operand& operand, u32 top, u32 left) {
    Operand::for_each_chunk([&](int pass, int panel) {
      const u32 row = top + Operand::row(pass), column = left + Operand::column(panel);
      const uint4* from = (const uint4*)(source + (row * channels + column));
      operand.held[pass][panel] = row < rows && column < channels ? __ldg(from) : uint4{};
    });
  };
  const auto prepare = [&](Operand& operand, u32 top, u32 left) {
    UNROLLED for (int panel = 0; panel < Operand::PANELS; ++panel) {
      const u32 column = left + Operand::column(panel);
      if (!scale || column >= channels) continue;
      alignas(16) Pairs scales, shifts;
      UNROLLED for (int i = 0; i < PAIRS / 2; ++i) {
        ((float4*)scales)[i] = ((const float4*)(scale + column))[i];
        ((float4*)shifts)[i] = ((const float4*)(shift + column))[i];
      }
      UNROLLED for (int pass = 0; pass < Operand::PASSES; ++pass) {
        const u32 row = top + Operand::row(pass);
        uint4& chunk = operand.held[pass][panel];
        normalize_and_rectify(chunk, scales, shifts);
        if (on_diagonal && row < rows) *(uint4*)(x + (row * channels + column)) = chunk;
      }
    }
    if (top + TILE_K <= live_rows) return;
    Operand::for_each_chunk([&](int pass, int panel) {
      if (top + Operand::row(pass) >= live_rows) operand.held[pass][panel] = {};
    });
  };
  Operand a, b;
  const auto fetch_both = [&](u32 top) {
    fetch(a, top, m0);
    if (!on_diagonal) fetch(b, top, n0);
  };

  Accumulators acc = {};
  ColumnSums sums = {};
  fetch_both(last_top);
  #pragma unroll 1
  for (u32 top = last_top; top < rows; top -= stride) {  // until it wraps around
    prepare(a, top, m0);
    if (!on_diagonal) prepare(b, top, n0);
    __syncthreads();  // every warp has multiplied the last k-tile
    a.start_filling(0, true);
    a.store_held();
    if (on_diagonal) {
      add_columns(sums, a);
      a.start_filling(Operand::BYTES, true);
      a.store_held();
    } else {
      b.start_filling(Operand::BYTES, true);
      b.store_held();
    }
    fetch_both(top - stride);
    __syncthreads();
    UNROLLED for (int k = 0; k < TILE_K; k += STEP_K) {
      Fragments<Operand, Operand> fragments;
      fragments.load(0, k);
      fragments.multiply(acc);
    }
  }

  float* const matrix = partials + blockIdx.y * (channels + 1) * channels;
  for_each_pair(acc, m0, n0, [&](u32 row, u32 column, float first, float second) {
    if (row >= channels || column >= channels) return;
    store_pair(matrix + (row * channels + column), first, second);
    if (on_diagonal) return;
    matrix[column * channels + row] = first;
    matrix[(column + 1) * channels + row] = second;
  });
  if (!on_diagonal) return;
  UNROLLED for (int panel = 0; panel < Operand::PANELS; ++panel) {
    const u32 column = m0 + Operand::column(panel);
    const bool stores = Operand::row(0) == 0 && column < channels;
    UNROLLED for (int i = 0; i < Operand::CHUNK; ++i) {
      const float total = block_sum<THREADS, Operand::ROW_CHUNKS>(sums[panel][i]);
      if (stores) matrix[channels * channels + column + i] = total;
    }
  }
}
