// Takes one warp's accumulators through the epilogue and stores them, for all tensor-core kernels.
//
// In mma.sync's layout (see gemm.cuh) a lane holds only pairs of channels. So the accumulators
// pass through a staging buffer in shared memory, which is private to the warp, and come back as
// whole packs that can be stored coalesced. The buffer holds 16 rows of one panel of columns.
#pragma once
#include "common/reduce.cuh"
#include "conv/epilogue.cuh"
#include "gemm/swizzle.cuh"

// The warp holds `Blocks` blocks of 16 rows, which start `BlockStride` rows apart, by `Columns`.
// A `Rows` argument maps a row of the GEMM to a pixel, with `destination(row)`.
template <int Blocks, int BlockStride, int Columns> struct WarpEpilogue {
  static constexpr int PANEL_WIDTH = Columns < 64 ? Columns : 64;
  static constexpr int PANELS = Columns / PANEL_WIDTH;
  static constexpr int ROW_PACKS = PANEL_WIDTH / 8;
  static constexpr int PASS_ROWS = 32 / ROW_PACKS;  // rows that the warp stores at once
  static constexpr int PASSES = 16 / PASS_ROWS;

  // A plane has 16 bytes of each pack. Values that are staged in fp32 need two planes.
  using Plane = Swizzled<u16, 16, PANEL_WIDTH>;
  static constexpr int PLANES = ROUND_ONLY ? 1 : 2;
  static constexpr int STAGING_BYTES = PLANES * Plane::BYTES;

  struct StagedPack {
    uint4 planes[PLANES];
  };

  Epilogue epilogue;
  char* staging;
  int first_column;
  const Step* step;
  float moments[PANELS][4] = {};  // spread over the lanes, as `accumulate_moments` describes

  // The pack that this lane stores.
  static DEVICE u32 lane() { return threadIdx.x % 32; }
  static DEVICE int row(int pass) { return pass * PASS_ROWS + lane() / ROW_PACKS; }
  DEVICE int column(int panel) const {
    return first_column + panel * PANEL_WIDTH + lane() % ROW_PACKS * 8;
  }

  // The XOR puts the two halves of an fp32 pack in different banks.
  DEVICE char* staged(u32 row, u32 pack, u32 plane) const {
    return staging + plane * Plane::BYTES + (Plane::offset(row, 8 * pack) ^ plane * PANEL_WIDTH);
  }

  // Call this before the main loop, to bring the epilogue's inputs into L2 meanwhile.
  template <class Rows> DEVICE void prefetch(Rows rows, int first_row) const {
    constexpr int LINES = HAS_ADDEND || HAS_ACTIVATED ? 16 * Blocks * PANELS : 0;
    UNROLLED for (int i = lane(); i < LINES; i += 32) {
      const int row = i / PANELS;
      const int column = first_column + i % PANELS * PANEL_WIDTH;
      const int pixel = rows.destination(first_row + row / 16 * BlockStride + row % 16);
      if (pixel < 0 || column >= DESTINATION_C) continue;
      if (HAS_ADDEND) prefetch_l2(epilogue.addend + (pixel * DESTINATION_C + column));
      if (HAS_ACTIVATED) prefetch_l2(epilogue.activated + (pixel * DESTINATION_C + column));
    }
  }

  // Writes 16 rows of one panel to the staging buffer.
  DEVICE void stage(const float* acc) const {
    __syncwarp();  // every lane has read the previous rows
    UNROLLED for (int i = 0; i < 2 * ROW_PACKS; ++i) {
      const u32 row = i % 2 * 8 + lane() / 4;
      const u32 pair = lane() % 4;
      if (ROUND_ONLY) {
        store_pair((OUTPUT_TYPE*)staged(row, i / 2, 0) + 2 * pair, acc[2 * i], acc[2 * i + 1]);
      } else {
        store_pair((float*)staged(row, i / 2, pair / 2) + pair % 2 * 2, acc[2 * i], acc[2 * i + 1]);
      }
    }
    __syncwarp();
  }

  DEVICE StagedPack read_staged(int row) const {
    StagedPack pack;
    UNROLLED for (int plane = 0; plane < PLANES; ++plane) {
      pack.planes[plane] = *(const uint4*)staged(row, lane() % ROW_PACKS, plane);
    }
    return pack;
  }

  // Returns the values after rounding, since batch norm's moments must be of those.
  DEVICE Pack store_one(const StagedPack& pack, u32 at, const Epilogue::Affine& affine,
                        const Epilogue::Inputs& inputs) const {
    if constexpr (ROUND_ONLY) {
      *(uint4*)(epilogue.output + at) = pack.planes[0];
      return load_pack((const OUTPUT_TYPE*)&pack);
    } else {
      const Pack values = epilogue.apply(load_pack((const float*)&pack), at, affine, inputs);
      store_pack(epilogue.output + at, values);
      return as_stored(epilogue.output, values);
    }
  }

  template <class Rows>
  DEVICE void store(const float (&acc)[Blocks][Columns / 2], Rows rows, int first_row) {
    const int live_size = MOMENTS ? step->live * IMAGE_SIZE : 0;
    UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
      const bool column_exists = DESTINATION_C % TILE_N == 0 || column(panel) < DESTINATION_C;
      const Epilogue::Affine affine = epilogue.load_affine(column_exists ? column(panel) : 0);
      Pack sums = {};
      Pack squares = {};
      UNROLLED for (int block = 0; block < Blocks; ++block) {
        // Start all of the block's global loads first, so that staging hides their latency.
        int at[PASSES];
        Epilogue::Inputs inputs[PASSES];
        UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
          const int pixel = rows.destination(first_row + block * BlockStride + row(pass));
          at[pass] = pixel >= 0 && column_exists ? pixel * DESTINATION_C + column(panel) : -1;
          inputs[pass] = epilogue.load_inputs(max(at[pass], 0));
        }

        stage(acc[block] + panel * PANEL_WIDTH / 2);
        StagedPack packs[PASSES];
        UNROLLED for (int pass = 0; pass < PASSES; ++pass) packs[pass] = read_staged(row(pass));

        UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
          if (at[pass] < 0) continue;
          const Pack stored = store_one(packs[pass], at[pass], affine, inputs[pass]);
          if (MOMENTS && at[pass] < live_size) {
            FOR_PACK(i) {
              sums[i] += stored[i];
              squares[i] += stored[i] * stored[i];
            }
          }
        }
      }
      if (MOMENTS) accumulate_moments(moments[panel], sums, squares);
    }
  }

  // A reduce-scatter over the lanes that hold the same pack of channels, which leaves each lane 4
  // running totals instead of 16. Lanes 0-15 keep sums, and lanes 16-31 sums of squares. Within
  // each half, the first 8 lanes keep channels 0-3 and the others channels 4-7.
  static DEVICE void accumulate_moments(float (&totals)[4], Pack sums, const Pack& squares) {
    // Lanes without `bit` get the total of `low` over the two lanes, and the others that of `high`.
    const auto exchange = [](float low, float high, int bit) {
      const float kept = lane() & bit ? high : low;
      return kept + __shfl_xor_sync(FULL_MASK, lane() & bit ? low : high, bit);
    };
    FOR_PACK(i) sums[i] = exchange(sums[i], squares[i], 16);
    UNROLLED for (int i = 0; i < 4; ++i) {
      float total = exchange(sums[i], sums[i + 4], 8);
      UNROLLED for (int bit = 4; bit >= ROW_PACKS; bit /= 2) {
        total += __shfl_xor_sync(FULL_MASK, total, bit);
      }
      totals[i] += total;
    }
  }

  // Writes row `index` of `partials`, which is count x (sum, sum of squares) x DESTINATION_C.
  DEVICE void store_moments(float* partials, int index) const {
    UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
      if (MOMENTS && lane() % 8 < ROW_PACKS && column(panel) < DESTINATION_C) {
        const float* m = moments[panel];
        float* row = partials + (2 * index + lane() / 16) * DESTINATION_C;
        *(float4*)(row + column(panel) + lane() / 8 % 2 * 4) = make_float4(m[0], m[1], m[2], m[3]);
      }
    }
  }
};
