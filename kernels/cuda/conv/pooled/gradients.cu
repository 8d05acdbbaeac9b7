// The dgrad and the wgrad of a 1 x 1 convolution, whose dy is unpooled into shared memory and never
// stored; see ops.PooledGradients.
//
// Layout: as in fprop.cu. `g`, `y` and `argmax` have the pooled shape. A tile is 16 of
// unpooling.cuh's cells, with the first pixels of all of them first. Each block has a matrix in
// `partials` and then, if `has_bias`, a row, as wgrad_reduce.cu expects.
// Threads: blocks are persistent. To unpool, a thread takes a pack of one cell. In dgrad a warp has
// 16 pixels of half of the inputs, and in wgrad 16 outputs.
// Defines: only those of the headers.
#include "conv/pooled/common.cuh"
#include "elementwise/unpooling.cuh"

constexpr int CELLS = 16, PIXELS = CELLS * CELL_PIXELS, THREADS = CELLS * TILE_OUT / 8;
constexpr int ROW_CHUNKS = TILE_IN / 8, X_PASSES = PIXELS * ROW_CHUNKS / THREADS;
using X = Swizzled<Working, PIXELS, TILE_IN>;
using Dy = Swizzled<Working, PIXELS, TILE_OUT>;
constexpr int X_TILE = Weights::BYTES, DY_TILE = X_TILE + X::BYTES;  // in shared memory
constexpr float SCALE = SELECTED_SCALE<Working>;  // that dy lacks in shared memory
static_assert(CELL == 2);

// The pixel of x for a row of a tile.
DEVICE PoolTap pixel_of_row(u32 first_cell, u32 row, u32 cells) {
  const u32 cell = first_cell + row % CELLS;
  const PoolTap pixel = pixel_of(cell, row / CELLS);
  return {pixel.index, 0, pixel.valid && cell < cells};
}

// What a thread loads of a tile. It waits in registers while the tile before is multiplied.
struct TileInputs {
  uint4 g[CANDIDATES], y[CANDIDATES], x[X_PASSES];
  ArgmaxPack<u8> argmax[CANDIDATES];

  static DEVICE u32 cell() { return threadIdx.x / (TILE_OUT / 8); }
  static DEVICE u32 channel() { return threadIdx.x % (TILE_OUT / 8) * 8; }
  static DEVICE u32 x_row(int pass) { return (pass * THREADS + threadIdx.x) / ROW_CHUNKS; }
  static DEVICE u32 x_column() { return threadIdx.x % ROW_CHUNKS * 8; }

  DEVICE void store(u32 first_cell) const {
    u32 sums[CELL_PIXELS][4] = {};
    UNROLLED for (int window = 0; window < CANDIDATES; ++window) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        // Where the ReLU gave a zero, the indices are changed to match no tap.
        u32 indices = index_pair(argmax[window], i);
        if (RECTIFIES) indices ^= equal_pairs((&y[window].x)[i], 0);
        UNROLLED for (int p = 0; p < CELL_PIXELS; ++p) {
          const PoolTap link = output_of((first_cell + cell()) % IMAGE_CELLS, p, window);
          if (link.valid) add_selected<Working>(sums[p][i], (&g[window].x)[i], indices, link.tap);
        }
      }
    }
    UNROLLED for (int p = 0; p < CELL_PIXELS; ++p) {
      const uint4 pack = make_uint4(sums[p][0], sums[p][1], sums[p][2], sums[p][3]);
      *(uint4*)(dynamic_shared() + DY_TILE + Dy::offset(p * CELLS + cell(), channel())) = pack;
    }
    UNROLLED for (int pass = 0; pass < X_PASSES; ++pass) {
      *(uint4*)(dynamic_shared() + X_TILE + X::offset(x_row(pass), x_column())) = x[pass];
    }
  }
};

// A lane's part of a row of dx: a pair of channels for each 8 columns of its warp.
struct alignas(TILE_IN / 4) Pairs {
  u32 words[TILE_IN / 16];
};

