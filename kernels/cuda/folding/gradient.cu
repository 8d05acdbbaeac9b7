// Scales a convolution's weights, or their raw gradient, by the channel scale that follows it.
// ops.FoldedGradient and ops.ConvStatisticsGradient have the formulas.
//
// Layout: the weights, and all that has their shape, are `rows` x outputs, with the padding. The
// rows of `dgrad_weights` are longer, by `rows` elements that dgrad_weights.cu fills.
// Threads: in scale_weights, one for each pack. In folded_gradient, a block takes a pack of output
// channels, and each thread one of those channels in every ROW_STRIDE-th row.
// Defines:
//   WEIGHTS_TYPE   the weights' element type
//   THREADS        threads in a block
#include "common/records.cuh"
#include "common/reduce.cuh"

using Weight = WEIGHTS_TYPE;
constexpr int ROW_STRIDE = THREADS / 8, IN_FLIGHT = 8;  // rows

extern "C" __global__ void __launch_bounds__(THREADS)
scale_weights(const Weight* __restrict__ weights, const float* __restrict__ scale,
              Weight* __restrict__ scaled, u32 first_row, u32 rows, u32 outputs) {
  wait_for_predecessors();
  const u32 at = 8 * (blockIdx.x * THREADS + threadIdx.x);
  if (at >= rows * outputs) return;
  Pack values = load_pack(weights + at);
  const Pack factors = load_pack(scale + at % outputs);
  FOR_PACK(k) values[k] *= factors[k];
  store_pack(scaled + (first_row * outputs + at), values);
}

// The arguments from `step` on are null, unless the gradient goes through the batch's statistics.
// `sloped` is the left operand of dgrad_weights.cu's GEMM.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
folded_gradient(const float* __restrict__ raw, const float* __restrict__ raw_bias,
                const Weight* __restrict__ weights, const float* __restrict__ bias,
                const float* __restrict__ scales, const float* __restrict__ mean,
                const float* __restrict__ inverse_stds, float* __restrict__ d_weights,
                float* __restrict__ d_bias, float* __restrict__ d_scale,
                float* __restrict__ d_shift, u32 rows, int pixels, const Step* __restrict__ step,
                const float* __restrict__ input_mean, const float* __restrict__ covariance,
                Weight* __restrict__ dgrad_weights, Weight* __restrict__ sloped) {
  wait_for_predecessors();
  const u32 outputs = 8 * gridDim.x, c = 8 * blockIdx.x + threadIdx.x % 8;
  const float sum = raw_bias[c], scale = scales[c];
  const float offset = (bias ? bias[c] : 0) - (mean ? mean[c] : 0);
  const float inverse_std = inverse_stds ? inverse_stds[c] : 1;
  const float inverse_count = step ? __fdividef(1, max(step->live * pixels, 1)) : 0;

  // The blocks are few, so the time is that of the trips to memory. Each loads several rows.
  struct Element { float w, raw, covariance, input_mean; };
  const auto for_each_row = [&](auto visit) {
    #pragma unroll 1
    for (u32 top = threadIdx.x / 8; top < rows; top += IN_FLIGHT * ROW_STRIDE) {
      Element elements[IN_FLIGHT];
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
        const u32 row = min(top + i * ROW_STRIDE, rows - 1), at = row * outputs + c;
        elements[i] = {load(weights + at), raw[at], step ? covariance[at] : 0,
                       step ? input_mean[row] : 0};
      }
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
        const u32 row = top + i * ROW_STRIDE;
        if (row < rows) visit(row, row * outputs + c, elements[i]);
      }
    }
  };

  float dot = 0;
  for_each_row([&](u32, u32 at, const Element& element) {
    dot += element.w * element.raw;
    if (!step) d_weights[at] = element.raw * scale;
  });
  dot = (block_sum<THREADS, 8>(dot) + offset * sum) * inverse_std;
  if (threadIdx.x < 8) {
    if (d_bias) d_bias[c] = step ? 0 : sum * scale;
    if (d_scale) d_scale[c] = dot;
    if (d_shift) d_shift[c] = sum;
  }
  if (!step) return;

  const float slope = scale * inverse_std * dot;
  for_each_row([&](u32 row, u32 at, const Element& element) {
    d_weights[at] = (element.raw - element.input_mean * sum) * scale - element.covariance * slope;
    if (!dgrad_weights) return;
    store(dgrad_weights + (at + row * rows), element.w * scale);
    store(sloped + at, -element.w * (slope * inverse_count));
  });
}
