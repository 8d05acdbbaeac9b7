// What the depthwise kernels on the FMA pipes share. Their speed depends on how few other
// instructions they issue.
//
// Each lane takes one channel, and holds its whole filter and a sliding window of rows in
// registers. So a value is loaded and converted once, and then serves every tap.
//
// Layout: as in strips.cuh.
// Threads: as in strips.cuh. The warp transposes each slot in shared memory, so that lane / 4 is
// the channel that a lane multiplies.
// Defines:
//   TILE_H   rows in the window
#pragma once
#include "conv/grouped/strips.cuh"

// A step moves on by one row of y, and so by STRIDE rows of x.
constexpr int SOURCE_ROWS = DGRAD ? 1 : AxisH::STRIDE;
constexpr int FINISHED_ROWS = AxisH::PHASES;  // of the destination
constexpr int SOURCE_PADDING = DGRAD ? 0 : AxisH::PADDING;
constexpr int WINDOW_STEPS = ceil_div(AxisH::SIZE, AxisH::STRIDE);  // that one filter spans

// Calls visit(i, tap, column) wherever a tap of a filter row joins pixel i of a strip to a column.
template <class Visit> DEVICE void for_each_product(Visit visit) {
  UNROLLED for (int tap = 0; tap < AxisW::SIZE; ++tap) {
    UNROLLED for (int i = 0; i < TILE_W; ++i) {
      const int x = DGRAD ? i + AxisW::PADDING - tap : i * STRIDE + tap - AxisW::PADDING;
      if (x % AxisW::PHASES == 0) visit(i, tap, x / AxisW::PHASES - FIRST_COLUMN);
    }
  }
}

// Loads the filter of this lane's channel, in the pack that starts at channel `first`.
DEVICE void load_filter(float (&filter)[TAPS], const Working* weights, int channels, int first) {
  const int in_pack = threadIdx.x % 32 / SLOTS;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    filter[tap] = load(weights + u32(tap * channels + first + in_pack));
  }
}

using SourceStream = RowStream<SOURCE_ROWS, SOURCE_COLUMNS>;

// Starts on the source's rows for the steps from `first` to just before `end`.
DEVICE void start_source(SourceStream& stream, const Strip& strip, int channel, int first,
                         int end) {
  const int x = DGRAD ? strip.x / STRIDE : strip.x * STRIDE;
  stream.start(strip, channel, x + FIRST_COLUMN, first * SOURCE_ROWS - SOURCE_PADDING,
               end * SOURCE_ROWS - SOURCE_PADDING);
}

// Moves a window of rows, the newest first, on to the step's row of a stream.
template <int Rows, int Columns>
DEVICE void push_row(float (&window)[Rows][Columns], const RowStream<1, Columns>& from, int step) {
  UNROLLED for (int age = Rows - 1; age > 0; --age) {
    UNROLLED for (int i = 0; i < Columns; ++i) window[age][i] = window[age - 1][i];
  }
  from.read(step, 0, window[0]);
}

// Calls visit(step) once the streams hold that step's rows, while those of later steps are copied.
template <class Visit, class... Streams>
DEVICE void for_each_step(int first, int end, Visit visit, Streams&... streams) {
  const auto fetch = [&](int step) {
    (streams.fetch(step), ...);
    if constexpr (!TURING) cp_async_commit();
  };
  constexpr int AHEAD = TURING ? 1 : STAGES - 1;
  #pragma unroll 1
  for (int step = first; step < first + AHEAD; ++step) fetch(step);
  #pragma unroll 1
  for (int step = first; step < end; ++step) {
    if constexpr (TURING) {
      __syncwarp();  // its ring has a single stage
      (streams.deliver(step), ...);
    } else {
      cp_async_wait<AHEAD - 1>();
    }
    __syncwarp();  // the rows have arrived, and every lane has finished with the previous step's
    fetch(step + AHEAD);
    // Where memory is the limit, warps that stay in step share the lines between their strips.
    if constexpr (TAPS <= 9 && STAGES > 2) __syncthreads();
    visit(step);
  }
  // The last copies only write zeros, but they must not land on the next strip's rows.
  if constexpr (!TURING) cp_async_wait<0>();
  __syncwarp();
}

// The packs that a lane stores in a strip: one pixel of each of `rows` rows.
struct OutputColumn {
  u32 start, pitch, rows;

  DEVICE OutputColumn(const Extent& size, const Strip& strip, int channel)
      : pitch(size.w * size.c) {
    const int pixel = threadIdx.x % 32 / SLOTS, x = strip.x + pixel;
    start = in_register((u32(strip.image) * size.h + strip.top) * pitch + x * size.c + channel);
    rows = in_register(strip.exists && pixel < TILE_W && x < size.w ? strip.bottom - strip.top : 0);
  }

  DEVICE u32 offset(u32 y) const { return start + y * pitch; }
};

// Transposes finished rows in shared memory, from a channel of each pixel to a pack of one pixel.
struct Transposer {
  // Each half of a pack has its own plane. The padding puts the two planes in different banks.
  static constexpr int PLANE_BYTES = (32 + SLOTS) * 16;
  u32 writes_at, reads_at;

  // `offset` is where the block's memory for this starts.
  DEVICE Transposer(u32 offset) {
    const u32 own = offset + threadIdx.x / 32 * FINISHED_ROWS * 2 * PLANE_BYTES;
    const u32 lane = threadIdx.x % 32, channel = lane / SLOTS;
    writes_at = in_register(own + channel / 4 * PLANE_BYTES + lane % SLOTS * 16 + channel % 4 * 4);
    reads_at = in_register(own + lane * 16);
  }

  DEVICE void write(const float (*rows)[TILE_W]) const {
    UNROLLED for (int row = 0; row < FINISHED_ROWS; ++row) {
      float* first = (float*)(dynamic_shared() + writes_at + row * 2 * PLANE_BYTES);
      UNROLLED for (int i = 0; i < TILE_W; ++i) first[i * SLOTS * 4] = rows[row][i];
    }
    __syncwarp();
  }

  DEVICE Pack read(int row) const {
    const char* first = dynamic_shared() + reads_at + row * 2 * PLANE_BYTES;
    const float4 a = *(const float4*)first, b = *(const float4*)(first + PLANE_BYTES);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

// Adds up the slots that have the same channels, in a fixed order. It reuses the rings' memory.
template <int Rows>
DEVICE void write_block_sums(const float (&acc)[Rows], float* workspace, int channels,
                             int log_packs) {
  float(*staged)[THREADS] = (float(*)[THREADS])dynamic_shared();
  __syncthreads();
  UNROLLED for (int row = 0; row < Rows; ++row) staged[row][threadIdx.x] = acc[row];
  __syncthreads();

  const int packs = 1 << log_packs;
  const int in_block = threadIdx.x & (8 * packs - 1);
  const int channel = blockIdx.x * 8 * packs + in_block;
  if (channel >= channels) return;
  #pragma unroll 1
  for (int row = threadIdx.x / 8 >> log_packs; row < Rows; row += THREADS / 8 >> log_packs) {
    float total = 0;
    #pragma unroll 1
    for (int slot = in_block / 8; slot < SLOTS; slot += packs) {
      const float* column = &staged[row][in_block % 8 * SLOTS + slot];
      UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) total += column[32 * warp];
    }
    workspace[(blockIdx.y * Rows + row) * channels + channel] = total;
  }
}
