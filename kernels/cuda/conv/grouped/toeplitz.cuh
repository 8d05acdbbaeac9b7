// What the depthwise kernels on tensor cores share. Their filters are 6 or 7 a side, at stride 1.
//
// Within one channel, a convolution is a product with a Toeplitz matrix of the filter. Here a patch
// of 4 rows x 2 columns of the destination reads up to 10 rows x 8 columns of the source, and each
// pair of those rows is one MMA, for 16 patches at once. A lane loads whole packs from shared
// memory, and interleaves two of them into a register for each of 8 channels. So the channels never
// need planes of their own. No patch spans two images, so one's NaN cannot reach another.
//
// Layout: as in strips.cuh.
// Threads: as in strips.cuh for copies and stores, but a step is 4 rows. Warp w multiplies for
// slot w of all four warps, which have the same channels. Those are 4 strips of 4 patches.
// Defines:
//   TILE_H   rows in a step
#pragma once
#include "conv/grouped/strips.cuh"

static_assert(THREADS == 32 * SLOTS && TILE_H == 4 && TILE_W == 8);
constexpr int TOP_PADDING = DGRAD ? AxisH::SPAN - AxisH::PADDING : AxisH::PADDING;
constexpr int ROW_PAIRS = 5;  // that a patch reads
constexpr int WINDOW = 3;     // steps that it reads them in

// Step s brings the last two row pairs of the patches in row s, and earlier pairs of those below.
// This is the number of the step's pair `half` for the patches `ahead` rows below. It may be -1.
constexpr int row_pair(int ahead, int half) { return ROW_PAIRS - 2 + half - 2 * ahead; }

// Two pixels of each of 8 channels: one register of an operand of each channel's MMA.
struct Pairs {
  u32 of[8];
};

DEVICE Pairs interleave(const uint4& low, const uint4& high) {
  const u32 lows[] = {low.x, low.y, low.z, low.w}, highs[] = {high.x, high.y, high.z, high.w};
  Pairs pairs;
  FOR_PACK(k) pairs.of[k] = __byte_perm(lows[k / 2], highs[k / 2], k % 2 ? 0x7632 : 0x5410);
  return pairs;
}

// A RowStream that the whole block reads.
template <int Columns> struct BlockStream : RowStream<TILE_H, Columns> {
  using Base = RowStream<TILE_H, Columns>;
  const u32 rings;

  DEVICE BlockStream(const Working* tensor, const Extent& size, u32 rings)
      : Base(tensor, size, rings), rings(rings) {
    const u32 strip = threadIdx.x / 32, pixel = threadIdx.x % 32 / SLOTS;
    this->writes_at = in_register(offset_of(strip, pixel, threadIdx.x));
  }

  // 8 lanes read two neighbouring pixels and the two 4 further on, in two strips. The swizzle puts
  // those in different banks.
  DEVICE u32 offset_of(u32 strip, u32 pixel, u32 slot) const {
    const u32 swizzled = (slot ^ (pixel / 4 % 2 + 2 * strip)) % SLOTS;
    return rings + strip * STAGES * Base::STAGE_BYTES + (pixel * SLOTS + swizzled) * 16;
  }

  // The offset of this warp's pack of a pixel, which `pack` takes as `at`.
  DEVICE u32 own(u32 strip, u32 pixel) const {
    return in_register(offset_of(strip, pixel, threadIdx.x / 32));
  }

  static DEVICE uint4 pack(u32 at, u32 stage, int row) {
    return *(const uint4*)Base::staged(at, stage, row, 0);
  }
};

using SourceRows = BlockStream<SOURCE_COLUMNS>;

// A strip's steps. Those from `first` to 0 only fill the window.
struct Steps {
  const int top;  // the source's row that step 0 starts with
  const int end, end_of_source;
  int first = 1 - WINDOW;

  DEVICE Steps(const Shape& shape, const Strip& strip)
      : top(strip.top - TOP_PADDING + 2 * row_pair(0, 0)),
        end(ceil_div(strip.bottom - strip.top, TILE_H)),
        end_of_source(max(min(end, ceil_div(shape.source.h - top, TILE_H)), 0)) {}

  DEVICE bool reads_only_padding(int step) const { return top + (step + 1) * TILE_H <= 0; }

  DEVICE void start(SourceRows& source, const Strip& strip, int channel) const {
    const int end_row = strip.bottom - TOP_PADDING + AxisH::SPAN;
    source.start(strip, channel, strip.x + FIRST_COLUMN, top + first * TILE_H, end_row);
  }
};

// Copies the rows of the steps to come, on into the block's next tiles, since those of small images
// have hardly more steps than the ring has stages. start(strip) starts the streams on a strip and
// returns its number of steps, and fetch(stage) copies the next rows.
template <class Start, class Fetch> struct Prefetcher {
  const Shape& shape;
  const Tiling& tiling;
  Start start;
  Fetch fetch;
  int tile = blockIdx.y, steps_left = 0;
  u32 issued = 0;

  DEVICE Prefetcher(const Shape& shape, const Tiling& tiling, Start start, Fetch fetch)
      : shape(shape), tiling(tiling), start(start), fetch(fetch) {
    #pragma unroll 1
    while (issued < STAGES - 1) issue();
  }

  DEVICE void issue() {
    if (steps_left == 0 && tile < tiling.tiles) {
      steps_left = start(Strip(shape, tiling, tile));
      tile += gridDim.y;
    }
    if (steps_left > 0) {
      fetch(issued);
      --steps_left;
    }
    cp_async_commit();
    ++issued;
  }

  // Waits for the next step's rows, and returns their stage.
  DEVICE u32 next() {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // they have arrived, and every warp has finished with the previous step's
    issue();
    return issued - STAGES;
  }
};
