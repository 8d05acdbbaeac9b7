// The main loop of the wgmma tier. A block is GROUPS warpgroups that multiply, each ROW_BLOCKS x 64
// rows by TILE_N columns, and one more, of which a single thread has TMA fill a ring of STAGES.
// Sums are held as gemm.cuh says, with a warp's blocks of 16 rows 64 apart.
//
// Defines, from hopper.py: those named, TILE_M, RESIDENT, and the coordinates CORNER_H and
// CORNER_W of the first pixel of the source that any tap reads.
#pragma once
#include "conv/geometry.cuh"

constexpr int WARPS = 4 * GROUPS, THREADS = 128 * (GROUPS + 1);

// Operands lie in shared memory as 64 x 64 blocks of bf16: 128-byte rows, 128-byte swizzle.
constexpr int ROW_BYTES = 128, BLOCK_BYTES = 64 * ROW_BYTES;
constexpr int WINDOW_BYTES = TILE_M * ROW_BYTES, COLUMN_BYTES = TILE_N * ROW_BYTES;
constexpr int SOURCE_BLOCKS = ceil_div(SOURCE_C, 64), CHANNEL_STEPS = SOURCE_C < 64 ? ceil_div(SOURCE_C, 16) : 4;
constexpr Major WEIGHTS = BACKWARD ? Major::K : Major::MN;

// Threads start with an even share of the registers, and the copiers give theirs away. A block
// with one multiplying warpgroup always leaves room for a second block.
constexpr int SHARERS = GROUPS == 1 ? 2 : RESIDENT, FIRST_REGISTERS = 65536 / (THREADS * SHARERS) / 8 * 8;
constexpr int COPIER_REGISTERS = 40;
constexpr int MULTIPLIER_REGISTERS = (FIRST_REGISTERS * (GROUPS + 1) - COPIER_REGISTERS) / GROUPS / 8 * 8;

// True in the one thread that copies.
DEVICE bool become_copier() {
  give_registers<COPIER_REGISTERS>();
  return threadIdx.x == 32 * WARPS;
}

DEVICE void become_multiplier() { take_registers<MULTIPLIER_REGISTERS>(); }

using Sums = float[ROW_BLOCKS][TILE_N / 2];

// By a shuffle, so that the compiler knows it to be the same in all lanes.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Describes the 16 indices of the depth from 16 * `step` on, in the blocks that start at `blocks`.
template <Major M> DEVICE u64 operand(const char* blocks, int step) {
  constexpr u64 swizzle_128 = 1ull << 62;
  constexpr u64 eight_rows = u64(8 * ROW_BYTES >> 4) << 32;
  constexpr u32 next_block = BLOCK_BYTES >> 4 << 16;  // read only when MN-major
  const u32 start = (shared_address(blocks) & 0x3FFFF) / 16 + step * (M == Major::K ? 2 : ROW_BYTES);
  return swizzle_128 | eight_rows | (next_block + start);
}

template <Major A, Major B, int Steps>
DEVICE void multiply(Sums& sums, const char* a, const char* b, int block_spacing = BLOCK_BYTES) {
#pragma unroll
  for (int step = 0; step < Steps; ++step)
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m)
      wgmma<TILE_N, A, B>(sums[m], operand<A>(a + m * block_spacing, step), operand<B>(b, step));
}

// Copies 64 channels of one tap of the windows from `first` on.
DEVICE void load_windows(char* to, const TensorMap& map, u64* barrier, Point first, Tap tap, int channel) {
  tma_load_im2col(to, map, barrier, channel, first.w * AxisW::STEP + CORNER_W, first.h * AxisH::STEP + CORNER_H,
                  first.n, tap.w - CORNER_W, tap.h - CORNER_H);
}

DEVICE void load_weights(char* to, const TensorMap& map, u64* barrier, int tap, int channel, int left) {
#pragma unroll
  for (int n = 0; n < TILE_N; n += 64) {
    if (BACKWARD) tma_load(to + n * ROW_BYTES, map, barrier, channel, left + n, tap);
    else tma_load(to + n * ROW_BYTES, map, barrier, left + n, channel, tap);
  }
}

DEVICE void pin(Sums& sums) {
#pragma unroll
  for (int m = 0; m < ROW_BLOCKS; ++m)
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) pin_register(sums[m][i]);
}

template <int StageBytes> struct Ring {
  static constexpr int BYTES = STAGES * StageBytes;
  u64* barriers;  // 2 * STAGES
  int index = 0, parity = 0;

  DEVICE char* stage() const { return dynamic_shared() + index * StageBytes; }
  DEVICE u64* full() const { return barriers + index; }
  DEVICE u64* empty() const { return barriers + STAGES + index; }

  // Fills bytes of every stage that no copy will touch.
  static DEVICE void preset(int begin, int end, uint4 chunk) {
#pragma unroll 1
    for (int i = begin + 16 * threadIdx.x; i < end; i += 16 * THREADS)
#pragma unroll
      for (int stage = 0; stage < STAGES; ++stage) *(uint4*)(dynamic_shared() + stage * StageBytes + i) = chunk;
  }

  // Also publishes what the block has stored in shared memory so far.
  DEVICE void open(int draining_warps) const {
    if (threadIdx.x < STAGES) {
      barrier_init(barriers + threadIdx.x, 1);
      barrier_init(barriers + STAGES + threadIdx.x, draining_warps);
    }
    fence_async_proxy();
    __syncthreads();
  }

  DEVICE void begin_fill(int bytes) const {
    barrier_wait(empty(), parity ^ 1);
    barrier_arrive_expecting(full(), bytes);
  }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }

  // Calls start(stage, i) on `count` stages, handing each back once the next is under way.
  template <class Start> DEVICE void drain(Sums& sums, int count, Start start) {
    const bool first_lane = threadIdx.x % 32 == 0;
    u64* previous = nullptr;
    pin(sums);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      barrier_wait(full(), parity);
      wgmma_fence();
      start(stage(), i);
      wgmma_commit();
      wgmma_wait<1>();
      if (i > 0 && first_lane) barrier_arrive(previous);
      previous = empty();
      advance();
    }
    wgmma_wait<0>();
    pin(sums);
    if (count > 0 && first_lane) barrier_arrive(previous);
  }
};
