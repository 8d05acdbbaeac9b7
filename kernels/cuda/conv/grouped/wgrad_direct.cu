// Direct wgrad of a grouped or unshared convolution.
//
// Layout: images are N x D x H x W x C, and d_weights is as the weights in direct.cuh.
// Threads: one for each pack of the gradients, in the order (position, row, pack), where the bias
// is an extra row. It sums over the pixels that use those weights, which blockIdx.y splits.
// Defines:
//   WEIGHT_ROWS   TAPS x WEIGHT_INPUTS, or 0 if only the bias has a gradient
//   HAS_BIAS      whether there is a bias gradient
//   ACCUMULATE    whether to add to the gradients rather than overwrite them
#include "conv/grouped/direct.cuh"
#include "gemm/split_k.cuh"

constexpr u32 PACKS = OUT_C / 8;
constexpr u32 ROWS = WEIGHT_ROWS + HAS_BIAS;
constexpr u32 PIXELS_PER_FILTER = PIXELS / POSITIONS;

extern "C" __global__ void __launch_bounds__(THREADS)
wgrad_direct(const Working* __restrict__ x, const Working* __restrict__ dy, float* d_weights,
             float* d_bias, float4* workspace, int* counters) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 output = index % PACKS * 8;
  const u32 row = index / PACKS % ROWS;
  const u32 filter = index / PACKS / ROWS;
  const u32 input = row % WEIGHT_INPUTS;
  const bool is_bias = HAS_BIAS && row == WEIGHT_ROWS;
  const Position displacement = Phase(0).displacement(row / WEIGHT_INPUTS * IN_C);

  float acc[1][8] = {};
  if (filter < POSITIONS && input < GROUP_IN) {
    const int end = split_begin(PIXELS_PER_FILTER, blockIdx.y + 1);
    #pragma unroll 4
    for (int i = split_begin(PIXELS_PER_FILTER, blockIdx.y); i < end; ++i) {
      const u32 pixel = i * POSITIONS + filter;
      const Position position = window_origin(pixel) + displacement;
      Pack inputs;
      FOR_PACK(k) inputs[k] = is_bias;  // ones for the bias, and zeros in the padding
      if (!is_bias && position.in_bounds()) {
        inputs = load_group_inputs(x + position.offset, output, input);
      }
      multiply_add(acc[0], inputs, load_pack(dy + pixel * OUT_C + output));
    }
  }
  if (!reduce_splits(acc, index / 32, workspace, counters) || filter >= POSITIONS) return;

  float* row_start =
      is_bias ? d_bias + filter * OUT_C : d_weights + (filter * WEIGHT_ROWS + row) * OUT_C;
  Pack total = ACCUMULATE ? load_pack(row_start + output) : Pack{};
  FOR_PACK(i) total[i] += acc[0][i];
  store_pack(row_start + output, total);
}
