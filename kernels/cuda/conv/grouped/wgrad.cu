// The weight and bias gradients of a grouped or unshared convolution, without tensor cores.
// A thread sums 8 outputs of one row of the weights, or of the bias, over the pixels that use it.
// Threads count through (position, row, pack), and blockIdx.y is a part of the pixels.
// Layouts as in conv/grouped/groups.cuh; WEIGHT_ROWS, BIASED and ACCUMULATE as in wgrad.cuh.
#include "conv/grouped/groups.cuh"
#include "gemm/split_k.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
wgrad_direct(const Working* __restrict__ x, const Working* __restrict__ dy, float* d_weights, float* d_bias,
             float4* partials, int* counters) {
  constexpr u32 PACKS = OUT_C / 8, ROWS = WEIGHT_ROWS + BIASED, USES = PIXELS / POSITIONS;
  const u32 index = blockIdx.x * THREADS + threadIdx.x, output = index % PACKS * 8;
  const u32 row = index / PACKS % ROWS, position = index / PACKS / ROWS, input = row % WEIGHT_INPUTS;
  const bool is_bias = BIASED && row == WEIGHT_ROWS;
  const Place distance = PixelClass(0).distance(row / WEIGHT_INPUTS * IN_C);

  float sums[1][8] = {};
  if (position < POSITIONS && input < GROUP_IN) {
    const int end = part_begin(USES, blockIdx.y + 1);
#pragma unroll 4
    for (int use = part_begin(USES, blockIdx.y); use < end; ++use) {
      const u32 pixel = use * POSITIONS + position;
      const Place place = corner_of(pixel) + distance;
      const float fill = is_bias;
      Pack inputs = {{fill, fill, fill, fill, fill, fill, fill, fill}};
      if (!is_bias && place.inside()) inputs = group_inputs(x + place.offset, output, input);
      add_products(sums[0], inputs, load_pack(dy + pixel * OUT_C + output));
    }
  }
  if (!add_parts(sums, index / 32, partials, counters) || position >= POSITIONS) return;

  float* to = (is_bias ? d_bias + position * OUT_C : d_weights + (position * WEIGHT_ROWS + row) * OUT_C) + output;
  Pack total = ACCUMULATE ? load_pack(to) : Pack{};
  FOR_PACK(i) total[i] += sums[0][i];
  store_pack(to, total);
}
