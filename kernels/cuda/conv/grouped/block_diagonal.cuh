// What the block-diagonal kernels share. They run narrow groups on the tensor cores, by treating
// each block of 32 channels as a dense convolution whose weights are zero outside the groups.
//
// There is too little arithmetic to repay staging the images in shared memory. Each lane loads its
// fragments straight from global memory, and L1 supplies the reuse between taps. An MMA does not
// care in which order it meets its channels or pixels, as long as its operands agree. So they are
// permuted in such a way that each lane's channels are contiguous in memory.
//
// In mma.sync's fragments, lane l's quad, l / 4, selects its rows of A and D and its column of B.
// Its quad lane, l % 4, selects its part of K and its columns of D.
//
// Layout: images are N x D x H x W x C, and weights are taps x GROUP_SIZE x C.
// Defines:
//   WORKING_TYPE             the 16-bit element type of the images and the weights
//   GROUP_SIZE               the inputs of a group, and its outputs: a divisor of 32
//   EVEN_N                   whether the channels fill whole blocks
//   TURING                   whether the GPU lacks the m16n8k16 MMA
//   THREADS, BLOCKS_PER_SM   threads in a block, and the occupancy to compile for
#pragma once
#include "conv/geometry.cuh"
#include "gemm/mma.cuh"

using Working = WORKING_TYPE;
constexpr int WARPS = THREADS / 32;
static_assert(32 % GROUP_SIZE == 0);

DEVICE u32 quad() { return threadIdx.x % 32 / 4; }
DEVICE u32 quad_lane() { return threadIdx.x % 4; }

// The offset in one tap's weights of the weight from an input to an output, or -1 if there is none.
DEVICE int weight_offset(u32 input, u32 output, u32 channels) {
  const bool exists = input / GROUP_SIZE == output / GROUP_SIZE && output < channels;
  return exists ? int(input % GROUP_SIZE * channels + output) : -1;
}
