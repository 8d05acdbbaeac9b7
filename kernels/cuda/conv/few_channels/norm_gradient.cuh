// Computes a first layer's dy as its wgrad loads it, so that dy is never stored.
//
// dy is the last pass of a batch norm's gradient (see elementwise/pointwise_gradient.cu), whose
// sums are already known. A max pooling of stride 2 may come before the norm or after it. A thread
// then takes a cell of 2 x 2 pixels of dy, since those share their windows.
//
// To save registers, wgrad applies the norm's scale to its results. dy takes DITHER in its place.
//
// Defines:
//   POOLS_BEFORE              whether the norm's input is a 2 x 2 max pooling of y
//   POOL_SIZE, POOL_PADDING   of a max pooling after the norm; a size of 0 if there is none
#pragma once
#include "common/functions.cuh"
#include "common/max_pooling.cuh"
#include "conv/few_channels/halo.cuh"
#include "norm/batch_gradient.cuh"

constexpr int CELL = POOLS_BEFORE || POOL_SIZE ? 2 : 1;

// g is exact in 16 bits, so rounding g + c would drop the statistics' small term c every time. This
// factor spreads g evenly between the 16-bit values, which leaves the rounding unbiased.
constexpr float DITHER = 0.618034f;

constexpr float UNPOOLED_SCALE = POOL_SIZE ? SELECTED_SCALE<Working> : 1;

// The norm's constants for the block's channels, in shared memory.
struct alignas(16) NormConstants {
  float scale[TILE_N], shift[TILE_N], slope[TILE_N], intercept[TILE_N];
};

struct NormGradient {
  const Working* g;  // the gradient of the last of the norm, its activation and a pooling
  const Working* x;  // the norm's input
  const u8* argmax;
  Extent size, pooled_size;  // of y, and of the pooling's output
  Divisor cells_across;
  int n0;
  u32 lane = threadIdx.x % 32;

  // This thread's pack of channels. Those past the last are computed, but their columns not stored.
  DEVICE int column() const { return lane % (TILE_N / 8) * 8; }
  DEVICE u32 channel() const { return min(n0 + column(), size.c - 8); }

  DEVICE u32 offset(const Extent& of, int image, int row, int column) const {
    return ((image * of.h + row) * of.w + column) * size.c + channel();
  }

  // Prefetches what the next tile reads and this one has not.
  DEVICE void prefetch(const HaloTile& tile, int batch, int rows) const {
    const int bottom = tile.top + tile.rows;
    const auto pooled = [&](auto* images) {
      const int next = bottom / CELL + POOL_PADDING;
      prefetch_rows(images, pooled_size, batch, tile.image, next, rows / CELL);
    };
    pooled(g);
    if (CELL == 2) pooled(argmax);
    if (POOL_SIZE) prefetch_rows(x, size, batch, tile.image, bottom, rows);
    if (!POOL_SIZE) pooled(x);
  }

  // Sums the gradients that each pixel of a cell gets from the windows that cover it.
  DEVICE void unpool(Pack (&sums)[4], int image, int row, int column) const {
    u32 pairs[4][4] = {};
    UNROLLED for (int window = 0; window < 4; ++window) {
      const u32 h = row + POOL_PADDING - window / 2;
      const u32 w = column + POOL_PADDING - window % 2;
      const bool exists = h < pooled_size.h && w < pooled_size.w;
      const u32 at = exists ? offset(pooled_size, image, h, w) : 0;
      const uint4 terms = *(const uint4*)(g + at);
      const ArgmaxPack<u8> indices = load_argmax(argmax + at);
      UNROLLED for (int p = 0; p < 4; ++p) {
        const int tap_h = p / 2 + window / 2 * 2 - POOL_PADDING;
        const int tap_w = p % 2 + window % 2 * 2 - POOL_PADDING;
        if (min(tap_h, tap_w) < 0 || max(tap_h, tap_w) >= POOL_SIZE) continue;
        UNROLLED for (int i = 0; i < 4; ++i) {
          const u32 two = index_pair(indices, i, exists);
          add_selected<Working>(pairs[p][i], (&terms.x)[i], two, tap_h * POOL_SIZE + tap_w);
        }
      }
    }
    UNROLLED for (int p = 0; p < 4; ++p) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        sums[p][2 * i] = Working::low(pairs[p][i]);
        sums[p][2 * i + 1] = Working::high(pairs[p][i]);
      }
    }
  }

  // Writes the tile's pixels of dy, as the GEMM's B.
  DEVICE void compute(const HaloTile& tile, const NormConstants& constants) {
    lane = volatile_lane();  // or what follows from it would hold registers throughout
    const Pack scale = load_pack(constants.scale + column());
    const Pack shift = load_pack(constants.shift + column());
    const BatchGradient batch = {load_pack(constants.slope + column()),
                                 load_pack(constants.intercept + column())};
    const auto through_norm = [&](Pack gradient, const Pack& input) {
      FOR_PACK(k) {
        gradient[k] *= derivative_from_input(input[k] * scale[k] + shift[k]);
        gradient[k] = gradient[k] * (DITHER * UNPOOLED_SCALE) + batch.at(input, k);
      }
      return gradient;
    };

    const u32 cells = ceil_div(tile.rows, CELL) * cells_across.value;
    #pragma unroll 1
    for (u32 cell = threadIdx.x / (TILE_N / 8); cell < cells; cell += blockDim.x / (TILE_N / 8)) {
      const int row = cell / cells_across * CELL;  // in the tile
      const int left = cell % cells_across * CELL;
      const auto pack = [&](int p) {
        return matrix_pack((row + p / 2) * size.w + left + p % 2, column());
      };
      if constexpr (POOL_SIZE > 0) {
        // With an odd height or width, the last cells lack some pixels.
        const auto exists = [&](int p) { return row + p / 2 < tile.rows && left + p % 2 < size.w; };
        const u32 corner = offset(size, tile.image, tile.top + row, left);
        UNROLLED for (int p = 0; p < 4; ++p) {  // x waits in dy's place, and not in registers
          cp_async(pack(p), x + corner + (p / 2 * size.w + p % 2) * size.c, true, exists(p));
        }
        cp_async_commit();
        Pack sums[4];
        unpool(sums, tile.image, (tile.top + row) / 2, left / 2);
        cp_async_wait<0>();
        UNROLLED for (int p = 0; p < 4; ++p) {
          if (exists(p)) store_pack(pack(p), through_norm(sums[p], load_pack(pack(p))));
        }
      } else {
        const u32 at = offset(pooled_size, tile.image, (tile.top + row) / CELL, left / CELL);
        const Pack result = through_norm(load_pack(g + at), load_pack(x + at));
        if constexpr (POOLS_BEFORE) {
          const ArgmaxPack<u8> indices = load_argmax(argmax + at);
          UNROLLED for (int p = 0; p < 4; ++p) store_selected(pack(p), result, indices, p);
        } else {
          store_pack(pack(0), result);
        }
      }
    }
    const u32 spare = -tile.pixels & 15;  // rows of the last k-step
    #pragma unroll 1
    for (u32 i = threadIdx.x; i < spare * (TILE_N / 8); i += blockDim.x) {
      store_pack(matrix_pack(tile.pixels + i / (TILE_N / 8), column()), Pack{});
    }
  }
};
