#include "common/ptx.cuh"

extern "C" __global__ void add(const float* a, const float* b, float* y) {
  if (WAITS) wait_for_predecessors();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < Y_SIZE) y[i] = a[i % A_SIZE] + 2 * b[i % B_SIZE];
}
