// The thread mapping of kernels that read constants, or keep sums, for each channel.
//
// Layout: a tensor is ROWS x PADDED_CHANNELS, with a row for each pixel of each image.
// Threads: a thread keeps one pack of 8 channels for its whole life, so that the constants and
// sums of those channels stay in registers. A block is BLOCK_PACKS packs wide, and blockIdx.x
// selects its channels. It loops over every gridDim.y-th tile of rows.
//
// A thread that is out of range is clamped to the last row or pack, and stores the same value as
// the thread that owns it. That leaves no branch between a tile's loads, so they are all in flight
// together. Sums must skip these duplicates, by testing `Row::in_range`.
//
// Defines:
//   ROWS               pixels in the batch
//   PIXELS             pixels in one image
//   CHANNELS           channels, without padding
//   THREADS            threads in a block
//   BLOCK_PACKS        packs of channels that a block covers
//   THREADS_PER_PACK   neighbouring threads that work on the same pack of the same row
//   UNROLL             rows of a tile that each thread takes
#pragma once
#include "common/numbers.cuh"

constexpr int PACKS = ceil_div(CHANNELS, 8);
constexpr int PADDED_CHANNELS = 8 * PACKS;
constexpr int BLOCK_ROWS = THREADS / (BLOCK_PACKS * THREADS_PER_PACK);
constexpr int TILES = ceil_div(ROWS, BLOCK_ROWS * UNROLL);

struct Row {
  int index;
  bool in_range;  // false if `index` was clamped

  DEVICE int image() const { return u32(index) / PIXELS; }
  DEVICE int pixel() const { return u32(index) % PIXELS; }
};

// The channels and rows that this thread works on.
struct ChannelThread {
  const int rank_in_pack = threadIdx.x % THREADS_PER_PACK;
  const int first_row = threadIdx.x / (THREADS_PER_PACK * BLOCK_PACKS);
  const int pack = blockIdx.x * BLOCK_PACKS + threadIdx.x / THREADS_PER_PACK % BLOCK_PACKS;
  const int channel = 8 * min(pack, PACKS - 1);

  DEVICE Row row(int tile, int u) const {
    const int index = (tile * UNROLL + u) * BLOCK_ROWS + first_row;
    return {min(index, ROWS - 1), index < ROWS};
  }

  // The offset of this thread's pack in the given row.
  DEVICE int offset(int row) const { return row * PADDED_CHANNELS + channel; }

  // Whether element k of the pack is a channel rather than padding. The first test is constant.
  DEVICE bool is_channel(int k) const {
    return k < CHANNELS - PADDED_CHANNELS + 8 || channel + 8 < PADDED_CHANNELS;
  }
};

// Consecutive passes over a tensor run in opposite directions, so that each starts on the rows
// that the last one left in L2. Convolutions and reductions run in ascending order.
#define FOR_TILES_ASCENDING(tile) for (int tile = blockIdx.y; tile < TILES; tile += gridDim.y)
#define FOR_TILES_DESCENDING(tile) \
  for (int tile = TILES - 1 - blockIdx.y; tile >= 0; tile -= gridDim.y)
#define FOR_ROWS(u) UNROLLED for (int u = 0; u < UNROLL; ++u)

// Two running sums for each channel: of values, and of those values times a factor.
struct ChannelSums {
  Pack sum = {};
  Pack dot = {};

  // Selects instead of branching, or the compiler would move a row's loads into the branch.
  DEVICE void add(bool counted, const Pack& values, const Pack& factors) {
    FOR_PACK(k) {
      const float value = counted ? values[k] : 0;
      sum[k] += value;
      dot[k] += value * factors[k];
    }
  }

  // Zeroes the factors too, since an image that only fills up a short batch may hold NaN.
  DEVICE void add_moments(bool counted, Pack values) {
    FOR_PACK(k) values[k] = counted ? values[k] : 0;
    add(true, values, values);
  }

  // Reduces over the block, and writes its row of `partials` (gridDim.y x 2 x PADDED_CHANNELS).
  DEVICE void write(float* partials) const {
    // With 4 floats of padding a row, 8 channels x 4 packs fall in 32 different banks.
    __shared__ float staged[16][THREADS + 4];
    FOR_PACK(k) {
      staged[k][threadIdx.x] = sum[k];
      staged[8 + k][threadIdx.x] = dot[k];
    }
    __syncthreads();

    // One thread now adds up each of the two sums of each channel.
    static_assert(16 * BLOCK_PACKS <= THREADS);
    const int which = threadIdx.x / (8 * BLOCK_PACKS);
    const int in_block = threadIdx.x % (8 * BLOCK_PACKS);
    const int channel = blockIdx.x * BLOCK_PACKS * 8 + in_block;
    if (which > 1 || channel >= PADDED_CHANNELS) return;
    float total = 0;
    #pragma unroll 16
    for (int row = 0; row < BLOCK_ROWS; ++row) {
      const int thread = (row * BLOCK_PACKS + in_block / 8) * THREADS_PER_PACK;
      total += staged[8 * which + in_block % 8][thread];
    }
    partials[(blockIdx.y * 2 + which) * PADDED_CHANNELS + channel] = total;
  }
};
