// What the kernels of a pooled 1 x 1 convolution share; see kernels/ops/pooled.py.
//
// Defines:
//   WORKING_TYPE   a 16-bit type
//   IN_C, OUT_C    the convolution's channels, with their padding
//   TILE_IN        32 or 64: zeros fill the inputs up to this, and the outputs up to TILE_OUT
//   RECTIFIES      whether a ReLU follows the pooling
//   TURING         whether the GPU lacks the m16n8k16 MMA
#pragma once
#include "elementwise/pooling.cuh"
#include "gemm/mma.cuh"
#include "gemm/swizzle.cuh"

using Working = WORKING_TYPE;
constexpr int TILE_OUT = 128;
using Weights = Swizzled<Working, TILE_IN, TILE_OUT>;
static_assert(MODE == Pooling::max && TAPS == 9);

// 8 elements of a row-major matrix, or zeros.
template <int Width>
DEVICE uint4 load_chunk(const Working* rows, u32 row, u32 column, bool exists) {
  const uint4* const from = (const uint4*)(rows + (row * Width + column));
  return exists && column < Width ? __ldg(from) : uint4{};
}

// An operand of mma.sync, from the 16 x 16 elements at (top, left) of the matrix that is at `start`
// in shared memory. Its 8 x 8 quarters go down first for an A of M x K or a B of K x N, and
// otherwise across first. ldmatrix transposes those whose rows are along K.
template <class Matrix, bool DownFirst, bool Transposes>
DEVICE void load_operand(u32 (&to)[4], u32 start, u32 top, u32 left) {
  const u32 lane = threadIdx.x % 32, fast = lane / 8 % 2 * 8, slow = lane / 16 * 8;
  const u32 own = Matrix::offset(lane % 8 + (DownFirst ? fast : slow), DownFirst ? slow : fast);
  const char* const from = Matrix::address(start + own, Matrix::offset(top, left));
  Transposes ? ldmatrix_x4_trans(to, from) : ldmatrix_x4(to, from);
}

// acc[16 x 16] += a[16 x 16] b[16 x 16]
DEVICE void multiply(float (&acc)[8], const u32 (&a)[4], const u32 (&b)[4]) {
  mma((float (&)[4])acc[0], a, b[0], b[1]);
  mma((float (&)[4])acc[4], a, b[2], b[3]);
}