// With `x_is_rectified`, dx goes on through the ReLU that gave x.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
gradients_pooled(const Working* __restrict__ g, const Working* __restrict__ y,
                 const u8* __restrict__ argmax, const Working* __restrict__ x,
                 const Working* __restrict__ weights, Working* __restrict__ dx,
                 float* __restrict__ partials, u32 cells, int has_bias, int x_is_rectified) {
  wait_for_predecessors();
  __builtin_assume(threadIdx.x < THREADS);
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  TileInputs next;
  const auto fetch = [&](u32 first_cell) {
    const u32 cell = first_cell + next.cell();
    const bool exists = cell < cells && next.channel() < OUT_C;
    UNROLLED for (int window = 0; window < CANDIDATES; ++window) {
      const u32 own = output_of(cell % IMAGE_CELLS, 0, window).index;
      const u32 pixel = cell / IMAGE_CELLS * OUTPUT_PIXELS + own;
      next.g[window] = load_chunk<OUT_C>(g, pixel, next.channel(), exists);
      next.y[window] = load_chunk<OUT_C>(y, pixel, next.channel(), exists && RECTIFIES);
      next.argmax[window] = load_argmax(argmax + (exists ? pixel * OUT_C + next.channel() : 0));
    }
    UNROLLED for (int pass = 0; pass < X_PASSES; ++pass) {
      const PoolTap pixel = pixel_of_row(first_cell, next.x_row(pass), cells);
      next.x[pass] = load_chunk<IN_C>(x, pixel.index, next.x_column(), pixel.valid);
    }
  };
  fetch(blockIdx.x * CELLS);

  // The rows are put in the order that makes a lane's channels of dx consecutive.
  constexpr int WARP_INPUTS = TILE_IN / 2, LANE_INPUTS = WARP_INPUTS / 4;
  UNROLLED for (int i = 0; i < TILE_IN / CELLS; ++i) {
    const u32 row = i * CELLS + next.cell(), own = row % WARP_INPUTS;
    const u32 input = row - own + own % 8 / 2 * LANE_INPUTS + own / 8 * 2 + own % 2;
    *(uint4*)(dynamic_shared() + Weights::offset(row, next.channel())) =
        load_chunk<OUT_C>(weights, input, next.channel(), input < IN_C);
  }

  float d_weights[TILE_IN / 16][8] = {}, d_bias[4] = {};
  #pragma unroll 1
  for (u32 first_cell = blockIdx.x * CELLS; first_cell < cells; first_cell += gridDim.x * CELLS) {
    next.store(first_cell);
    fetch(first_cell + gridDim.x * CELLS);
    __syncthreads();

    u32 a[4], b[4];
    UNROLLED for (int k = 0; k < PIXELS; k += 16) {
      load_operand<Dy, true, true>(b, DY_TILE, k, 16 * warp);
      UNROLLED for (int m = 0; m < TILE_IN / 16; ++m) {
        load_operand<X, false, true>(a, X_TILE, k, 16 * m);
        multiply(d_weights[m], a, b);
      }
      mma(d_bias, {b[0], b[2], b[1], b[3]}, Working::TWO_ONES, Working::TWO_ONES);  // dy^T 1
    }
    const u32 m0 = warp % 4 * 16, n0 = warp / 4 * WARP_INPUTS;
    float acc[WARP_INPUTS / 16][8] = {};
    UNROLLED for (int k = 0; k < TILE_OUT; k += 16) {
      load_operand<Dy, true, false>(a, DY_TILE, m0, k);
      UNROLLED for (int n = 0; n < WARP_INPUTS / 16; ++n) {
        load_operand<Weights, false, false>(b, 0, n0 + 16 * n, k);
        multiply(acc[n], a, b);
      }
    }
    __syncthreads();

    UNROLLED for (int half = 0; half < 2; ++half) {
      const PoolTap pixel = pixel_of_row(first_cell, m0 + 8 * half + lane / 4, cells);
      const u32 channel = n0 + lane % 4 * LANE_INPUTS, at = pixel.index * IN_C + channel;
      if (!pixel.valid || channel >= IN_C) continue;
      Pairs result, activated = x_is_rectified ? *(const Pairs*)(x + at) : Pairs{};
      UNROLLED for (int j = 0; j < TILE_IN / 16; ++j) {
        const auto factor = [&](float input) { return !x_is_rectified || input > 0 ? SCALE : 0; };
        const float* const values = &acc[j / 2][j % 2 * 4 + 2 * half];
        const u32 pair = activated.words[j];
        result.words[j] = round_pair<Working::FORMAT>(values[0] * factor(Working::low(pair)),
                                                      values[1] * factor(Working::high(pair)));
      }
      *(Pairs*)(dx + at) = result;
    }
  }

  float* const matrix = partials + blockIdx.x * (IN_C + has_bias) * OUT_C;
  UNROLLED for (int i = 0; i < TILE_IN / 4; ++i) {
    const u32 row = i / 4 * 16 + i % 2 * 8 + lane / 4;
    const u32 column = 16 * warp + i / 2 % 2 * 8 + lane % 4 * 2;
    const float* const pair = &d_weights[i / 4][i % 4 * 2];
    if (row >= IN_C || column >= OUT_C) continue;
    store_pair(matrix + (row * OUT_C + column), pair[0] * SCALE, pair[1] * SCALE);
  }
  const u32 column = 16 * warp + lane % 2 * 8 + lane / 4;
  if (has_bias && lane % 4 < 2 && column < OUT_C) {
    matrix[IN_C * OUT_C + column] = (lane % 2 ? d_bias[2] : d_bias[0]) * SCALE;
  }
}
