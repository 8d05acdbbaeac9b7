// Computes a first layer's dy as its wgrad loads it, so that dy is never stored.
//
// dy is the last pass of a batch norm's gradient (see elementwise/pointwise_gradient.cu), whose
// sums are already known. A max pooling of stride 2 may come before the norm or after it. A thread
// then takes a cell of 2 x 2 pixels of dy, since those share their windows.
//
// dy is computed without the norm's scale, which wgrad applies to its far fewer results.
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

// Those of the block's channels, in shared memory.
struct alignas(16) NormConstants {
  float scale[TILE_N], shift[TILE_N], slope[TILE_N], intercept[TILE_N];
};

struct NormGradient {
  const Working* g;  // the gradient of the last of the norm, its activation and a pooling
  const Working* x;  // the norm's input
  const u8* argmax;
  Extent size, pooled_size;  // of y, and of the pooling's output
  Divisor cells_across;
  int batch, n0;
  u32 lane = threadIdx.x % 32;

  // This thread's pack of channels. Those past the last are computed, but their columns not stored.
  DEVICE int column() const { return lane % (TILE_N / 8) * 8; }
  DEVICE u32 channel() const { return min(n0 + column(), size.c - 8); }

  DEVICE u32 offset(const Extent& of, int image, int row, int column) const {
    return ((image * of.h + row) * of.w + column) * size.c + channel();
  }

  // Prefetches for the next tile, which starts `rows` further down.
  template <class T>
  DEVICE void prefetch(const T* tensor, const Extent& of, u32 at, u32 rows) const {
    prefetch_ahead(tensor, at, rows * of.w * of.c, batch * of.h * of.w * of.c);
  }

  // Sums the gradients that each pixel of a cell gets from the windows that cover it.
  DEVICE void unpool(Pack (&sums)[4], int image, int row, int column) const {
    UNROLLED for (int p = 0; p < 4; ++p) {
      FOR_PACK(k) sums[p][k] = -0.0f;  // adding to -0, unlike to +0, compiles to nothing
    }
    UNROLLED for (int window = 0; window < 4; ++window) {
      const u32 h = row + POOL_PADDING - window / 2;
      const u32 w = column + POOL_PADDING - window % 2;
      const bool exists = h < pooled_size.h && w < pooled_size.w;
      const u32 at = exists ? offset(pooled_size, image, h, w) : 0;
      const Pack term = load_pack(g + at);
      ArgmaxPack<u8> indices = load_argmax(argmax + at);
      if (!exists) indices = {{~0u, ~0u}};
      UNROLLED for (int p = 0; p < 4; ++p) {
        const u32 tap_h = p / 2 + window / 2 * 2 - POOL_PADDING;
        const u32 tap_w = p % 2 + window % 2 * 2 - POOL_PADDING;
        if (int(tap_h) < 0 || int(tap_w) < 0 || int(max(tap_h, tap_w)) >= POOL_SIZE) continue;
        FOR_PACK(k) {
          if (indices[k] == tap_h * POOL_SIZE + tap_w) sums[p][k] += term[k];
        }
      }
    }
  }

  // Writes the tile's pixels of dy, as the GEMM's B.
  DEVICE void compute(const HaloTile& tile, const NormConstants& constants) {
    lane = volatile_lane();  // or what follows from it would hold registers throughout
    const Pack scale = load_pack(constants.scale + column());
    const Pack shift = load_pack(constants.shift + column());
    const BatchGradient line = {load_pack(constants.slope + column()),
                                load_pack(constants.intercept + column())};
    const auto through_norm = [&](Pack gradient, const Pack& input) {
      FOR_PACK(k) {
        gradient[k] *= derivative_from_input(input[k] * scale[k] + shift[k]);
        gradient[k] += line.at(input, k);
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
      const u32 at = offset(pooled_size, tile.image, (tile.top + row) / CELL, left / CELL);
      if constexpr (POOL_SIZE > 0) {
        // With an odd height or width, the last cells lack some pixels.
        const auto exists = [&](int p) { return row + p / 2 < tile.rows && left + p % 2 < size.w; };
        const u32 corner = offset(size, tile.image, tile.top + row, left);
        UNROLLED for (int p = 0; p < 4; ++p) {  // x waits in dy's place, and not in registers
          const u32 pixel = corner + (p / 2 * size.w + p % 2) * size.c;
          cp_async(pack(p), x + pixel, true, exists(p));
          prefetch(x, size, pixel, tile.rows);
        }
        cp_async_commit();
        Pack sums[4];
        unpool(sums, tile.image, (tile.top + row) / 2, left / 2);
        cp_async_wait<0>();
        UNROLLED for (int p = 0; p < 4; ++p) {
          if (exists(p)) store_pack(pack(p), through_norm(sums[p], load_pack(pack(p))));
        }
      } else {
        const Pack result = through_norm(load_pack(g + at), load_pack(x + at));
        prefetch(x, pooled_size, at, tile.rows / CELL);
        if constexpr (POOLS_BEFORE) {
          const ArgmaxPack<u8> indices = load_argmax(argmax + at);
          UNROLLED for (int p = 0; p < 4; ++p) store_selected(pack(p), result, indices, p);
        } else {
          store_pack(pack(0), result);
        }
      }
      const u32 rows_ahead = tile.rows / CELL + POOL_PADDING;  // past the windows of this tile
      prefetch(g, pooled_size, at, rows_ahead);
      if (CELL == 2) prefetch(argmax, pooled_size, at, rows_ahead);
    }
    const u32 spare = -tile.pixels & 15;  // rows of the last k-step
    #pragma unroll 1
    for (u32 i = threadIdx.x; i < spare * (TILE_N / 8); i += blockDim.x) {
      store_pack(matrix_pack(tile.pixels + i / (TILE_N / 8), column()), Pack{});
    }
  }
};
