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
#include "common/partial_sums.cuh"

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

using ChannelSums = PartialSums<PADDED_CHANNELS, THREADS, BLOCK_PACKS, THREADS_PER_PACK>;
