// The first stage of a per-channel reduction. partials.cuh has the second.
#pragma once
#include "common/numbers.cuh"

// How a block's threads divide a tensor whose rows have `padded_channels` elements. blockIdx.x
// selects `packs` packs of channels, and the threads take those in turn, for each of `rows` rows.
// Threads left over at the end of the block are ignored.
struct BlockShape {
  u32 padded_channels, packs, rows;
};

// Adds up one channel over a block's rows of threads. `column` is where the first row staged it.
DEVICE float sum_column(const float* column, u32 rows, u32 row_threads) {
  float total = 0;
  #pragma unroll 1
  for (u32 first = 0; first < rows; first += 8) {
    UNROLLED for (u32 i = 0; i < 8; ++i) {
      if (first + i < rows) total += column[(first + i) * row_threads];
    }
  }
  return total;
}

// Two running sums for each channel: of values, and of those values times a factor.
// Of the `ThreadsPerPack` neighbouring threads that share a pack, the first is counted.
template <int MaxThreads, int ThreadsPerPack = 1> struct PartialSums {
  const BlockShape block;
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

  // Reduces over the block, and writes its row of `partials` (gridDim.y x 2 x padded channels).
  DEVICE void write(float* partials) const {
    reduce([&](u32 which, u32 in_block, float total) {
      const u32 channel = blockIdx.x * block.packs * 8 + in_block;
      if (channel >= block.padded_channels) return;
      partials[(blockIdx.y * 2 + which) * block.padded_channels + channel] = total;
    });
  }

  // Reduces over the block, and gives this thread the totals of the block's `pack`-th pack.
  DEVICE void all_reduce(u32 pack) {
    __shared__ float totals[16][32 + 4];  // padded as below
    reduce([&](u32 which, u32 in_block, float total) {
      totals[8 * which + in_block % 8][in_block / 8] = total;
    });
    __syncthreads();
    FOR_PACK(k) {
      sum[k] = totals[k][pack];
      dot[k] = totals[8 + k][pack];
    }
  }

  // One thread adds up each of the two sums of each channel, and passes it to `use`. So a block
  // needs at least 16 threads for each pack.
  template <class Use> DEVICE void reduce(Use use) const {
    // With 4 floats of padding a row, 8 channels x 4 packs fall in 32 different banks.
    __shared__ float staged[16][MaxThreads + 4];
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
    FOR_PACK(k) {
      staged[k][thread] = sum[k];
      staged[8 + k][thread] = dot[k];
    }
    __syncthreads();

    if (thread >= 16 * block.packs) return;
    const u32 which = thread >= 8 * block.packs;
    const u32 in_block = thread - which * 8 * block.packs;
    const float* column = &staged[8 * which + in_block % 8][in_block / 8 * ThreadsPerPack];
    use(which, in_block, sum_column(column, block.rows, block.packs * ThreadsPerPack));
  }
};
