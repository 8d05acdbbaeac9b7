// Muon's Newton-Schulz orthogonalisation, batched over all matrices; muon.py lists the launches.
// An iteration is A = X^T X, B = b A + c A A, and X = a X + X B.
//
// Layout: X is the update's direction, transposed if need be so that it is at least as tall as it
// is wide, and padded with zeros to whole tiles. A and B are square, with the width of X.
// Threads: a block for each entry of `tiles`, which names one square tile of one matrix. The two
// GEMM kernels are mapped as in gemm.cuh, and the others have a thread for each pack of the tile.
// Defines:
//   NEWTON_A, NEWTON_B, NEWTON_C   the coefficients a, b and c
//   ELEMENTWISE_THREADS            threads in a block of the two kernels that have no GEMM
//   STAGED_WIDTH                   floats in a padded row of the epilogue's tile in shared memory
#include "common/records.cuh"
#include "common/reduce.cuh"
#include "gemm/gemm.cuh"

struct Matrix {
  int value, gradient, velocity;  // offsets in their arenas
  int rows, columns;              // the shape there, with padding
  int outputs;                    // the columns, without padding
  int group;
  int x_offset, square_offset;    // in the workspace for X, and in those for A and B
  int height, width;              // the shape of X
  int first_tile;                 // of X, in `tiles`

  DEVICE bool transposed() const { return rows < columns; }
};

struct MatrixTile {
  int matrix, m0, n0;
};

// The pack of the parameter that a thread of the element-wise kernels takes.
struct ParameterPack {
  static_assert(TILE_M == TILE_N && TILE_M * TILE_N == 8 * ELEMENTWISE_THREADS);
  bool valid;  // false in the padding of X
  int in_parameter, in_x;

  DEVICE ParameterPack(const Matrix& m, const MatrixTile& tile) {
    const int row = (m.transposed() ? tile.n0 : tile.m0) + threadIdx.x / (TILE_N / 8);
    const int column = (m.transposed() ? tile.m0 : tile.n0) + threadIdx.x % (TILE_N / 8) * 8;
    valid = row < m.rows && column < m.columns;
    in_parameter = row * m.columns + column;
    in_x = m.x_offset + (m.transposed() ? column * m.width + row : row * m.width + column);
  }
};

// Replaces each gradient by its Nesterov direction. Writes two sums of squares for each tile: of
// the direction, and of the parameter's values.
extern "C" __global__ void __launch_bounds__(ELEMENTWISE_THREADS)
muon_momentum(const Matrix* matrices, const MatrixTile* tiles, const LossScale* loss_scale,
              const Rate* rates, const float* __restrict__ values, float* __restrict__ gradients,
              float* __restrict__ velocities, float* squares) {
  wait_for_predecessors();
  const MatrixTile tile = tiles[blockIdx.x];
  const Matrix m = matrices[tile.matrix];
  const ParameterPack pack(m, tile);
  const Rate rate = rates[m.group];
  float2 sums = {};
  if (pack.valid) {
    Pack direction = load_pack(gradients + m.gradient + pack.in_parameter);
    Pack velocity = load_pack(velocities + m.velocity + pack.in_parameter);
    const Pack value = rate.renormalize ? load_pack(values + m.value + pack.in_parameter) : Pack{};
    FOR_PACK(k) {
      velocity[k] = rate.momentum * velocity[k] + direction[k];
      direction[k] += rate.momentum * velocity[k];
      sums.x += direction[k] * direction[k];
      sums.y += value[k] * value[k];
    }
    store_pack(gradients + m.gradient + pack.in_parameter, direction);
    if (!step_is_skipped(loss_scale)) {
      store_pack(velocities + m.velocity + pack.in_parameter, velocity);
    }
  }
  // Even threads reduce the first sum, and odd threads the second.
  const bool odd = threadIdx.x % 2;
  const float sum = (odd ? sums.y : sums.x) + __shfl_xor_sync(FULL_MASK, odd ? sums.x : sums.y, 1);
  const float total = block_sum<ELEMENTWISE_THREADS, 2>(sum);
  if (threadIdx.x < 2) squares[2 * blockIdx.x + threadIdx.x] = total;
}

// X = the direction over its Frobenius norm. Also renormalises the values, if that is due.
extern "C" __global__ void __launch_bounds__(ELEMENTWISE_THREADS)
muon_normalize(const Matrix* matrices, const MatrixTile* tiles, const LossScale* loss_scale,
               const Rate* rates, const float* squares, float* __restrict__ values,
               const float* __restrict__ gradients, Working* __restrict__ x) {
  wait_for_predecessors();
  const MatrixTile tile = tiles[blockIdx.x];
  const Matrix m = matrices[tile.matrix];
  const ParameterPack pack(m, tile);
  const bool renormalizes =
      pack.valid && rates[m.group].renormalize && !step_is_skipped(loss_scale);
  Pack direction = pack.valid ? load_pack(gradients + m.gradient + pack.in_parameter) : Pack{};
  Pack value = renormalizes ? load_pack(values + m.value + pack.in_parameter) : Pack{};

  float sum = 0;
  #pragma unroll 1
  for (u32 i = threadIdx.x; i < u32(m.height * m.width) / (TILE_M * TILE_N) * 2;
       i += ELEMENTWISE_THREADS) {
    sum += squares[2 * m.first_tile + i];
  }
  sum = block_sum<ELEMENTWISE_THREADS, 2>(sum);
  const float x_scale = __fdividef(1, sqrtf(__shfl_sync(FULL_MASK, sum, 0)) + 1e-7f);
  const float value_scale = rsqrtf(__fdividef(__shfl_sync(FULL_MASK, sum, 1), m.outputs));
  FOR_PACK(k) {
    direction[k] *= x_scale;
    value[k] *= value_scale;
  }
  if (renormalizes) store_pack(values + m.value + pack.in_parameter, value);
  if (m.transposed()) {
    FOR_PACK(k) store(x + pack.in_x + k * m.width, direction[k]);
  } else {
    store_pack(x + pack.in_x, direction);
  }
}

