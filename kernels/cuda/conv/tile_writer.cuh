// Takes a warp's sums, held as gemm.cuh says, through the epilogue to the destination.
#pragma once
#include "conv/epilogue.cuh"
#include "gemm/swizzle.cuh"

// The sums are Blocks of 16 rows, RowStep apart, by Columns. They pass through the
// warp's own slab of shared memory, 16 rows of a panel at a time, so that each lane gets whole packs.
template <int Blocks, int RowStep, int Columns> struct Writer {
  static constexpr int WIDTH = Columns < 64 ? Columns : 64, PANELS = Columns / WIDTH;
  static constexpr int PACKS = WIDTH / 8, PASS_ROWS = 32 / PACKS, PASSES = 16 / PASS_ROWS;
  using Plane = Swizzled<bf16, 16, WIDTH>;  // 16 bytes a pack; in fp32, a plane for each half
  static constexpr int SLAB_BYTES = (BARE ? 1 : 2) * Plane::BYTES;

  Epilogue epilogue;
  char* slab;
  int first_column;
  const Step* step;
  float moments[PANELS][4] = {};

  static DEVICE u32 lane() { return threadIdx.x % 32; }
  static DEVICE int row(int pass) { return pass * PASS_ROWS + lane() / PACKS; }
  DEVICE int column(int panel) const { return first_column + panel * WIDTH + lane() % PACKS * 8; }
  DEVICE char* cell(u32 row, u32 pack, u32 half) const {
    return slab + half * Plane::BYTES + (Plane::offset(row, 8 * pack) ^ half * WIDTH);
  }

  // Brings what the epilogue reads into L2 while the sums are made.
  template <class Pixels> DEVICE void prefetch(Pixels pixels, int first_pixel) const {
#pragma unroll
    for (int i = lane(); i < (ADDED || HAS_ACTIVATED) * 16 * Blocks * PANELS; i += 32) {
      const int row = i / PANELS, left = first_column + i % PANELS * WIDTH;
      const int pixel = pixels.destination(first_pixel + row / 16 * RowStep + row % 16);
      if (pixel < 0 || left >= COLUMNS) continue;
      if (ADDED) prefetch_l2(epilogue.addend + (pixel * COLUMNS + left));
      if (HAS_ACTIVATED) prefetch_l2(epilogue.activated + (pixel * COLUMNS + left));
    }
  }

  DEVICE void stash(const float* sums) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * PACKS; ++i) {
      const u32 row = i % 2 * 8 + lane() / 4, pair = lane() % 4;
      if (BARE) ((u32*)cell(row, i / 2, 0))[pair] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
      else ((float2*)cell(row, i / 2, pair / 2))[pair % 2] = make_float2(sums[2 * i], sums[2 * i + 1]);
    }
    __syncwarp();
  }

  struct Stashed { uint4 halves[BARE ? 1 : 2]; };

  DEVICE Stashed fetch(int row) const {
    Stashed pack;
#pragma unroll
    for (int half = 0; half < (BARE ? 1 : 2); ++half)
      pack.halves[half] = *(const uint4*)cell(row, lane() % PACKS, half);
    return pack;
  }

  // Returns the pack as stored.
  DEVICE Pack store(const Stashed& pack, u32 at, const Epilogue::Affine& affine, const Epilogue::Inputs& inputs) const {
    if constexpr (BARE) {
      *(uint4*)(epilogue.output + at) = pack.halves[0];
      return load_pack((const bf16*)&pack);
    } else {
      const Pack values = epilogue.finish(load_pack((const float*)&pack), at, affine, inputs);
      store_pack(epilogue.output + at, values);
      return as_stored(epilogue.output, values);
    }
  }

  // A slab's loads all start before the first is needed.
  template <class Pixels> DEVICE void write(const float (&sums)[Blocks][Columns / 2], Pixels pixels, int first_pixel) {
    const int live_size = MOMENTS ? step->live * IMAGE_SIZE : 0;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const bool column_exists = COLUMNS % TILE_N == 0 || column(panel) < COLUMNS;
      const Epilogue::Affine affine = epilogue.affine(column_exists ? column(panel) : 0);
      Pack total = {}, squares = {};
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        int at[PASSES];
        Epilogue::Inputs inputs[PASSES];
        Stashed packs[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int pixel = pixels.destination(first_pixel + block * RowStep + row(pass));
          at[pass] = pixel >= 0 && column_exists ? pixel * COLUMNS + column(panel) : -1;
          inputs[pass] = epilogue.inputs(max(at[pass], 0));
        }
        stash(sums[block] + panel * WIDTH / 2);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) packs[pass] = fetch(row(pass));
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          if (at[pass] < 0) continue;
          const Pack stored = store(packs[pass], at[pass], affine, inputs[pass]);
          if (MOMENTS && at[pass] < live_size) FOR_PACK(i) total[i] += stored[i], squares[i] += stored[i] * stored[i];
        }
      }
      if (MOMENTS) fold(moments[panel], total, squares);
    }
  }

  // Sums over the lanes of a column while dealing the 16 results out, to spare registers: the
  // upper half of the warp keeps the squares, and each odd quarter the last four channels.
  static DEVICE void fold(float (&kept)[4], Pack total, const Pack& squares) {
    const auto deal = [](float low, float high, int bit) {
      return (lane() & bit ? high : low) + __shfl_xor_sync(~0u, lane() & bit ? low : high, bit);
    };
    FOR_PACK(i) total[i] = deal(total[i], squares[i], 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sum = deal(total[i], total[i + 4], 8);
#pragma unroll
      for (int bit = 4; bit >= PACKS; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);
      kept[i] += sum;
    }
  }

  // `partials` is parts x (sum, sum of squares) x COLUMNS.
  DEVICE void write_moments(float* partials, int part) const {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const float* m = moments[panel];
      if (MOMENTS && lane() % 8 < PACKS && column(panel) < COLUMNS)
        *(float4*)(partials + (2 * part + lane() / 16) * COLUMNS + column(panel) + lane() / 8 % 2 * 4) =
            make_float4(m[0], m[1], m[2], m[3]);
    }
  }
};
