// How every depthwise kernel divides its images, and copies them to shared memory.
//
// A warp walks down strips of TILE_W columns, a step at a time. It accesses global memory in packs
// of 8 channels:
//
//     lane % 4   its slot: one pack of one strip. A narrow layer's warps take several strips.
//     lane / 4   the pixel of the slot that it copies or stores
//
// Layout: images are N x H x W x C, and weights are taps x C. There is no dilation.
// Threads: blockIdx.x selects up to 4 packs of channels, and blockIdx.y strides over the tiles. A
// tile has a strip for each of the block's slots, all in the same band of rows.
// Defines:
//   WORKING_TYPE             the element type of the images and the weights
//   TILE_W                   columns in a strip; at most 8, and in dgrad a multiple of the stride
//   STAGES                   steps whose rows fit a warp's ring in shared memory
//   TURING                   whether rows are copied through registers, for want of cp.async
//   THREADS, BLOCKS_PER_SM   threads in a block, and the occupancy to compile for
#pragma once
#include "common/partial_sums.cuh"
#include "common/reduce.cuh"
#include "conv/geometry.cuh"

using Working = WORKING_TYPE;

constexpr int SLOTS = 4;  // in a warp

// The source columns that a strip reads are FIRST_COLUMN to LAST_COLUMN, counted from x * STRIDE
// in fprop and from x / STRIDE in dgrad.
constexpr int STRIDE = AxisW::STRIDE;
constexpr int FIRST_COLUMN = DGRAD ? (AxisW::PADDING - AxisW::SPAN) / STRIDE : -AxisW::PADDING;
constexpr int LAST_COLUMN = DGRAD ? (TILE_W - 1 + AxisW::PADDING) / STRIDE
                                  : (TILE_W - 1) * STRIDE + AxisW::SPAN - AxisW::PADDING;
constexpr int SOURCE_COLUMNS = LAST_COLUMN - FIRST_COLUMN + 1;
static_assert(TILE_W <= 8 && (!DGRAD || TILE_W % STRIDE == 0));

// The same value. ptxas cannot compute a shuffle's result again, so it stays in a register, where
// an offset that comes from threadIdx would be worked out anew in every step.
DEVICE u32 in_register(u32 value) { return __shfl_xor_sync(FULL_MASK, value, 0); }

// strips.py's TILING.
struct Tiling {
  Divisor row_strips, band_tiles;  // strips across an image, and tiles in a band of the whole batch
  int tiles, band_rows;
  int log_packs;  // a block has 2^log_packs packs of channels

  // The first of a slot's 8 channels.
  DEVICE int channel(u32 slot = threadIdx.x) const {
    return 8 * ((blockIdx.x << log_packs) + (slot & ((1 << log_packs) - 1)));
  }

  // The same for loads, where a slot past the last channel repeats the last pack.
  DEVICE int loaded_channel(const Extent& size, u32 slot = threadIdx.x) const {
    return min(channel(slot), size.c - 8);
  }

  DEVICE BlockShape block(const Extent& size) const {
    return {u32(size.c), 1u << log_packs, u32(THREADS) >> log_packs};
  }
};

// The part of the destination that a thread's slot has in a tile. Its rows are the whole block's.
struct Strip {
  int image, x, top, bottom;
  bool exists;

  DEVICE Strip(const Shape& shape, const Tiling& tiling, u32 tile) {
    const u32 slot = threadIdx.x / 32 * SLOTS + threadIdx.x % SLOTS;
    const u32 index = (tile % tiling.band_tiles * (THREADS / 8) + slot) >> tiling.log_packs;
    image = index / tiling.row_strips;
    x = index % tiling.row_strips * TILE_W;
    top = tile / tiling.band_tiles * tiling.band_rows;
    bottom = min(top + tiling.band_rows, shape.destination.h);
    exists = image < shape.batch && tiling.channel() < shape.destination.c;
  }
};

