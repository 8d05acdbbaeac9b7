// Adds up the partial weight and bias gradients that a wgrad kernel has left, in a fixed order.
//
// Layout: `workspace` is splits x size. Each split has `weights` floats, and then any bias.
// Threads: threadIdx.x takes a float4, and threadIdx.y divides the splits.
// Defines:
//   ACCUMULATE   whether to add to the gradients rather than overwrite them
//   THREADS      threads in a block
//   IN_FLIGHT    the splits that a thread loads at once
#include "common/numbers.cuh"

DEVICE float4 add(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

extern "C" __global__ void __launch_bounds__(THREADS)
wgrad_reduce(float* workspace, float* d_weights, float* d_bias, int splits, int size, int weights) {
  wait_for_predecessors();
  __shared__ float4 sums[THREADS];
  const int at = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  float4 sum = {};
  #pragma unroll 1
  for (int first = threadIdx.y; first < splits; first += IN_FLIGHT * blockDim.y) {
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      const int split = first + i * blockDim.y;
      const float4* term = (const float4*)(workspace + u32(split) * size + at);
      sum = add(sum, split < splits && at < size ? *term : float4{});
    }
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();

  // Nothing reads the splits again, so they need never reach DRAM. 8 threads share each line.
  if (size % 32 == 0 && at < size) {
    #pragma unroll 1
    for (int split = 8 * threadIdx.y + threadIdx.x % 8; split < splits; split += 8 * blockDim.y) {
      discard_line(workspace + u32(split) * size + at / 32 * 32);
    }
  }
  if (threadIdx.y > 0 || at >= size) return;
  #pragma unroll 4
  for (int y = 1; y < blockDim.y; ++y) sum = add(sum, sums[y * blockDim.x + threadIdx.x]);

  float4* to = (float4*)(at < weights ? d_weights + at : d_bias + (at - weights));
  *to = ACCUMULATE ? add(*to, sum) : sum;
}
