// Shows what the matrix instructions do with numbered inputs; test_layouts.py judges it.
#include "common/ptx.cuh"

#if defined(LDMATRIX)
// Each lane gives the address of one row of 8 elements, and the elements are numbered in order.
extern "C" __global__ void load_rows(u32* plain, u32* transposed) {
  const int lane = threadIdx.x;
  u16* row = (u16*)dynamic_shared() + 8 * lane;
  for (int i = 0; i < 8; ++i) row[i] = 8 * lane + i;
  __syncthreads();
  u32 first[4], second[4];
  ldmatrix_x4(first, row);
  ldmatrix_x4_trans(second, row);
  for (int i = 0; i < 4; ++i) plain[4 * lane + i] = first[i], transposed[4 * lane + i] = second[i];
}
#elif defined(MMA_K)
// MMA_K is 16, or 8 for Turing's instruction.
extern "C" __global__ void multiply(const u32* a, const u32* b, float* c) {
  const int lane = threadIdx.x;
  a += MMA_K / 4 * lane;
  b += MMA_K / 8 * lane;
  float d[4] = {};
  if constexpr (MMA_K == 8) {
    mma_m16n8k8(d, a[0], a[1], b[0]);
  } else {
    mma_m16n8k16<Format::FORMAT>(d, {a[0], a[1], a[2], a[3]}, b[0], b[1]);
  }
  for (int i = 0; i < 4; ++i) c[4 * lane + i] = d[i];
}
#else
// The descriptors' addresses count from the start of dynamic shared memory.
extern "C" __global__ void multiply_shared(const u32* shared, u64 a, u64 b, float* c) {
  for (int i = threadIdx.x; i < WORDS; i += 128) ((u32*)dynamic_shared())[i] = shared[i];
  fence_async_proxy();
  __syncthreads();
  const u32 base = shared_address(dynamic_shared()) >> 4;
  float d[64] = {};
  for (int i = 0; i < 64; ++i) fence_register(d[i]);
  wgmma_fence();
  wgmma<128, Major::MAJOR, Major::MAJOR>(d, a + base, b + base);
  wgmma_commit();
  wgmma_wait<0>();
  for (int i = 0; i < 64; ++i) fence_register(d[i]), c[64 * threadIdx.x + i] = d[i];
}
#endif
