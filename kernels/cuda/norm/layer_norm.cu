// Layer norm over each pixel's channels, and its gradient. Each reads its inputs once: a row stays
// in registers while its mean, and then its variance about that mean, are summed.
//
// Layout: rows x padded channels, one row for each pixel. `partials` is as in partials.cuh, with
// the sums of dy and of dy * z from each block.
// Threads: ROW_THREADS threads share a row, and take its packs in turn. They are a part of a warp,
// or the whole block for very wide rows. Blocks walk the rows with a grid stride.
// Defines:
//   CHANNELS                                          without padding
//   ROW_THREADS                                       a power of two up to 32, or THREADS
//   THREADS                                           threads in a block
//   X_TYPE, Y_TYPE, GAMMA_TYPE, BETA_TYPE, DX_TYPE    element types; dy has y's
//   PARTIALS_TYPE                                     Absent if gamma and beta need no gradient
#include "common/reduce.cuh"

constexpr int PACKS = ceil_div(CHANNELS, 8);
constexpr int THREAD_PACKS = ceil_div(PACKS, ROW_THREADS);
constexpr int BLOCK_ROWS = THREADS / ROW_THREADS;

#define FOR_THREAD_PACKS(i) UNROLLED for (int i = 0; i < THREAD_PACKS; ++i)

DEVICE int first_channel(int i) { return 8 * (i * ROW_THREADS + threadIdx.x % ROW_THREADS); }

// Whether element k of this thread's pack i is a channel, rather than padding or past the row.
DEVICE bool is_channel(int i, int k = 0) {
  return 8 * (i + 1) * ROW_THREADS <= CHANNELS || first_channel(i) + k < CHANNELS;
}

DEVICE float row_mean(float value) {
  if constexpr (ROW_THREADS > 32) {
    value = block_sum<THREADS>(value);
  } else {
    UNROLLED for (int distance = 1; distance < ROW_THREADS; distance *= 2) {
      value += __shfl_xor_sync(FULL_MASK, value, distance);
    }
  }
  return value * (1.0f / CHANNELS);
}

// This thread's part of a row. Elements that are not channels hold zeros.
struct Fragment {
  Pack packs[THREAD_PACKS];

  template <class T> DEVICE void load_row(const T* rows, int row) {
    FOR_THREAD_PACKS(i) {
      packs[i] = is_channel(i) ? load_pack(rows + row * 8 * PACKS + first_channel(i)) : Pack{};
    }
  }

  template <class T> DEVICE void store_row(T* rows, int row) const {
    FOR_THREAD_PACKS(i) {
      if (is_channel(i)) store_pack(rows + row * 8 * PACKS + first_channel(i), packs[i]);
    }
  }

  // Turns x into z = (x - mean) * inverse_std, and returns inverse_std.
  DEVICE float standardize(float epsilon) {
    float sum = 0, squares = 0;
    FOR_THREAD_PACKS(i) FOR_PACK(k) sum += packs[i][k];
    const float mean = row_mean(sum);
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      packs[i][k] = is_channel(i, k) ? packs[i][k] - mean : 0;
      squares += packs[i][k] * packs[i][k];
    }
    const float inverse_std = rsqrtf(row_mean(squares) + epsilon);
    FOR_THREAD_PACKS(i) FOR_PACK(k) packs[i][k] *= inverse_std;
    return inverse_std;
  }
};

// All of a block's threads run every iteration, since they take part in the sums. Those whose row
// is past the end load the last row, and store nothing.
#define FOR_BLOCK_ROWS(first) \
  for (int first = blockIdx.x * BLOCK_ROWS; first < rows; first += gridDim.x * BLOCK_ROWS)

extern "C" __global__ void __launch_bounds__(THREADS)
layer_norm(const X_TYPE* __restrict__ xs, const GAMMA_TYPE* __restrict__ gammas,
           const BETA_TYPE* __restrict__ betas, Y_TYPE* __restrict__ ys, int rows, float epsilon) {
  Fragment gamma, beta, z;
  gamma.load_row(gammas, 0);
  beta.load_row(betas, 0);
  FOR_BLOCK_ROWS(first) {
    const int row = first + threadIdx.x / ROW_THREADS;
    z.load_row(xs, min(row, rows - 1));
    z.standardize(epsilon);
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      const float scale = given<GAMMA_TYPE> ? gamma.packs[i][k] : 1;
      z.packs[i][k] = is_channel(i, k) ? z.packs[i][k] * scale + beta.packs[i][k] : 0;
    }
    if (row < rows) z.store_row(ys, row);
  }
}

// With dz = dy * gamma: dx = (dz - mean(dz) - z * mean(dz * z)) * inverse_std.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
layer_norm_gradient(const X_TYPE* __restrict__ xs, const GAMMA_TYPE* __restrict__ gammas,
                    const Y_TYPE* __restrict__ dys, DX_TYPE* __restrict__ dxs,
                    PARTIALS_TYPE* __restrict__ partials, int rows, float epsilon) {
  Fragment gamma, z, g, d_beta = {}, d_gamma = {};
  gamma.load_row(gammas, 0);
  FOR_BLOCK_ROWS(first) {
    const int row = first + threadIdx.x / ROW_THREADS;
    z.load_row(xs, min(row, rows - 1));
    g.load_row(dys, min(row, rows - 1));
    const float inverse_std = z.standardize(epsilon);
    float sum = 0, dot = 0;
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      const float dy = row < rows ? g.packs[i][k] : 0;
      d_beta.packs[i][k] += dy;
      d_gamma.packs[i][k] += dy * z.packs[i][k];
      g.packs[i][k] = given<GAMMA_TYPE> ? dy * gamma.packs[i][k] : dy;
      sum += g.packs[i][k];
      dot += g.packs[i][k] * z.packs[i][k];
    }
    const float mean = row_mean(sum), projection = row_mean(dot);
    FOR_THREAD_PACKS(i) FOR_PACK(k) {
      const float dx = (g.packs[i][k] - mean - z.packs[i][k] * projection) * inverse_std;
      g.packs[i][k] = is_channel(i, k) ? dx : 0;
    }
    if (row < rows) g.store_row(dxs, row);
  }

  if constexpr (given<PARTIALS_TYPE>) {
    constexpr int WAYS = BLOCK_ROWS > 1 ? ROW_THREADS : 1;
    if (BLOCK_ROWS > 1) FOR_THREAD_PACKS(i) FOR_PACK(k) {
      d_beta.packs[i][k] = block_sum<THREADS, WAYS>(d_beta.packs[i][k]);
      d_gamma.packs[i][k] = block_sum<THREADS, WAYS>(d_gamma.packs[i][k]);
    }
    if (threadIdx.x >= ROW_THREADS) return;
    d_beta.store_row(partials, 2 * blockIdx.x);
    d_gamma.store_row(partials, 2 * blockIdx.x + 1);
  }
}