// Computes one tile of a b, or of a^T b if `A` is MN-major. Both have rows of `width` elements.
// The result goes through shared memory, so that epilogue(row, column, values) gets whole packs.
template <Major A, class Epilogue>
DEVICE void gemm_tile(const MatrixTile& tile, const Working* a, const Working* b, int k, int width,
                      Epilogue epilogue) {
  using ATile = OperandTile<A, TILE_M>;
  using BTile = OperandTile<Major::MN, TILE_N>;
  Accumulators acc = {};
  gemm_main_loop<ATile, BTile>(acc, 0, k / TILE_K, [&](ATile& a_tile, BTile& b_tile, int k0) {
    const int top = ATile::K_MAJOR ? tile.m0 : k0;
    const int left = ATile::K_MAJOR ? k0 : tile.m0;
    const auto always = [](int, int) { return true; };  // the matrices are padded to whole tiles
    a_tile.copy_rows(a + a_tile.offset_in(width, top, left), width, always);
    b_tile.copy_rows(b + b_tile.offset_in(width, k0, tile.n0), width, always);
  });

  const auto staged = (float (*)[STAGED_WIDTH])dynamic_shared();
  UNROLLED for (int block = 0; block < WARP_M / 16; ++block) {
    UNROLLED for (int i = 0; i < WARP_N / 4; ++i) {
      const u32 row = warp_m0() + 16 * block + i % 2 * 8 + threadIdx.x % 32 / 4;
      const u32 column = warp_n0() + i / 2 * 8 + threadIdx.x % 4 * 2;
      store_pair(&staged[row][column], acc[block][2 * i], acc[block][2 * i + 1]);
    }
  }
  __syncthreads();
  #pragma unroll 1
  for (u32 row = threadIdx.x / (TILE_N / 8); row < TILE_M; row += THREADS / (TILE_N / 8)) {
    const u32 column = threadIdx.x % (TILE_N / 8) * 8;
    epilogue(tile.m0 + row, tile.n0 + column, load_pack(&staged[row][column]));
  }
}

// A = X^T X. Or, given A in place of X, B = b A + c A^T A, since A is symmetric.
extern "C" __global__ void __launch_bounds__(THREADS)
muon_gram(const Matrix* matrices, const MatrixTile* tiles, const Working* __restrict__ inputs,
          Working* __restrict__ outputs, int polynomial) {
  wait_for_predecessors();
  const MatrixTile tile = tiles[blockIdx.x];
  const Matrix m = matrices[tile.matrix];
  const Working* input = inputs + (polynomial ? m.square_offset : m.x_offset);
  const auto epilogue = [&](int i, int j, Pack values) {
    if (polynomial) {
      const Pack a = load_pack(input + i * m.width + j);
      FOR_PACK(k) values[k] = NEWTON_B * a[k] + NEWTON_C * values[k];
    }
    store_pack(outputs + m.square_offset + i * m.width + j, values);
  };
  gemm_tile<Major::MN>(tile, input, input, polynomial ? m.width : m.height, m.width, epilogue);
}

// next_x = a X + X B. In the last iteration `next_x` is null, and the result replaces the gradient.
extern "C" __global__ void __launch_bounds__(THREADS)
muon_step(const Matrix* matrices, const MatrixTile* tiles, const Working* __restrict__ x,
          const Working* __restrict__ b, Working* __restrict__ next_x,
          float* __restrict__ gradients) {
  wait_for_predecessors();
  const MatrixTile tile = tiles[blockIdx.x];
  const Matrix m = matrices[tile.matrix];
  const auto epilogue = [&](int i, int j, Pack values) {
    const int in_x = m.x_offset + i * m.width + j;
    const Pack old = load_pack(x + in_x);
    FOR_PACK(k) values[k] += NEWTON_A * old[k];
    float* const gradient = gradients + m.gradient;
    if (next_x) {
      store_pack(next_x + in_x, values);
    } else if (!m.transposed()) {
      if (i < m.rows && j < m.columns) store_pack(gradient + i * m.columns + j, values);
    } else if (i < m.columns) {
      FOR_PACK(k) {
        if (j + k < m.rows) gradient[(j + k) * m.columns + i] = values[k];
      }
    }
  };
  gemm_tile<Major::K>(tile, x + m.x_offset, b + m.square_offset, m.width, m.width, epilogue);
}
