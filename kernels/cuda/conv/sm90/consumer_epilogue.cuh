// The epilogue of a wgmma consumer. It builds on warp_epilogue.cuh in two ways.
//
// With so few warps on an SM, nothing else hides the latency of its loads. So it starts them
// early, as far as registers allow, and keeps the scales and biases in shared memory.
//
// A tile may also be transposed, with a row for each channel and a column for each pixel. A wgmma
// always has 64 rows, and with only 64 columns it is bound by shared memory, so 64 channels need
// that. Staging turns the tile round again: each warp writes to the buffers of all four.
//
// To pool, the tile is transposed too. The first half of its columns are the windows' upper pixels,
// and the second half those below them. A thread then holds whole windows, and stages only maxima.
//
// Defines:
//   TRANSPOSED   whether the tile is
#pragma once
#include "conv/sm90/pipeline.cuh"
#include "conv/warp_epilogue.cuh"

// A warp stores 16 of every 64 pixels. Pooling leaves it 16 pixels of one block of 64 channels.
constexpr int CHANNEL_BLOCKS = TILE_N / 64;
constexpr int WARP_BLOCKS = POOLS ? 1 : MMAS_M;
constexpr int WARPS_ACROSS = POOLS ? CHANNEL_BLOCKS : 1;
// Behind a longer main loop, memory is idle enough to answer in time, and prefetches only cost.
constexpr int PREFETCHING_STAGES = 8;
static_assert(PING_PONG || CONSUMERS == 1);
static_assert(!POOLS || (TRANSPOSED && MMAS_M * CHANNEL_BLOCKS == 4));

struct ConsumerEpilogue : WarpEpilogue<WARP_BLOCKS, 64, TILE_N / WARPS_ACROSS> {
  static constexpr int PARTS = PANELS * WARP_BLOCKS;
  static constexpr int BLOCK_PAIRS = ceil_div(WARP_BLOCKS, 2);

  static constexpr int ADDRESS_REGISTERS = 24;  // and loop counters, and one pack's arithmetic
  static constexpr int BLOCK_REGISTERS = PASSES * (Epilogue::INPUT_REGISTERS + 1);
  static constexpr int SPARE = CONSUMER_REGISTERS - 32 * PARTS - ADDRESS_REGISTERS -
                               Epilogue::AFFINE_REGISTERS - SUMS * (16 + 4 * PANELS) -
                               BLOCK_REGISTERS;
  // Whether a block's inputs are loaded while the block before it is stored.
  static constexpr bool LOADS_AHEAD =
      Epilogue::INPUT_REGISTERS > 0 && SPARE >= BLOCK_REGISTERS + 4 * PLANES;
  // Whether a block's staged packs are all read before the first is used.
  static constexpr bool READS_AHEAD = SPARE - LOADS_AHEAD * BLOCK_REGISTERS >= 4 * PLANES * PASSES;

  int warp;
  float4* constants;
  int live_size;
  float2 row_affine[CHANNEL_BLOCKS][2];  // to pool: the scale and bias of this thread's channels
  // The offsets of a tile's pixels, or -1. Each 16 lanes hold those of a block.
  int starts[BLOCK_PAIRS], addend_starts[BLOCK_PAIRS];
  BlockInputs next;  // if LOADS_AHEAD

  // All consumers must call it. The staging buffers come first in shared memory.
  DEVICE ConsumerEpilogue(const Shape& shape, Epilogue epilogue, const Step* step, int warp, int n0,
                          char* spare_shared)
      : WarpEpilogue{shape, epilogue, u32(warp * STAGING_BYTES), n0 + warp % WARPS_ACROSS * 64,
                     step},
        warp(warp),
        constants((float4*)spare_shared),
        live_size(load_live_size()) {
    if constexpr (POOLS) {
      UNROLLED for (int i = 0; i < 2 * CHANNEL_BLOCKS; ++i) {
        const int channel = n0 + i / 2 * 64 + warp % 4 * 16 + i % 2 * 8 + lane / 4;
        row_affine[i / 2][i % 2].x = HAS_SCALE && exists(channel) ? epilogue.scale[channel] : 0;
        row_affine[i / 2][i % 2].y = HAS_BIAS && exists(channel) ? epilogue.bias[channel] : 0;
      }
    } else if constexpr (Epilogue::AFFINE_REGISTERS > 0) {
      load_constants();
    }
  }

  // ---- Inputs

  // Calls visit(values, first, second) on each vector that is used, with the places of its halves.
  template <class Visit>
  DEVICE void for_each_constant(Epilogue::Affine& affine, int pack, Visit visit) const {
    float4* place = constants + pack;
    const auto take = [&](Pack& values) {
      visit(values.values, place[0], place[TILE_N / 8]);
      place += TILE_N / 4;
    };
    if constexpr (HAS_SCALE) take(affine.scale);
    if constexpr (HAS_BIAS) take(affine.bias);
    if constexpr (HAS_NORM_SCALE) take(affine.norm_scale);
    if constexpr (HAS_NORM_SHIFT) take(affine.norm_shift);
  }

