// The warp-specialised main loop of the wgmma tier.
//
// A block has CONSUMERS warpgroups that issue wgmma, followed by one producer warpgroup, in which
// a single thread issues TMA loads. They share a ring of buffers, each with a "full" and an
// "empty" mbarrier. A consumer computes MMAS_M x 64 rows by TILE_N columns. Its accumulators have
// the layout that gemm.cuh describes, except that a warp's blocks of 16 rows are 64 rows apart.
//
// In wgrad, the consumers share a tile. Elsewhere two of them ping-pong: each takes every other
// tile, and multiplies while the other runs its epilogue.
//
// Defines:
//   TILE_M, TILE_N       the tile
//   CONSUMERS            consumer warpgroups
//   PING_PONG            whether they take turns
//   MMAS_M               blocks of 64 rows in a consumer's part of the tile
//   BLOCKS_PER_SM        the occupancy that the tile was chosen for
//   CORNER_H, CORNER_W   the lowest source coordinates that any tap reads; negative if padded
#pragma once
#include "common/reduce.cuh"
#include "conv/geometry.cuh"
#include "gemm/swizzle.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int THREADS = 128 * (CONSUMERS + 1);
static_assert(!PING_PONG || CONSUMERS == 2);

// Operands lie in shared memory as blocks of 64 x 64, with 128-byte rows and the 128-byte swizzle.
using Block = Swizzled<bf16, 64, 64>;
constexpr int ROW_BYTES = Block::ROW_BYTES;
constexpr int BLOCK_BYTES = Block::BYTES;
constexpr int A_BYTES = TILE_M * ROW_BYTES;
constexpr int B_BYTES = TILE_N * ROW_BYTES;
constexpr Major WEIGHT_MAJOR = DGRAD ? Major::K : Major::MN;

