// Finishes the weights and the bias with which one dgrad goes through a batch norm's statistics
// too; see ops.ConvStatisticsGradient.
//
// Layout: `weights` and `sloped` are inputs x outputs, and `dgrad_weights` is inputs x (outputs +
// inputs). gradient.cu has written its first `outputs` columns. Both sizes include the padding.
// Threads: in input_weights, as in gemm.cuh, with blockIdx as the tile's (row, column). In
// dgrad_bias, a block for each input channel.
// Defines: only those of the headers.
#include "common/records.cuh"
#include "common/reduce.cuh"
#include "folding/square_tile.cuh"

using Operand = OperandTile<Major::K, TILE_M>;

// The columns that multiply x: sloped @ weights^T.
extern "C" __global__ void __launch_bounds__(THREADS)
input_weights(const Working* sloped, const Working* weights, Working* dgrad_weights, int inputs,
              int outputs) {
  wait_for_predecessors();
  const int m0 = blockIdx.x * TILE_M, n0 = blockIdx.y * TILE_N;
  const auto copy = [&](Operand& tile, const Working* matrix, int top, int k0) {
    tile.copy_rows(matrix + tile.offset_in(outputs, top, k0), outputs, [&](int row, int column) {
      return top + row < inputs && k0 + column < outputs;
    });
  };
  Accumulators acc = {};
  const int k_tiles = (outputs + TILE_K - 1u) / TILE_K;
  gemm_main_loop<Operand, Operand>(acc, 0, k_tiles, [&](Operand& a, Operand& b, int k0) {
    copy(a, sloped, m0, k0);
    copy(b, weights, n0, k0);
  });
  for_each_pair(acc, m0, n0, [&](int row, int column, float first, float second) {
    if (row >= inputs || column >= inputs) return;
    store_pair(dgrad_weights + (row * (outputs + inputs) + outputs + column), first, second);
  });
}

// Minus the product of the weights, as they were rounded, with the means of dy and of x.
extern "C" __global__ void __launch_bounds__(THREADS)
dgrad_bias(const Working* __restrict__ dgrad_weights, const float* __restrict__ dy_sums,
           const float* __restrict__ input_mean, const Step* __restrict__ step,
           float* __restrict__ bias, int inputs, int outputs, int pixels) {
  wait_for_predecessors();
  const float inverse_count = __fdividef(1, max(step->live * pixels, 1));
  float total = 0;
  #pragma unroll 1
  for (int column = 8 * threadIdx.x; column < outputs + inputs; column += 8 * THREADS) {
    const bool of_dy = column < outputs;
    const Pack w = load_pack(dgrad_weights + (blockIdx.x * (outputs + inputs) + column));
    const Pack values = load_pack(of_dy ? dy_sums + column : input_mean + (column - outputs));
    FOR_PACK(k) total -= w[k] * (of_dy ? values[k] * inverse_count : values[k]);
  }
  total = block_sum<THREADS>(total);
  if (threadIdx.x == 0) bias[blockIdx.x] = total;
}
