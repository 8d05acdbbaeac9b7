// The first stage of a per-channel reduction. partials.cuh has the second.
#pragma once
#include "common/numbers.cuh"

// Two running sums for each channel: of values, and of those values times a factor.
//
// blockIdx.x selects `BlockPacks` packs of channels. Threads take those in turn, `ThreadsPerPack`
// to a pack, of which the first is counted. Threads left over at the end of the block are ignored.
template <int PaddedChannels, int Threads, int BlockPacks, int ThreadsPerPack = 1>
struct PartialSums {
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

  // Reduces over the block, and writes its row of `partials` (gridDim.y x 2 x PaddedChannels).
  DEVICE void write(float* partials) const {
    reduce([&](int which, int in_block, float total) {
      const int channel = blockIdx.x * BlockPacks * 8 + in_block;
      if (channel >= PaddedChannels) return;
      partials[(blockIdx.y * 2 + which) * PaddedChannels + channel] = total;
    });
  }

  // Reduces over the block, and gives this thread the totals of the pack that starts at `channel`.
  DEVICE void all_reduce(int channel) {
    __shared__ float totals[16][32 + 4];  // padded as below
    reduce([&](int which, int in_block, float total) {
      totals[8 * which + in_block % 8][in_block / 8] = total;
    });
    __syncthreads();
    FOR_PACK(k) {
      sum[k] = totals[k][channel / 8 % BlockPacks];
      dot[k] = totals[8 + k][channel / 8 % BlockPacks];
    }
  }

  // One thread adds up each of the two sums of each channel, and passes it to `use`.
  template <class Use> DEVICE void reduce(Use use) const {
    // With 4 floats of padding a row, 8 channels x 4 packs fall in 32 different banks.
    __shared__ float staged[16][Threads + 4];
    FOR_PACK(k) {
      staged[k][threadIdx.x] = sum[k];
      staged[8 + k][threadIdx.x] = dot[k];
    }
    __syncthreads();

    static_assert(16 * BlockPacks <= Threads);
    const int which = threadIdx.x / (8 * BlockPacks);
    const int in_block = threadIdx.x % (8 * BlockPacks);
    if (which > 1) return;
    float total = 0;
    #pragma unroll 16
    for (int row = 0; row < Threads / (BlockPacks * ThreadsPerPack); ++row) {
      const int thread = (row * BlockPacks + in_block / 8) * ThreadsPerPack;
      total += staged[8 * which + in_block % 8][thread];
    }
    use(which, in_block, total);
  }
};
