// Takes one warp's accumulators through the epilogue and stores them, for all tensor-core kernels.
//
// In mma.sync's layout (see gemm.cuh) a lane holds only pairs of channels. So the accumulators
// pass through a staging buffer in shared memory, which is private to the warp, and come back as
// whole packs that can be stored coalesced. The buffer holds 16 rows of one panel of columns.
//
// The warp may also keep two sums for each channel, for a batch norm. In fprop they are the moments
// of y. In dgrad they are the sums of g and of g * norm_input, where g is what the epilogue stores.
// A kernel that pools may be given no `step` and no `partials`, and then leaves no sums.
//
// Defines:
//   EVEN_N   whether the destination's channels fill whole tiles
#pragma once
#include "common/reduce.cuh"
#include "conv/epilogue.cuh"
#include "gemm/swizzle.cuh"

// The pixel that the GEMM's row `first_row + row` computes, where `first_row` is a multiple of 16.
// Rows past the end repeat the last, and are not stored.
//
// To pool, each 16 rows must hold whole windows. They are the upper pixels of 4 windows, and then
// their lower pixels. The launcher has cropped the output to an even height and width.
DEVICE u32 pixel_of_row(const Shape& shape, u32 first_row, u32 row) {
  if (!POOLS) return min(int(first_row + row), shape.pixels - 1);
  const u32 window = min(first_row / 4 + (row / 16 * 4 + row % 8 / 2), u32(shape.pixels) / 4 - 1);
  return (2 * window / shape.count_w + row / 8 % 2) * shape.count_w.value + 2 * window + row % 2;
}

