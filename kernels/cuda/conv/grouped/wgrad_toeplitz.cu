// Partial weight and bias gradients of a depthwise convolution, on tensor cores.
//
// Layout: as in wgrad_depthwise.cu.
// Threads: as in toeplitz.cuh. An MMA's M is the pixel of x, its N the pixel of dy, and its K the
// patch. So it accumulates the Toeplitz matrix's gradient, whose diagonals add up to the taps'.
// Defines:
//   HAS_BIAS   whether there is a bias gradient
#include "conv/grouped/toeplitz.cuh"

// The first row pair meets only a patch's top two rows, and the last its bottom two. So those two
// share an MMA, for which the lanes that hold the top rows move their window half a step early.
constexpr int PRODUCTS = ROW_PAIRS - 1;
constexpr int GRADIENTS = TAPS + HAS_BIAS;

using DyRows = BlockStream<TILE_W>;
using Sums = float[PRODUCTS][8][4];  // by row pair and channel
using Window = Pairs[2][2];          // two rows of dy's patches, the older first

// A lane's K is two patches side by side, in a strip and in the one after the next.
template <class Rows> struct Operand {
  u32 at[2];

  DEVICE Operand(const Rows& rows, u32 row, u32 column) {
    UNROLLED for (int i = 0; i < 2; ++i) {
      const u32 pixel = threadIdx.x % 4 / 2 * 4 + 2 * i + column;
      at[i] = rows.own(threadIdx.x % 2, pixel) + row * Rows::COPIES * Rows::COPY_BYTES;
    }
  }

  DEVICE Pairs read(u32 stage, int row, int half_of_k) const {
    const u32 strips = half_of_k * Rows::BYTES / 2;
    return interleave(Rows::pack(at[0] + strips, stage, row),
                      Rows::pack(at[1] + strips, stage, row));
  }
};

template <int Half>
DEVICE void multiply(Sums& sums, const Window& window, const Operand<SourceRows>& x, u32 stage) {
  Pairs source[4];
  UNROLLED for (int i = 0; i < 4; ++i) source[i] = x.read(stage, 2 * Half + i % 2, i / 2);
  FOR_PACK(k) UNROLLED for (int ahead = 0; ahead < 2; ++ahead) {
    const u32 a[] = {source[0].of[k], source[1].of[k], source[2].of[k], source[3].of[k]};
    float(&d)[4] = sums[row_pair(ahead, Half) % PRODUCTS][k];
    mma_m16n8k16<Working::FORMAT>(d, a, window[ahead][0].of[k], window[ahead][1].of[k]);
  }
}

// Adds up the diagonals, and the warps that have the same channels. It reuses the rings' memory.
DEVICE void write_diagonal_sums(const Sums& sums, const Pack& bias, float* workspace, int channels,
                                int log_packs) {
  // For each channel: 8 x 8 taps, with the bias last, and a term from each of a patch's rows.
  constexpr int PITCH = 8 * 8 * 4 + 4;
  float(*terms)[PITCH] = (float(*)[PITCH])dynamic_shared();
  const u32 lane = threadIdx.x % 32, own = threadIdx.x / 32 * 8;
  __syncthreads();
  FOR_PACK(k) {
    UNROLLED for (int row = 0; row < 2 * PRODUCTS; ++row) {
      const float* columns = sums[row / 2][k] + row % 2 * 2;
      const float term = columns[0] + __shfl_down_sync(FULL_MASK, columns[1], 4);
      const u32 tap_h = (row - lane % 4) % 8;
      if (tap_h < 7) terms[own + k][tap_h * 32 + lane] = term;
    }
    if (HAS_BIAS) terms[own + k][7 * 32 + lane] = warp_sum<4>(bias[k]);
  }
  __syncthreads();

  const int width = 8 << log_packs, in_block = threadIdx.x & (width - 1);
  const int channel = blockIdx.x * width + in_block;
  if (channel >= channels) return;
  #pragma unroll 1
  for (int row = threadIdx.x / 8 >> log_packs; row < GRADIENTS; row += THREADS / 8 >> log_packs) {
    const int tap = row < TAPS ? row / AxisW::SIZE * 8 + row % AxisW::SIZE : 7 * 8;
    float total = 0;
    #pragma unroll 1
    for (int k = in_block; k < 8 * SLOTS; k += width) {
      const float4 term = ((const float4*)terms[k])[tap];
      total += term.x + term.y + term.z + term.w;
    }
    workspace[(blockIdx.y * GRADIENTS + row) * channels + channel] = total;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
wgrad_toeplitz(const Working* __restrict__ x, const Working* __restrict__ dy, const Shape shape,
               float* __restrict__ workspace, const Tiling tiling) {
  wait_for_predecessors();
  SourceRows x_stream(x, shape.source, 0);
  DyRows dy_stream(dy, shape.destination, SourceRows::BYTES);
  const auto start = [&](const Strip& strip) {
    const Steps steps(shape, strip);
    steps.start(x_stream, strip, tiling.channel());
    dy_stream.start(strip, tiling.channel(), strip.x, strip.top, strip.bottom);
    return steps.end_of_source - steps.first;
  };
  Prefetcher prefetcher(shape, tiling, start, [&](u32 stage) {
    x_stream.fetch(stage);
    dy_stream.fetch(stage);
  });
  const u32 pixel = threadIdx.x % 32 / 4;
  const Operand x_operand(x_stream, 0, pixel);
  const Operand dy_operand(dy_stream, pixel / 2, pixel % 2);
  Sums sums = {};
  Pack bias = {};

  #pragma unroll 1
  for (int tile = blockIdx.y; tile < tiling.tiles; tile += gridDim.y) {
    const Steps steps(shape, Strip(shape, tiling, tile));
    Window window = {};
    #pragma unroll 1
    for (int step = steps.first; step < steps.end_of_source; ++step) {
      const u32 stage = prefetcher.next();
      const auto replace_oldest = [&] {
        UNROLLED for (int i = 0; i < 2; ++i) window[0][i] = dy_operand.read(stage, 0, i);
      };
      const bool multiplies = !steps.reads_only_padding(step), is_top = threadIdx.x % 32 < 16;
      if (multiplies) multiply<0>(sums, window, x_operand, stage);
      if (is_top) replace_oldest();
      __syncwarp();
      if (multiplies) multiply<1>(sums, window, x_operand, stage);
      if (!is_top) replace_oldest();
      __syncwarp();
      UNROLLED for (int i = 0; i < 2; ++i) {
        const Pairs newest = window[0][i];
        window[0][i] = window[1][i];
        window[1][i] = newest;
        FOR_PACK(k) bias[k] += Working::low(newest.of[k]) + Working::high(newest.of[k]);
      }
    }
  }
  write_diagonal_sums(sums, bias, workspace, shape.destination.c, tiling.log_packs);
}