// All threads launch with the same number of registers. The producer then releases most of its own
// to the consumers.
constexpr int LAUNCH_REGISTERS = 65536 / (THREADS * BLOCKS_PER_SM) / 8 * 8;
constexpr int PRODUCER_REGISTERS = PING_PONG ? 24 : 40;
constexpr int CONSUMER_REGISTERS =
    (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

// Returns true in the one thread that issues the loads.
DEVICE bool become_producer() {
  setmaxnreg_dec<PRODUCER_REGISTERS>();
  return threadIdx.x == 32 * CONSUMER_WARPS;
}

DEVICE void become_consumer() { setmaxnreg_inc<CONSUMER_REGISTERS>(); }

// Each waits until all of those threads are here, and have made their stores.
DEVICE void join_consumers() { named_barrier<32 * CONSUMER_WARPS>(1); }
DEVICE void join_warpgroup(int consumer) { named_barrier<128>(2 + consumer); }

DEVICE u32 channel_blocks(const Shape& shape) { return (shape.source.c + 63u) / 64; }

using Accumulators = float[MMAS_M][TILE_N / 2];

// The shuffle tells the compiler that the value is uniform across the warp.
DEVICE int warp_index() { return __shfl_sync(FULL_MASK, threadIdx.x / 32, 0); }

// wgmma's shared-memory descriptor for the operand that starts at `blocks`.
struct Descriptor {
  u32 low;  // its address and offsets are in units of 16 bytes

  DEVICE Descriptor(const char* blocks) {
    constexpr u32 LEADING_OFFSET = BLOCK_BYTES / 16 << 16;  // to the next block, if MN-major
    low = LEADING_OFFSET + (shared_address(blocks) & 0x3FFFF) / 16;
  }

  // Of the operand that starts `bytes` later.
  DEVICE Descriptor operator+(int bytes) const {
    Descriptor later = *this;
    later.low += bytes >> 4;
    return later;
  }

  DEVICE operator u64() const {
    constexpr u32 SWIZZLE_128B = 1u << 30;
    constexpr u32 STRIDE_OFFSET = 8 * ROW_BYTES / 16;  // to the next 8 rows
    return u64(SWIZZLE_128B | STRIDE_OFFSET) << 32 | low;
  }
};

// Issues `Steps` k-steps of 16 for each of the accumulators' `Count` blocks of 64 rows. From one
// block to the next, the operands move on by their strides, in bytes. Unless `accumulates`, the
// first step overwrites the accumulators.
template <Major A, Major B, int Steps, int Count, int Size>
DEVICE void issue_wgmmas(float (&acc)[Count][Size], Descriptor a, Descriptor b,
                         int a_stride = BLOCK_BYTES, int b_stride = 0, bool accumulates = true) {
  constexpr int A_STEP = 16 * (A == Major::K ? 2 : ROW_BYTES);  // 16 elements, or 16 rows
  constexpr int B_STEP = 16 * (B == Major::K ? 2 : ROW_BYTES);
  UNROLLED for (int step = 0; step < Steps; ++step) {
    UNROLLED for (int m = 0; m < Count; ++m) {
      wgmma<2 * Size, A, B>(acc[m], a + m * a_stride + step * A_STEP,
                            b + m * b_stride + step * B_STEP, accumulates || step > 0);
    }
  }
}

// A warp's 16 rows of a block, as the A operands of four k-steps. Pair i of a thread's accumulators
// has the row and the columns of word i here, so one GEMM's result can be the next one's operand.
using BlockFragments = u32[4][4];

// The same with A in registers. B is MN-major, and has a block for each block of accumulators.
template <int Count>
DEVICE void issue_wgmmas(float (&acc)[Count][32], const BlockFragments& a, Descriptor b) {
  UNROLLED for (int step = 0; step < 4; ++step) {
    UNROLLED for (int n = 0; n < Count; ++n) {
      wgmma<64, Major::MN>(acc[n], a[step], b + n * BLOCK_BYTES + 16 * step * ROW_BYTES);
    }
  }
}

// Loads 64 channels of one tap, for consecutive windows from that of pixel `first` on.
DEVICE void load_windows(char* to, const TensorMap& map, u64* barrier, Point first, Tap tap,
                         int channel) {
  const int w = first.w * AxisW::PIXEL_STRIDE + CORNER_W;
  const int h = first.h * AxisH::PIXEL_STRIDE + CORNER_H;
  tma_load_im2col(to, map, barrier, channel, w, h, first.n, tap.w - CORNER_W, tap.h - CORNER_H);
}

// Loads one tap's weights from 64 source channels to TILE_N destination channels.
DEVICE void load_weights(char* to, const TensorMap& map, u64* barrier, int tap, int channel,
                         int n0) {
  UNROLLED for (int n = 0; n < TILE_N; n += 64) {
    if (DGRAD) {
      tma_load(to + n * ROW_BYTES, map, barrier, channel, n0 + n, tap);
    } else {
      tma_load(to + n * ROW_BYTES, map, barrier, n0 + n, channel, tap);
    }
  }
}

template <int Count, int Size> DEVICE void fence_accumulators(float (&acc)[Count][Size]) {
  UNROLLED for (int m = 0; m < Count; ++m) {
    UNROLLED for (int i = 0; i < Size; ++i) fence_register(acc[m][i]);
  }
}

// `count` buffers in shared memory, one after another.
struct Buffers {
  char* first;
  int bytes, count;

  DEVICE char* operator[](int index) const { return first + index * bytes; }
  DEVICE char* end() const { return (*this)[count]; }

  // Zeroes bytes [from, to) of each, which no load may overwrite. Call it before `Pipeline::init`.
  DEVICE void clear(int from, int to) const {
    #pragma unroll 1
    for (int index = 0; index < count; ++index) {
      #pragma unroll 1
      for (int i = from + 16 * threadIdx.x; i < to; i += 16 * THREADS) {
        *(uint4*)((*this)[index] + i) = {};
      }
    }
  }
};

constexpr int BARRIER_BYTES = 160;  // for up to 8 stages

// One thread's position in the ring of stages.
struct Pipeline {
  Buffers stages;
  u64* barriers;  // two for the turns, then a full and an empty one a stage
  int index = 0;
  int parity = 0;
  int turn_parity = 0;

  DEVICE char* stage() const { return stages[index]; }
  DEVICE u64* full() const { return barriers + 2 + 2 * index; }
  DEVICE u64* empty() const { return full() + 1; }
  DEVICE char* end() const { return (char*)barriers + BARRIER_BYTES; }

  // Initialises the barriers, and makes all earlier shared-memory stores visible to TMA and wgmma.
  // `other_warps` also read every stage, besides its consumers.
  DEVICE void init(int other_warps = 0) const {
    if (threadIdx.x < 2) mbarrier_init(barriers + threadIdx.x, 4);
    if (threadIdx.x < stages.count) {
      mbarrier_init(full() + 2 * threadIdx.x, 1);
      mbarrier_init(empty() + 2 * threadIdx.x, (PING_PONG ? 4 : CONSUMER_WARPS) + other_warps);
    }
    fence_async_proxy();
    __syncthreads();
  }

  // For the producer: waits until the stage is empty, and announces the bytes that will fill it.
  DEVICE void acquire(int bytes) const {
    mbarrier_wait(empty(), parity ^ 1);
    mbarrier_arrive_expect_tx(full(), bytes);
  }

  DEVICE void advance() {
    if (++index == stages.count) {
      index = 0;
      parity ^= 1;
    }
  }

  // For a warp that reads the stage itself: it waits, reads, calls fence_async_proxy so that TMA's
  // next load cannot overtake those reads, and then releases the stage and advances.
  DEVICE void wait() const { mbarrier_wait(full(), parity); }
  DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty());
    advance();
  }

  // For a consumer: passes over the `count` stages of the other one's tile.
  DEVICE void skip(int count) {
    const u32 rounds = u32(index + count) / stages.count;
    index += count - rounds * stages.count;
    parity ^= rounds % 2;
  }

  // For a consumer: calls issue(stage, i) on the next `count` stages. One group of wgmmas stays in
  // flight, so each stage is released only once the next one's have been issued.
  //
  // A wait tells only two phases of a barrier apart. That is enough after `skip` too, because a
  // consumer gets its turn only once the other has seen all of the skipped stages fill.
  template <class Blocks, class Issue>
  DEVICE void consume(int consumer, Blocks& acc, int count, Issue issue) {
    const bool first_lane = threadIdx.x % 32 == 0;
    const auto pass_turn = [&] {
      if (PING_PONG && first_lane) mbarrier_arrive(barriers + 1 - consumer);
    };
    u64* previous = nullptr;
    fence_accumulators(acc);
    if (PING_PONG) mbarrier_wait(barriers + consumer, turn_parity ^ (consumer == 0));  // 0 starts
    turn_parity ^= 1;
    #pragma unroll 1
    for (int i = 0; i < count; ++i) {
      wait();
      wgmma_fence();
      issue(stage(), i);
      wgmma_commit();
      if (i == count - 1) pass_turn();
      wgmma_wait<1>();
      if (i > 0 && first_lane) mbarrier_arrive(previous);
      previous = empty();
      advance();
    }
    if (count == 0) pass_turn();
    wgmma_wait<0>();
    fence_accumulators(acc);
    if (count > 0 && first_lane) mbarrier_arrive(previous);
  }
};