// The warp holds `Blocks` blocks of 16 rows, which start `BlockStride` rows apart, by `Columns`.
// A `Rows` argument maps a row of the GEMM to a pixel, with `destination(row)`. To pool, it maps a
// window, of which there is one for every 4 rows, with `pooled_destination(window)`.
template <int Blocks, int BlockStride, int Columns> struct WarpEpilogue {
  static constexpr int PANEL_WIDTH = Columns < 64 ? Columns : 64;
  static constexpr int PANELS = Columns / PANEL_WIDTH;
  static constexpr int ROW_PACKS = PANEL_WIDTH / 8;
  static constexpr int PASS_ROWS = 32 / ROW_PACKS;  // rows that the warp stores at once
  static constexpr int PASSES = 16 / PASS_ROWS;

  using Accumulators = float[Blocks][Columns / 2];

  // A plane has 16 bytes of each pack. Values that are staged in fp32 need two planes.
  using Plane = Swizzled<u16, 16, PANEL_WIDTH>;
  using Staged = typename Either<ROUND_ONLY, OUTPUT_TYPE, float>::Type;
  static constexpr int PLANES = sizeof(Staged) / 2;
  static constexpr int STAGING_BYTES = PLANES * Plane::BYTES;

  struct StagedPack {
    uint4 planes[PLANES];

    DEVICE Pack values() const { return load_pack((const Staged*)planes); }
  };

  // What one lane needs from global memory to store one block of one panel.
  struct BlockInputs {
    int at[PASSES];  // negative where it has no pack
    Epilogue::Inputs inputs[PASSES];
  };

  const Shape& shape;
  Epilogue epilogue;
  u32 staging;  // the buffer's offset in shared memory
  int first_column;
  const Step* step;
  float totals[PANELS][4] = {};  // of the sums, spread over the lanes as `accumulate` describes
  u32 lane = threadIdx.x % 32;

  // The pack that this lane stores.
  DEVICE int row(int pass) const { return pass * PASS_ROWS + lane / ROW_PACKS; }
  DEVICE int column(int panel) const {
    return first_column + panel * PANEL_WIDTH + lane % ROW_PACKS * 8;
  }

  DEVICE bool exists(int column) const { return EVEN_N || column < shape.destination.c; }

  // The GEMM's columns are the channels of one pixel, except in a fully connected layer's dgrad.
  DEVICE u32 channel_of(u32 column) const {
    return DGRAD && RANK == 0 ? column % epilogue.image.padded_channels : column;
  }

  // The XOR puts the two halves of an fp32 pack in different banks, in a transposed tile too.
  static DEVICE u32 staged_offset(u32 row, u32 pack, u32 plane) {
    constexpr u32 FLIPPED_BITS = PANEL_WIDTH == 64 ? 64 + 16 : PANEL_WIDTH;
    return plane * Plane::BYTES + (Plane::offset(row, 8 * pack) ^ plane * FLIPPED_BITS);
  }

  // The elements before the images that only fill up a short batch.
  DEVICE int load_live_size() const {
    const bool has_step = KEEPS_LIVE || (MOMENTS && (!POOLS || step));
    return has_step ? step->live * epilogue.image.size.value : 0;
  }

  template <class Rows>
  DEVICE BlockInputs load_block(Rows rows, int first_row, int block, int panel) const {
    BlockInputs loaded;
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      const int pixel = rows.destination(first_row + block * BlockStride + row(pass));
      const bool is_stored = pixel >= 0 && exists(column(panel));
      loaded.at[pass] = is_stored ? pixel * shape.destination.c + column(panel) : -1;
      loaded.inputs[pass] = epilogue.load_inputs(max(loaded.at[pass], 0));
    }
    return loaded;
  }

  // Call this before the main loop, to bring the epilogue's inputs into L2 meanwhile.
  template <class Rows> DEVICE void prefetch(Rows rows, int first_row) const {
    constexpr int LINES = Epilogue::INPUT_REGISTERS ? 16 * Blocks * PANELS : 0;
    UNROLLED for (int i = lane; i < LINES; i += 32) {
      const int row = i / PANELS;
      const int column = first_column + i % PANELS * PANEL_WIDTH;
      const int pixel = rows.destination(first_row + row / 16 * BlockStride + row % 16);
      if (pixel < 0 || !exists(column)) continue;
      epilogue.prefetch_inputs(pixel * shape.destination.c + column);
    }
  }

  // Writes one block of one panel to the staging buffer. Registers cannot be indexed at run time,
  // so this alone is compiled for each of them, and the rest of the epilogue only once.
  template <int Part = 0>
  static DEVICE void write_staged(const float* acc, int part, char* const (&to)[ROW_PACKS]) {
    if constexpr (Part + 1 < PANELS * Blocks) {
      if (part != Part) return write_staged<Part + 1>(acc, part, to);
    }
    const float* values = acc + (Part % Blocks * Columns + Part / Blocks * PANEL_WIDTH) / 2;
    UNROLLED for (int i = 0; i < 2 * ROW_PACKS; ++i) {
      char* const pair = to[i / 2] + i % 2 * 8 * Plane::ROW_BYTES;
      store_pair((Staged*)pair, values[2 * i], values[2 * i + 1]);
    }
  }

  // The parts go down a panel first. Every lane must have read the previous one.
  DEVICE void stage(const float* acc, int part) const {
    // The byte at which this lane's pair starts in its pack. Each plane has 16 bytes of a pack.
    const u32 in_pack = lane % 4 * 4 * PLANES;
    const u32 first_pair = staging + staged_offset(lane / 4, 0, in_pack / 16) + in_pack % 16;
    char* pairs[ROW_PACKS];  // in the first of this lane's two rows
    UNROLLED for (int i = 0; i < ROW_PACKS; ++i) {
      pairs[i] = Plane::address(first_pair, staged_offset(0, i, 0));
    }
    write_staged(acc, part, pairs);
    __syncwarp();
  }

  // This lane's pack of row `own_row + row_step`, where the step is a constant.
  DEVICE StagedPack read_staged(int own_row, int row_step) const {
    const u32 own = staging + staged_offset(own_row, lane % ROW_PACKS, 0);
    StagedPack pack;
    UNROLLED for (int plane = 0; plane < PLANES; ++plane) {
      pack.planes[plane] = *(const uint4*)Plane::address(own, staged_offset(row_step, 0, plane));
    }
    return pack;
  }

  // One lane's part in storing one panel. `column` is negative if the lane has none.
  struct Panel {
    int index;
    int column;
    Epilogue::Affine affine;
    int live_size;
    Pack sum = {};
    Pack dot = {};

    DEVICE bool counts(int at) const { return SUMS && (MOMENTS ? u32(at) < live_size : at >= 0); }

    // The values must be rounded as they were stored, since that is what batch norm reads next.
    DEVICE void add(const Pack& stored, const Pack& norm_input) {
      FOR_PACK(i) {
        sum[i] += stored[i];
        dot[i] += stored[i] * (MOMENTS ? stored[i] : norm_input[i]);
      }
    }
  };

  DEVICE void store_one(const Pack& acc, int at, Panel& panel,
                        const Epilogue::Inputs& inputs) const {
    epilogue.save_preactivation(acc, at, panel.affine, inputs);
    Pack values = epilogue.apply(acc, at, panel.affine, inputs);
    if (KEEPS_LIVE && at >= panel.live_size) values = {};
    epilogue.store(at, values, inputs);
    const Pack stored = as_stored(epilogue.output, values);
    epilogue.save_mask(at, stored);
    if (panel.counts(at)) panel.add(stored, inputs.norm_input.values());
  }

  DEVICE void store_staged(StagedPack pack, int at, Panel& panel,
                           const Epilogue::Inputs& inputs) const {
    if constexpr (ROUND_ONLY) {
      if (at >= 0) *(uint4*)(epilogue.output + at) = pack.planes[0];
      if (!panel.counts(at)) pack = {};  // without a branch, the passes can overlap
      if (SUMS) panel.add(pack.values(), inputs.norm_input.values());
    } else if (at >= 0) {
      store_one(pack.values(), at, panel, inputs);
    }
  }

  DEVICE void store_maxima(const Pack& best, ArgmaxPack<u8> argmax, int at, Panel& panel) const {
    store_one(best, at, panel, {});
    if (epilogue.argmax) store_argmax(epilogue.argmax + at, argmax);
  }

  template <class Rows>
  DEVICE void store_block(const Accumulators& acc, int block, Rows rows, int first_row,
                          Panel& panel) const {
    // Start the global loads first, so that staging hides some of their latency.
    const BlockInputs own = load_block(rows, first_row, block, panel.index);
    __syncwarp();
    stage(acc[0], panel.index * Blocks + block);
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      store_staged(read_staged(row(0), pass * PASS_ROWS), own.at[pass], panel, own.inputs[pass]);
    }
  }

  // Each 8 lanes pool one of the block's 4 windows; see `pixel_of_row`. A panel of fewer than 8
  // packs leaves some of them idle.
  template <class Rows>
  DEVICE void pool_block(const Accumulators& acc, int block, Rows rows, int first_row,
                         Panel& panel) const {
    __syncwarp();
    stage(acc[0], panel.index * Blocks + block);
    const int window = lane / 8;
    const int pixel = rows.pooled_destination((first_row + block * BlockStride) / 4 + window);
    if (lane % 8 >= ROW_PACKS || pixel < 0 || panel.column < 0) return;

    Pack best;
    FOR_PACK(i) best[i] = minus_infinity();
    int argmax[8] = {};
    UNROLLED for (int tap = 0; tap < 4; ++tap) {
      const Pack values = panel.affine(read_staged(2 * window, tap / 2 * 8 + tap % 2).values());
      FOR_PACK(i) {
        if (update_max(best[i], values[i])) argmax[i] = tap;
      }
    }

    ArgmaxPack<u8> indices = {};
    FOR_PACK(i) indices.set(i, argmax[i]);
    store_maxima(best, indices, pixel * shape.destination.c + panel.column, panel);
  }

  template <class Rows> DEVICE void store(const Accumulators& acc, Rows rows, int first_row) {
    const int live_size = load_live_size();
    #pragma unroll 1
    for (int p = 0; p < PANELS && (p == 0 || exists(first_column + p * PANEL_WIDTH)); ++p) {
      const int first = exists(column(p)) ? column(p) : -1;
      __builtin_assume(!EVEN_N || first >= 0);
      Panel panel{p, first, epilogue.load_affine(channel_of(max(first, 0))), live_size};
      #pragma unroll 1
      for (int block = 0; block < Blocks; ++block) {
        lane = volatile_lane();  // or every staging address would stay in a register throughout
        if constexpr (POOLS) {
          pool_block(acc, block, rows, first_row, panel);
        } else {
          store_block(acc, block, rows, first_row, panel);
        }
      }
      if constexpr (SUMS) accumulate(p, panel.sum, panel.dot);
    }
  }

  // A reduce-scatter over the lanes that hold the same pack of channels, which leaves each lane 4
  // running totals instead of 16. Lanes 0-15 keep the first sum, and lanes 16-31 the second. Within
  // each half, the first 8 lanes keep channels 0-3 and the others channels 4-7.
  DEVICE void accumulate(int panel, Pack sum, const Pack& dot) {
    // Lanes without `bit` get the total of `low` over the two lanes, and the others that of `high`.
    const auto exchange = [&](float low, float high, int bit) {
      const float kept = lane & bit ? high : low;
      return kept + __shfl_xor_sync(FULL_MASK, lane & bit ? low : high, bit);
    };
    FOR_PACK(i) sum[i] = exchange(sum[i], dot[i], 16);
    UNROLLED for (int i = 0; i < 4; ++i) {
      float total = exchange(sum[i], sum[i + 4], 8);
      UNROLLED for (int bit = 4; bit >= ROW_PACKS; bit /= 2) {
        total += __shfl_xor_sync(FULL_MASK, total, bit);
      }
      UNROLLED for (int p = 0; p < PANELS; ++p) totals[p][i] += p == panel ? total : 0;
    }
  }

  // Writes this warp's part of `partials`: count x pixels in the GEMM's columns x 2 x channels.
  DEVICE void store_sums(float* partials, int index) const {
    UNROLLED for (int p = 0; p < (SUMS ? PANELS : 0); ++p) {
      const bool stores = lane % 8 < ROW_PACKS && exists(column(p));
      const u32 in_pack = lane / 8 % 2 * 4;
      const u32 channel = stores ? channel_of(column(p)) + in_pack : 0;
      float t[4];
      UNROLLED for (int i = 0; i < 4; ++i) t[i] = totals[p][i];
      if constexpr (DGRAD) {
        // Centring the total, rather than each x, keeps the mean out of the registers until now.
        const float4 mean = *(const float4*)(epilogue.mean + channel);
        const float4 inverse_std = *(const float4*)(epilogue.inverse_std + channel);
        const float means[] = {mean.x, mean.y, mean.z, mean.w};
        const float scales[] = {inverse_std.x, inverse_std.y, inverse_std.z, inverse_std.w};
        UNROLLED for (int i = 0; i < 4; ++i) {
          const float sum = __shfl_sync(FULL_MASK, t[i], lane % 16);
          t[i] = lane >= 16 ? (t[i] - means[i] * sum) * scales[i] : t[i];
        }
      }
      const u32 pixel_start = index * shape.destination.c + column(p) + in_pack - channel;
      const u32 at = 2 * pixel_start + lane / 16 * epilogue.image.padded_channels.value + channel;
      if (stores) *(float4*)(partials + at) = make_float4(t[0], t[1], t[2], t[3]);
    }
  }

  // The same for a whole block, which has `count` warps with these columns, `stride` warps apart.
  // The first of them adds up their sums in order. `barrier` must wait for all of them.
  template <class Barrier>
  DEVICE void store_block_sums(float* partials, int index, int count, int stride, Barrier barrier) {
    if constexpr (SUMS) {
      if (POOLS && !partials) return;
      static_assert(PANELS * 32 * sizeof(float4) <= STAGING_BYTES);
      float4* const staged = (float4*)(dynamic_shared() + staging) + lane;
      __syncwarp();  // every lane has read the last block
      UNROLLED for (int p = 0; p < PANELS; ++p) {
        staged[32 * p] = make_float4(totals[p][0], totals[p][1], totals[p][2], totals[p][3]);
      }
      barrier();
      if (threadIdx.x >= 32 * stride) return;
      #pragma unroll 1
      for (int warp = stride; warp < count * stride; warp += stride) {
        UNROLLED for (int p = 0; p < PANELS; ++p) {
          const float4 other = staged[warp * (STAGING_BYTES / sizeof(float4)) + 32 * p];
          totals[p][0] += other.x;
          totals[p][1] += other.y;
          totals[p][2] += other.z;
          totals[p][3] += other.w;
        }
      }
      store_sums(partials, index);
    }
  }
};
