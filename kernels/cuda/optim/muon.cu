// Muon's Newton-Schulz iteration, for many matrices in each launch; muon.py lists the launches.
//
// X is kept tall, transposed if need be, and padded with zeros to whole tiles. An iteration is
// A = X^T X, B = b A + c A A and X = a X + X B, where A and B are as wide as the shorter side.
// A block does the one square tile that its job names.
// Defines: those of gemm.cuh, SWEEPERS, and NEWTON_A, _B and _C.
#include "gemm/gemm.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

struct Matrix {
  int value, gradient, velocity;  // offsets in their arenas
  int rows, columns, outputs;     // rows and columns as stored there
  int group, renormalize;
  int tall, square;               // offsets in the scratch for X, and in that for A or B
  int height, width;              // of X
  int first_job;
};

struct Job { int matrix, top, left; };

// Where an element of X lies in the matrix as stored, or -1 in the padding.
DEVICE int stored_index(const Matrix& m, int i, int j) {
  const bool transposed = m.rows < m.columns;
  const int row = transposed ? j : i, column = transposed ? i : j;
  return row < m.rows && column < m.columns ? row * m.columns + column : -1;
}

// Calls visit(stored index, index in X) on this block's tile, along the rows as stored.
template <class Visit> DEVICE void sweep(const Matrix& m, const Job& job, Visit visit) {
#pragma unroll 8
  for (int n = threadIdx.x; n < TILE_M * TILE_N; n += SWEEPERS) {
    const int i = job.top + (m.rows < m.columns ? n % TILE_M : n / TILE_N);
    const int j = job.left + (m.rows < m.columns ? n / TILE_M : n % TILE_N);
    visit(stored_index(m, i, j), m.tall + i * m.width + j);
  }
}

// Applies the momentum, and leaves each tile's sums of squares: of its direction and its values.
extern "C" __global__ void __launch_bounds__(SWEEPERS)
muon_momentum(const Matrix* matrices, const Job* jobs, const Rate* rates, const float* __restrict__ values,
              float* __restrict__ gradients, float* __restrict__ velocities, float2* squares) {
  const Job job = jobs[blockIdx.x];
  const Matrix m = matrices[job.matrix];
  const float momentum = rates[m.group].momentum;
  float of_direction = 0, of_values = 0;
  sweep(m, job, [&](int at, int) {
    if (at < 0) return;
    const float gradient = gradients[m.gradient + at], value = m.renormalize ? values[m.value + at] : 0;
    const float velocity = momentum * velocities[m.velocity + at] + gradient;
    const float direction = gradient + momentum * velocity;
    velocities[m.velocity + at] = velocity, gradients[m.gradient + at] = direction;
    of_direction += direction * direction, of_values += value * value;
  });
  of_direction = block_sum<SWEEPERS>(of_direction), of_values = block_sum<SWEEPERS>(of_values);
  if (threadIdx.x == 0) squares[blockIdx.x] = make_float2(of_direction, of_values);
}

extern "C" __global__ void __launch_bounds__(SWEEPERS)
muon_normalize(const Matrix* matrices, const Job* jobs, const float2* squares, float* __restrict__ values,
               const float* __restrict__ gradients, Working* __restrict__ x) {
  const Job job = jobs[blockIdx.x];
  const Matrix m = matrices[job.matrix];
  float of_direction = 0, of_values = 0;
  for (int i = threadIdx.x; i < m.height / TILE_M * (m.width / TILE_N); i += SWEEPERS)
    of_direction += squares[m.first_job + i].x, of_values += squares[m.first_job + i].y;
  const float to_unit = 1 / (sqrtf(block_sum<SWEEPERS>(of_direction)) + 1e-7f);
  const float to_outputs = sqrtf(m.outputs / block_sum<SWEEPERS>(of_values));
  sweep(m, job, [&](int at, int in_x) {
    store(x + in_x, at < 0 ? 0 : gradients[m.gradient + at] * to_unit);
    if (at >= 0 && m.renormalize) values[m.value + at] *= to_outputs;
  });
}

// Calls finish(row, column, sum) on the job's tile of a b, or of a^T b where A is MN-major.
template <Major A, class Finish>
DEVICE void product(const Job& job, const Working* a, const Working* b, int depth, int width, Finish finish) {
  using Left = Operand<A, TILE_M>;
  using Right = Operand<Major::MN, TILE_N>;
  constexpr int NO_EDGE = 0x7FFFFFFF;
  Sums sums = {};
  multiply<Left, Right>(sums, 0, depth / TILE_K, [&](char* left, char* right, int k) {
    Left::fill(left, a, NO_EDGE, width, Left::K_MAJOR ? job.top : k, Left::K_MAJOR ? k : job.top);
    Right::fill(right, b, NO_EDGE, width, k, job.left);
  });
#pragma unroll
  for (int block = 0; block < WARP_M / 16; ++block)
#pragma unroll
    for (int i = 0; i < WARP_N / 2; ++i)
      finish(job.top + warp_row() + 16 * block + i / 2 % 2 * 8 + threadIdx.x % 32 / 4,
             job.left + warp_column() + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, sums[block][i]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
muon_gram(const Matrix* matrices, const Job* jobs, const Working* __restrict__ x, Working* __restrict__ a) {
  const Job job = jobs[blockIdx.x];
  const Matrix m = matrices[job.matrix];
  product<Major::MN>(job, x + m.tall, x + m.tall, m.height, m.width,
                     [&](int i, int j, float sum) { store(a + m.square + i * m.width + j, sum); });
}

extern "C" __global__ void __launch_bounds__(THREADS)
muon_polynomial(const Matrix* matrices, const Job* jobs, const Working* __restrict__ a, Working* __restrict__ b) {
  const Job job = jobs[blockIdx.x];
  const Matrix m = matrices[job.matrix];
  product<Major::K>(job, a + m.square, a + m.square, m.width, m.width, [&](int i, int j, float sum) {
    const int at = m.square + i * m.width + j;
    store(b + at, NEWTON_B * load(a + at) + NEWTON_C * sum);
  });
}

// Writes the next X, or the gradients where there is none.
extern "C" __global__ void __launch_bounds__(THREADS)
muon_step(const Matrix* matrices, const Job* jobs, const Working* __restrict__ x, const Working* __restrict__ b,
          Working* __restrict__ next, float* __restrict__ gradients) {
  const Job job = jobs[blockIdx.x];
  const Matrix m = matrices[job.matrix];
  product<Major::K>(job, x + m.tall, b + m.square, m.width, m.width, [&](int i, int j, float sum) {
    const int in_x = m.tall + i * m.width + j, at = stored_index(m, i, j);
    const float result = NEWTON_A * load(x + in_x) + sum;
    if (next) store(next + in_x, result);
    else if (at >= 0) gradients[m.gradient + at] = result;
  });
}
