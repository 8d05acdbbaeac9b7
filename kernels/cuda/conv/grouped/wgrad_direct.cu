// Direct wgrad of a grouped or unshared convolution.
//
// Layout: images are N x D x H x W x C, and d_weights is as the weights in direct.cuh.
// Threads: one for each pack of the gradients, in the order (position, row, pack), where the bias
// is an extra row. It sums over the pixels that use those weights, which blockIdx.y splits.
// `weight_rows` is TAPS x WEIGHT_INPUTS, or 0 if only the bias has a gradient.
// Defines:
//   HAS_BIAS     whether there is a bias gradient
//   ACCUMULATE   whether to add to the gradients rather than overwrite them
#include "conv/grouped/direct.cuh"
#include "gemm/split_k.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
wgrad_direct(const Working* __restrict__ x, const Working* __restrict__ dy, const Shape shape,
             float* d_weights, float* d_bias, int weight_rows, float4* workspace, int* counters) {
  wait_for_predecessors();
  const u32 outputs = shape.destination.c;
  const u32 packs = outputs / 8;
  const u32 rows = weight_rows + HAS_BIAS;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 output = index % packs * 8;
  const u32 row = index / packs % rows;
  const u32 filter = index / packs / rows;
  const u32 input = row % WEIGHT_INPUTS;
  const bool is_bias = HAS_BIAS && row == weight_rows;
  const Position displacement = Phase(shape).displacement(row / WEIGHT_INPUTS, 0);

  float acc[1][8] = {};
  if (filter < POSITIONS && input < GROUP_IN) {
    const Range range = split_range(shape.pixels / POSITIONS);
    #pragma unroll 4
    for (int i = range.begin; i < range.end; ++i) {
      const u32 pixel = i * POSITIONS + filter;
      const Position position = shape.window_origin(pixel) + displacement;
      Pack inputs;
      FOR_PACK(k) inputs[k] = is_bias;  // ones for the bias, and zeros in the padding
      if (!is_bias && shape.in_bounds(position)) {
        inputs = load_group_inputs(x + position.offset, output, input);
      }
      multiply_add(acc[0], inputs, load_pack(dy + pixel * outputs + output));
    }
  }
  if (!reduce_splits(acc, index / 32, workspace, counters) || filter >= POSITIONS) return;

  float* row_start =
      is_bias ? d_bias + filter * outputs : d_weights + (filter * weight_rows + row) * outputs;
  Pack total = ACCUMULATE ? load_pack(row_start + output) : Pack{};
  FOR_PACK(i) total[i] += acc[0][i];
  store_pack(row_start + output, total);
}