// Streams `Rows` rows of `Columns` pixels a step through a warp's ring in shared memory. Whatever
// lies outside the image, or from row `end` on, reads as zeros.
template <int Rows, int Columns> struct RowStream {
  static constexpr int CHUNKS = sizeof(Working) / 2;  // of 16 bytes, in a pack
  static constexpr int COPIES = ceil_div(Columns, 8);  // of a pack, by each lane, for a row
  static constexpr int PACK_BYTES = 16 * CHUNKS;
  static constexpr int COPY_BYTES = 32 * PACK_BYTES;  // 8 pixels of each slot, in lanes' order
  static constexpr int STAGE_BYTES = Rows * COPIES * COPY_BYTES;
  static constexpr int BYTES = THREADS / 32 * STAGES * STAGE_BYTES;

  const Working* tensor;
  const Extent& size;
  u32 writes_at, reads_at;  // this lane's offsets in shared memory
  int row;                  // the next one to fetch
  u32 offset;               // of this lane's first pack in that row
  u32 ends[COPIES];         // 0 for a column that is outside the image
  uint4 fetched[Rows][COPIES][CHUNKS];

  // `rings` is the offset of the block's rings in shared memory.
  DEVICE RowStream(const Working* tensor, const Extent& size, u32 rings)
      : tensor(tensor), size(size) {
    const u32 lane = threadIdx.x % 32;
    const u32 ring = rings + threadIdx.x / 32 * STAGES * STAGE_BYTES;
    // An ldmatrix matrix is two pixels of all slots. A lane gets its row 2 * slot, and the next.
    const u32 matrix_row = (lane / 8 * 8 + lane % 2 * SLOTS + lane % 8 / 2) * PACK_BYTES;
    const u32 element = lane % SLOTS * PACK_BYTES + lane / SLOTS * sizeof(Working);
    writes_at = in_register(ring + lane * PACK_BYTES);
    reads_at = in_register(ring + (sizeof(Working) == 2 ? matrix_row : element));
  }

  DEVICE void start(const Strip& strip, int channel, int first_column, int first_row, int end) {
    const int pixel = threadIdx.x % 32 / SLOTS;
    row = first_row;
    offset = ((u32(strip.image) * size.h + row) * size.w + first_column + pixel) * size.c + channel;
    UNROLLED for (int i = 0; i < COPIES; ++i) {
      const bool inside = u32(first_column + pixel + 8 * i) < size.w && pixel + 8 * i < Columns;
      ends[i] = strip.exists && inside ? max(min(end, size.h), 0) : 0;
    }
  }

  // Starts to copy the next rows, which are those of `step`.
  DEVICE void fetch(u32 step) {
    UNROLLED for (int r = 0; r < Rows; ++r, ++row, offset += size.w * size.c) {
      UNROLLED for (int i = 0; i < COPIES; ++i) {
        const uint4* from = (const uint4*)(tensor + (offset + 8 * i * size.c));
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          if constexpr (TURING) {
            fetched[r][i][chunk] = u32(row) < ends[i] ? __ldg(from + chunk) : uint4{};
          } else {
            cp_async(staged(writes_at, step, r, i) + 16 * chunk, from + chunk, u32(row) < ends[i]);
          }
        }
      }
    }
  }

  // Ends the copy on Turing, where the rows have waited in registers for a step.
  DEVICE void deliver(u32 step) const {
    UNROLLED for (int k = 0; k < Rows * COPIES * CHUNKS; ++k) {
      const int r = k / CHUNKS / COPIES, i = k / CHUNKS % COPIES;
      ((uint4*)staged(writes_at, step, r, i))[k % CHUNKS] = fetched[r][i][k % CHUNKS];
    }
  }

  static DEVICE char* staged(u32 own, u32 step, int r, int copy) {
    const u32 stage = own + step % STAGES * STAGE_BYTES;
    return dynamic_shared() + stage + (r * COPIES + copy) * COPY_BYTES;
  }

  // This lane's channel of each pixel of the step's row `r`.
  template <class T = Working> DEVICE void read(u32 step, int r, float (&values)[Columns]) const {
    if constexpr (sizeof(T) == 4) {
      const T* first = (const T*)staged(reads_at, step, r, 0);
      UNROLLED for (int i = 0; i < Columns; ++i) values[i] = first[i * SLOTS * 8];
    } else {
      u32 pairs[COPIES][4];
      UNROLLED for (int i = 0; i < COPIES; ++i) {
        ldmatrix_x4_trans(pairs[i], staged(reads_at, step, r, i));
      }
      UNROLLED for (int i = 0; i < Columns; ++i) {
        const u32 pair = pairs[i / 8][i % 8 / 2];
        values[i] = i % 2 ? T::high(pair) : T::low(pair);
      }
    }
  }
};