  // ptxas tracks all of a loop's global loads with one scoreboard. If these were among them, a wait
  // for one would wait for the next block's inputs too.
  DEVICE void load_constants() const {
    if (threadIdx.x < TILE_N / 8) {
      const int column = first_column + 8 * threadIdx.x;
      Epilogue::Affine affine = epilogue.load_affine(exists(column) ? channel_of(column) : 0);
      for_each_constant(affine, threadIdx.x, [](float* v, float4& first, float4& second) {
        first = make_float4(v[0], v[1], v[2], v[3]);
        second = make_float4(v[4], v[5], v[6], v[7]);
      });
    }
    join_consumers();
  }

  DEVICE Epilogue::Affine affine_of(int panel) const {
    Epilogue::Affine affine = {};
    if (POOLS) return affine;
    const int pack = panel * ROW_PACKS + lane % ROW_PACKS;
    for_each_constant(affine, pack, [](float* v, float4 first, float4 second) {
      v[0] = first.x, v[1] = first.y, v[2] = first.z, v[3] = first.w;
      v[4] = second.x, v[5] = second.y, v[6] = second.z, v[7] = second.w;
    });
    return affine;
  }

  DEVICE BlockInputs load_block(int block, int panel) const {
    BlockInputs loaded;
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      const auto offset = [&](const int (&of_rows)[BLOCK_PAIRS]) {
        const int own = block < 2 ? of_rows[0] : of_rows[BLOCK_PAIRS - 1];
        const int start = __shfl_sync(FULL_MASK, own, block % 2 * 16 + row(pass));
        return start >= 0 && exists(column(panel)) ? start + column(panel) : -1;
      };
      loaded.at[pass] = offset(starts);
      const int at = max(loaded.at[pass], 0);
      // A fully connected layer's columns span several pixels.
      const bool is_known = ADDEND_STRIDE > 1 && RANK > 0;
      loaded.inputs[pass] =
          epilogue.load_inputs(at, is_known ? offset(addend_starts) : epilogue.addend_offset(at));
    }
    return loaded;
  }

  // Call this before a tile's main loop, which has that many `stages`. `pixel_of` maps a row of the
  // consumer's tile, or of its maxima, to a pixel of the destination, or to -1.
  template <class PixelOf> DEVICE void start(int stages, PixelOf pixel_of) {
    UNROLLED for (int i = 0; i < BLOCK_PAIRS; ++i) {
      const int block = 2 * i + lane / 16;
      const int pixel = pixel_of(64 * block + warp % 4 / WARPS_ACROSS * 16 + lane % 16);
      starts[i] = pixel >= 0 && block < WARP_BLOCKS ? pixel * shape.destination.c : -1;
      addend_starts[i] = starts[i] >= 0 ? epilogue.addend_offset(starts[i]) : -1;
    }
    if constexpr (LOADS_AHEAD) next = load_block(0, 0);
    if (stages > PREFETCHING_STAGES) return;
    UNROLLED for (int i = 0; i < BLOCK_PAIRS * PANELS; ++i) {
      const int column = first_column + i % PANELS * PANEL_WIDTH;
      const int start = starts[i / PANELS];
      if (start >= 0 && exists(column)) epilogue.prefetch_inputs(start + column);
    }
  }

  // ---- Staging a transposed tile

  // The address that is some constant number of warps' buffers, rows and packs on from `own`.
  static DEVICE char* staged_address(u32 own, int warps, int rows, int packs) {
    return Plane::address(own, staged_offset(rows, packs, 0)) + warps * STAGING_BYTES;
  }

  // Writes 64 pixels of 64 channels. As `write_staged` is, it is compiled for each part.
  template <int Part = 0> static DEVICE void write_transposed(const float* acc, int part, u32 own) {
    if constexpr (Part + 1 < PARTS) {
      if (part != Part) return write_transposed<Part + 1>(acc, part, own);
    }
    UNROLLED for (int to = 0; to < 4; ++to) {
      const float* values = acc + 32 * Part + 8 * to;
      if constexpr (ROUND_ONLY) {
        u32 pairs[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
          pairs[i] = round_pair<Format::bf16>(values[2 * i], values[2 * i + 1]);
        }
        stmatrix_x4_trans(staged_address(own, to, 0, 0), pairs);
      } else {
        FOR_PACK(i) *(float*)staged_address(own, to, i / 4 * 8 + i % 2, i / 2 % 2) = values[i];
      }
    }
  }

  // Each maximum carries its argmax in its two lowest bits, far below those that are stored.
  DEVICE void write_maxima(const float* acc, u32 own) const {
    UNROLLED for (int n = 0; n < CHANNEL_BLOCKS; ++n) {
      UNROLLED for (int i = 0; i < TILE_M / 8; ++i) {
        float taps[4];
        UNROLLED for (int tap = 0; tap < 4; ++tap) {
          taps[tap] = acc[n * TILE_M / 2 + tap / 2 * TILE_M / 4 + 2 * i + tap % 2];
          if (HAS_SCALE) taps[tap] *= row_affine[n][i % 2].x;
          if (HAS_BIAS) taps[tap] += row_affine[n][i % 2].y;
        }
        const float upper = max_nan(taps[0], taps[1]);
        const float best = max_nan(upper, max_nan(taps[2], taps[3]));
        const bool is_lower = best > upper;  // the first of equals stays
        const bool is_right = best > (is_lower ? taps[2] : taps[0]);
        char* const to = staged_address(own, i / 8 * WARPS_ACROSS + n, i / 2 % 4 * 4, i % 2);
        *(u32*)to = (__float_as_uint(best) & ~3u) | 2 * is_lower | is_right;
      }
    }
  }

  DEVICE void stage_transposed(const float* acc, int part) const {
    const u32 buffers = warp / 4 * 4 * STAGING_BYTES;
    const u32 pack = warp % 4 * 2;
    const u32 own =
        ROUND_ONLY ? staged_offset(lane / 16 * 8 + lane % 8, pack + lane / 8 % 2, 0)
                   : staged_offset(lane % 4 * (POOLS ? 1 : 2), pack, lane / 16) + lane / 4 % 4 * 4;
    join_warpgroup(warp / 4);  // every warp has read the previous part
    if constexpr (POOLS) {
      write_maxima(acc, buffers + own);
    } else {
      write_transposed(acc, part, buffers + own);
    }
    join_warpgroup(warp / 4);
  }

  // ---- Storing

  DEVICE void store_staged_maxima(const StagedPack& pack, int at, Panel& panel) const {
    Pack best = pack.values();
    ArgmaxPack<u8> argmax = {};
    FOR_PACK(i) {
      argmax.set(i, __float_as_uint(best[i]) % 4);
      best[i] = __uint_as_float(__float_as_uint(best[i]) & ~3u);
    }
    if (at >= 0) store_maxima(best, argmax, at, panel);
  }

  DEVICE void store_block(const float* acc, int block, Panel& panel) {
    // Start the global loads first, so that staging hides some of their latency.
    const int part = panel.index * WARP_BLOCKS + block;
    const BlockInputs own = LOADS_AHEAD ? next : load_block(block, panel.index);
    if (LOADS_AHEAD && part + 1 < PARTS) {
      next = load_block((part + 1) % WARP_BLOCKS, (part + 1) / WARP_BLOCKS);
    }

    if constexpr (TRANSPOSED) {
      stage_transposed(acc, part);
    } else {
      if (!READS_AHEAD) __syncwarp();  // every lane has read the previous block
      stage(acc, part);
    }
    StagedPack packs[PASSES];
    if constexpr (READS_AHEAD) {
      UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
        packs[pass] = read_staged(row(0), pass * PASS_ROWS);
      }
      __syncwarp();  // here, it also keeps the compiler from moving each read to its use
    }
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      const StagedPack pack = READS_AHEAD ? packs[pass] : read_staged(row(0), pass * PASS_ROWS);
      if constexpr (POOLS) {
        store_staged_maxima(pack, own.at[pass], panel);
      } else {
        store_staged(pack, own.at[pass], panel, own.inputs[pass]);
      }
    }
  }

  // `acc` is all of the thread's accumulators.
  DEVICE void store(const float* acc) {
    #pragma unroll 1
    for (int p = 0; p < PANELS && (p == 0 || exists(first_column + p * PANEL_WIDTH)); ++p) {
      Panel panel{p, column(p), affine_of(p), live_size};
      #pragma unroll 1
      for (int block = 0; block < WARP_BLOCKS; ++block) {
        lane = volatile_lane();  // or every staging address would stay in a register throughout
        store_block(acc, block, panel);
      }
      if constexpr (SUMS) accumulate(p, panel.sum, panel.dot);
    }
  }

  // All consumers must call it, after their last tile.
  DEVICE void finish(float* partials, int index) {
    store_block_sums(partials, index, CONSUMER_WARPS / WARPS_ACROSS, WARPS_ACROSS,
                     [] { join_consumers(); });
  }
};

constexpr int STAGING_BYTES = CONSUMER_WARPS * ConsumerEpilogue::STAGING_BYTES;
