// The m16n8k16 MMA on any GPU, for the kernels that define WORKING_TYPE and TURING.
#pragma once
#include "common/numbers.cuh"

// d[16 x 8] += a[16 x 16] b[16 x 8], with the accumulators' layout of gemm.cuh.
template <class T = WORKING_TYPE>
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (TURING) {
    mma_m16n8k8(d, a[0], a[1], b0);
    mma_m16n8k8(d, a[2], a[3], b1);
  } else {
    mma_m16n8k16<T::FORMAT>(d, a, b0, b1);
  }
}
