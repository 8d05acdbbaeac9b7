// y = function(max_pool(x weights) + bias), for a 1 x 1 filter; see ops.PooledConv.
//
// Each tap of the pooling is a GEMM of its own. That multiplies most pixels more than once, but a
// thread then meets all of a window's values in the same accumulator, and nothing is staged.
//
// Layout: images are N x H x W x padded channels, and weights are inputs x outputs. Shared memory
// holds the weights, and then 16 rows of x for each tap.
// Threads: a block takes 16 pixels of y, and each of its warps 32 of their channels.
// Defines: only those of the headers.
#include "conv/pooled/common.cuh"

constexpr int THREADS = TILE_OUT, PIXELS = 16, WINDOWS = Weights::BYTES;
using Windows = Swizzled<Working, PIXELS, TILE_IN>;  // one tap of them

extern "C" __global__ void __launch_bounds__(THREADS, TILE_IN == 32 ? 5 : 4)
fprop_pooled(const Working* __restrict__ x, const Working* __restrict__ weights,
             const float* __restrict__ bias, Working* __restrict__ y, u8* __restrict__ argmax,
             u32 pixels) {
  wait_for_predecessors();
  __builtin_assume(threadIdx.x < THREADS);

  // A tap outside the image repeats the first one inside, so it is never a new maximum after that.
  const u32 row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
  const u32 own_pixel = min(blockIdx.x * PIXELS + row, pixels - 1);
  const u32 image = own_pixel / OUTPUT_PIXELS, window = own_pixel % OUTPUT_PIXELS;
  const PoolTap first = input_of(window, first_valid_tap(window));
  uint4 taps[TAPS], chunks[TILE_IN / 8];
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    const PoolTap input = input_of(window, tap);
    const u32 pixel = image * INPUT_PIXELS + (input.valid ? input : first).index;
    taps[tap] = load_chunk<IN_C>(x, pixel, column, true);
  }
  const u32 top = row % 8, left = row / 8 * 64 + column;
  UNROLLED for (int i = 0; i < TILE_IN / 8; ++i) {
    chunks[i] = load_chunk<OUT_C>(weights, 8 * i + top, left, 8 * i + top < IN_C);
  }
  // A lane accumulates a pair of every 8 columns, so a pack's pairs are spread out likewise.
  const u32 first_pair = Weights::offset(top, left / 32 * 32) + left % 32 / 2;
  UNROLLED for (int i = 0; i < TILE_IN / 2; ++i) {
    char* const to = Weights::address(first_pair, Weights::offset(i / 4 * 8, i % 4 * 8));
    *(u32*)to = (&chunks[i / 4].x)[i % 4];
  }
  char* const own_chunk = dynamic_shared() + WINDOWS + Windows::offset(row, column);
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    if (column < TILE_IN) *(uint4*)(own_chunk + tap * Windows::BYTES) = taps[tap];
  }
  __syncthreads();

  const u32 n0 = threadIdx.x / 32 * 32, channel = n0 + threadIdx.x % 4 * 8;
  u32 b[TILE_IN / 16][2][4];
  UNROLLED for (int i = 0; i < TILE_IN / 8; ++i) {
    load_operand<Weights, true, true>(b[i / 2][i % 2], 0, i / 2 * 16, n0 + i % 2 * 16);
  }
  const Pack shift = bias && channel < OUT_C ? load_pack(bias + channel) : Pack{};
  Pack best[2];
  u32 selected[2][8] = {};
  FOR_PACK(k) best[0][k] = best[1][k] = minus_infinity();
  #pragma unroll 1
  for (int tap = 0; tap < TAPS; ++tap) {
    float acc[2][8] = {};
    UNROLLED for (int k = 0; k < TILE_IN / 16; ++k) {
      u32 a[4];
      load_operand<Windows, true, false>(a, WINDOWS + tap * Windows::BYTES, 0, 16 * k);
      UNROLLED for (int n = 0; n < 2; ++n) multiply(acc[n], a, b[k][n]);
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      FOR_PACK(k) {
        const float value = acc[k / 4][k / 2 % 2 * 4 + 2 * half + k % 2];
        if (value > best[half][k]) selected[half][k] = tap;
        best[half][k] = max_nan(best[half][k], value);
      }
    }
  }

  UNROLLED for (int half = 0; half < 2; ++half) {
    const u32 pixel = blockIdx.x * PIXELS + 8 * half + threadIdx.x % 32 / 4;
    if (pixel >= pixels || channel >= OUT_C) continue;
    ArgmaxPack<u8> indices = {};
    FOR_PACK(k) {
      best[half][k] += shift[k];
      if (RECTIFIES) best[half][k] = max_nan(best[half][k], 0);
      indices.set(k, max(selected[half][k], u32(first_valid_tap(pixel % OUTPUT_PIXELS))));
    }
    store_pack(y + (pixel * OUT_C + channel), best[half]);
    if (argmax) store_argmax(argmax + (pixel * OUT_C + channel), indices);
  }
}
