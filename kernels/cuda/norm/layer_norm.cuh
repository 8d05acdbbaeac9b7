// What layer norm and its gradient share. Each reads its inputs once: a row stays in registers
// while its mean, and then its variance about that mean, are summed.
//
// Layout: rows x padded channels, one row for each pixel.
// Threads: `row_threads` threads share a row, and take its packs in turn. They are a part of a
// warp, or the whole block for very wide rows. Blocks walk the rows with a grid stride. The sizes
// are arguments, so that all the stages of a ConvNeXt share one compiled kernel.
// Defines:
//   THREAD_PACKS   the most packs of a row that one thread takes
//   EVEN           whether every thread has that many, and none of them holds padding
//   WIDE           whether a row takes the whole block; otherwise it takes a power of two up to 32
//   THREADS        threads in a block
#pragma once
#include "common/partial_sums.cuh"
#include "common/reduce.cuh"

#define FOR_THREAD_PACKS(i) UNROLLED for (int i = 0; i < THREAD_PACKS; ++i)

// How a block's threads divide its rows.
struct RowLayout {
  const u32 channels, row_threads;
  const u32 padded_channels = (channels + 7) / 8 * 8;
  const u32 block_rows = THREADS >> (__ffs(row_threads) - 1);
  const u32 row_in_block = threadIdx.x >> (__ffs(row_threads) - 1);
  const float inverse_channels = 1.0f / channels;

  DEVICE u32 first_channel(int i) const {
    return 8 * (i * row_threads + (threadIdx.x & (row_threads - 1)));
  }

  DEVICE u32 offset(u32 row, int i) const { return row * padded_channels + first_channel(i); }

  // Whether element k of this thread's pack i is a channel, rather than padding or past the row.
  DEVICE bool is_channel(int i, int k = 0) const { return EVEN || first_channel(i) + k < channels; }

  DEVICE float row_mean(float value) const {
    if constexpr (WIDE) {
      value = block_sum<THREADS>(value);
    } else {
      UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
        const float other = __shfl_xor_sync(FULL_MASK, value, distance);
        if (distance < row_threads) value += other;
      }
    }
    return value * inverse_channels;
  }
};

// Reads this thread's part of its rows in turn. Few blocks fit on an SM, so to keep the memory busy
// it holds the next row in registers, and has the one after that on its way to L2.
template <class T> struct RowReader {
  const RowLayout& layout;
  const T* const tensor;
  const int rows, stride = gridDim.x * layout.block_rows;
  StoredPack<T> next[THREAD_PACKS] = {};

  DEVICE RowReader(const RowLayout& layout, const T* tensor, int rows)
      : layout(layout), tensor(tensor), rows(rows) {
    fetch(blockIdx.x * layout.block_rows + layout.row_in_block);
  }

  DEVICE void fetch(int row) {
    FOR_THREAD_PACKS(i) {
      if (!given<T> || row >= rows || !layout.is_channel(i)) continue;
      next[i] = StoredPack<T>::load(tensor + layout.offset(row, i));
      if (row + stride < rows) prefetch_l2(tensor + layout.offset(row + stride, i));
    }
  }

  DEVICE void read(Pack (&packs)[THREAD_PACKS], int row) {
    FOR_THREAD_PACKS(i) packs[i] = next[i].values();
    fetch(row + stride);
  }
};

// This thread's part of a row. Elements that are not channels hold zeros.
struct Fragment {
  const RowLayout& layout;
  Pack packs[THREAD_PACKS] = {};

  template <class T> DEVICE void load(const T* row) {
    FOR_THREAD_PACKS(i) {
      packs[i] = layout.is_channel(i) ? load_pack(row + layout.first_channel(i)) : Pack{};
    }
  }

  template <class T> DEVICE void store_row(T* rows, int row) const {
    FOR_THREAD_PACKS(i) {
      if (layout.is_channel(i)) store_pack(rows + layout.offset(row, i), packs[i]);
    }
  }

  // Adds up the fragments of all the block's rows, and stores the totals as one row.
  DEVICE void store_block_sum(float* totals) const {
    if constexpr (WIDE) {
      store_row(totals, 0);
    } else {
      // With 4 floats of padding a row, 8 channels x 4 packs fall in 32 different banks.
      __shared__ float staged[THREAD_PACKS][8][THREADS + 4];
      FOR_THREAD_PACKS(i) FOR_PACK(k) staged[i][k][threadIdx.x] = packs[i][k];
      __syncthreads();
      const u32 threads = layout.row_threads;
      #pragma unroll 1
      for (u32 c = threadIdx.x; c < layout.padded_channels; c += THREADS) {
        const float* column = &staged[c / 8 / threads][c % 8][c / 8 % threads];
        totals[c] = sum_column(column, layout.block_rows, threads);
      }
      __syncthreads();  // the next call reuses `staged`
    }
  }

  // Turns x into z = (x - mean) * inverse_std, and returns inverse_std.
  DEVICE float standardize(float epsilon) {
    float sum = 0, squares = 0;
    FOR_THREAD_PACKS(i) FOR_PACK(k) sum += packs[i][k];
    const float mean = layout.row_mean(sum);
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      packs[i][k] = layout.is_channel(i, k) ? packs[i][k] - mean : 0;
      squares += packs[i][k] * packs[i][k];
    }
    const float inverse_std = rsqrtf(layout.row_mean(squares) + epsilon);
    FOR_THREAD_PACKS(i) FOR_PACK(k) packs[i][k] *= inverse_std;
    return inverse_std;
  }
};

// All of a block's threads run every iteration, since they take part in the sums. Those whose row
// is past the end get their previous row again, or zeros, and store nothing.
#define FOR_BLOCK_ROWS(first) \
  _Pragma("unroll 1") for (int first = blockIdx.x * layout.block_rows; first < rows; \
                           first += gridDim.x * layout.block_rows)
