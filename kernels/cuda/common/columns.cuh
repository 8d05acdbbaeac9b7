// The thread mapping of kernels that have constants or sums for each channel.
//
// Layout: ROWS x PADDED, PIXELS rows an image, CHANNELS of the columns real.
// Threads: each keeps one pack of channels for life, so that what belongs to a channel stays in
// registers. A block is LANES packs wide, and blockIdx.x picks its strip. It takes every
// gridDim.y-th tile of rows, UNROLL rows a thread. SPLIT neighbouring threads may share a pack.
//
// A spare thread repeats the row or pack of another, and stores what that one stores. With no
// branch between them, all of a tile's loads are in flight together. Sums must count each once:
// a row past the end is not `own`, and `write` reads no spare thread.
#pragma once
#include "common/numbers.cuh"

constexpr int PACKS = ceil_div(CHANNELS, 8), PADDED = 8 * PACKS;
constexpr int BLOCK_ROWS = THREADS / (LANES * SPLIT);
constexpr int TILES = ceil_div(ROWS, BLOCK_ROWS * UNROLL);

struct Row {
  int index;
  bool own;
  DEVICE int image() const { return u32(index) / PIXELS; }
  DEVICE int pixel() const { return u32(index) % PIXELS; }
};

struct Column {
  const int share = threadIdx.x % SPLIT;
  const int first_row = threadIdx.x / (SPLIT * LANES);
  const int pack = blockIdx.x * LANES + threadIdx.x / SPLIT % LANES;
  const int channel = 8 * min(pack, PACKS - 1);

  DEVICE Row row(int tile, int u) const {
    const int index = (tile * UNROLL + u) * BLOCK_ROWS + first_row;
    return {min(index, ROWS - 1), index < ROWS};
  }
  DEVICE int at(int row) const { return row * PADDED + channel; }
  DEVICE bool real(int k) const { return k < CHANNELS - PADDED + 8 || channel + 8 < PADDED; }
};

// Passes that follow each other run in opposite directions, so that each starts on what the last
// one left in L2. Convolutions and sums run upwards.
#define FOR_TILES_UPWARDS(tile) for (int tile = blockIdx.y; tile < TILES; tile += gridDim.y)
#define FOR_TILES_DOWNWARDS(tile) for (int tile = TILES - 1 - blockIdx.y; tile >= 0; tile -= gridDim.y)
#define FOR_ROWS(u) UNROLLED for (int u = 0; u < UNROLL; ++u)

// Two sums for each channel: of values, and of their products with something.
struct ColumnSums {
  Pack plain = {}, products = {};

  // These select rather than branch: the compiler would sink a row's loads into its branch.
  DEVICE void add(bool counts, const Pack& values, const Pack& factors) {
    FOR_PACK(k) {
      const float value = counts ? values[k] : 0;
      plain[k] += value, products[k] += value * factors[k];
    }
  }

  DEVICE void add_moments(bool counts, Pack values) {
    FOR_PACK(k) values[k] = counts ? values[k] : 0;  // an image that is not live may hold NaN
    add(true, values, values);
  }

  // Writes this block's part of gridDim.y x 2 x PADDED.
  DEVICE void write(float* partials) const {
    __shared__ float staged[16][THREADS + 4];  // 8 channels x 4 lanes read 32 different banks
    FOR_PACK(k) staged[k][threadIdx.x] = plain[k], staged[8 + k][threadIdx.x] = products[k];
    __syncthreads();
    static_assert(16 * LANES <= THREADS);
    const int which = threadIdx.x / (8 * LANES), offset = threadIdx.x % (8 * LANES);
    const int channel = blockIdx.x * LANES * 8 + offset;
    if (which > 1 || channel >= PADDED) return;
    float sum = 0;
#pragma unroll 16
    for (int row = 0; row < BLOCK_ROWS; ++row)
      sum += staged[8 * which + offset % 8][(row * LANES + offset / 8) * SPLIT];
    partials[(blockIdx.y * 2 + which) * PADDED + channel] = sum;
  }
};
