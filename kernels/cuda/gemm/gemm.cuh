// The main loop of the plain and mma tiers: a block multiplies TILE_M x K by K x TILE_N, in
// slices of TILE_K that pass through a ring of STAGES in shared memory.
//
// The block is WARPS_M x WARPS_N warps. In both tiers a warp holds its sums as mma.sync does: of
// every 16 x 8 block, lane l has rows l / 4 and l / 4 + 8, at columns 2 (l % 4) and the next.
// Defines, from tiles.py: those named, RESIDENT blocks a multiprocessor, and the type WORKING.
#pragma once
#include "gemm/swizzle.cuh"

using Working = WORKING;
constexpr bool TENSOR_CORES = sizeof(Working) == 2;
constexpr int WARPS = WARPS_M * WARPS_N, THREADS = 32 * WARPS;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int STEP_K = TENSOR_CORES ? 16 : 2, STEPS = TILE_K / STEP_K;
static_assert(WARP_M % 16 == 0 && WARP_N % 16 == 0 && STEPS % 2 == 0 && STAGES >= 2);

using Sums = float[WARP_M / 16][WARP_N / 2];

DEVICE u32 warp_row() { return threadIdx.x / 32 / WARPS_N * WARP_M; }
DEVICE u32 warp_column() { return threadIdx.x / 32 % WARPS_N * WARP_N; }

// One operand's part of a stage; rows and columns are as in global memory. Neighbouring threads
// copy neighbouring chunks of a row, and each keeps its place in every pass and panel.
template <Major M, int Extent, int Rows = M == Major::K ? Extent : TILE_K,
          int Columns = M == Major::K ? TILE_K : Extent>
struct Operand : Swizzled<Working, Rows, Columns> {
  using Layout = Swizzled<Working, Rows, Columns>;
  static constexpr bool K_MAJOR = M == Major::K;
  static constexpr int CHUNKS = Layout::ROW_BYTES / 16, PASS_ROWS = THREADS / CHUNKS;
  static constexpr int PASSES = ceil_div(Rows, PASS_ROWS), PANELS = Columns / Layout::WIDTH;

  static DEVICE int row(int pass) { return threadIdx.x / CHUNKS + pass * PASS_ROWS; }
  static DEVICE int column(int panel) { return threadIdx.x % CHUNKS * Layout::CHUNK + panel * Layout::WIDTH; }

  // Calls copy(destination, pass, panel) for each of this thread's chunks.
  template <class Copy> static DEVICE void fill(char* tile, Copy copy) {
    char* first = tile + Layout::offset(row(0), column(0));
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        if (Rows % PASS_ROWS == 0 || row(pass) < Rows)
          copy(first + Layout::offset(pass * PASS_ROWS, panel * Layout::WIDTH), pass, panel);
  }

  // Copies from (top, left) on in a dense matrix, with zeros past its edges.
  static DEVICE void fill(char* tile, const Working* matrix, int height, int width, int top, int left) {
    const Working* first = matrix + (u32(top + row(0)) * width + left + column(0));
    fill(tile, [&](char* to, int pass, int panel) {
      copy_async(to, first + (u32(pass * PASS_ROWS) * width + panel * Layout::WIDTH),
                 top + row(pass) < height && left + column(panel) < width);
    });
  }

  static DEVICE const char* at(const char* tile, u32 index, u32 k) {
    return tile + (K_MAJOR ? Layout::offset(index, k) : Layout::offset(k, index));
  }
};

// What a warp holds in registers for one step of STEP_K.
template <class A, class B, bool TensorCores = TENSOR_CORES> struct Fragments {
  u32 a[WARP_M / 16][4], b[WARP_N / 16][4];

  template <class Tile> static DEVICE void load_block(u32 (&to)[4], const char* tile, u32 index, u32 k) {
    const u32 row = threadIdx.x % 8;
    if (Tile::K_MAJOR) load_matrices(to, Tile::at(tile, index + row, k));
    else load_matrices_transposed(to, Tile::at(tile, index, k + row));
  }

  DEVICE void load(const char* stage, int k) {
    const u32 minor = threadIdx.x / 8 % 2 * 8, major = threadIdx.x / 16 % 2 * 8;
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) load_block<A>(a[i], stage, warp_row() + 16 * i + minor, k + major);
#pragma unroll
    for (int j = 0; j < WARP_N / 16; ++j)
      load_block<B>(b[j], stage + A::BYTES, warp_column() + 16 * j + major, k + minor);
  }

  DEVICE void multiply(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i)
#pragma unroll
      for (int j = 0; j < WARP_N / 8; ++j)
        mma_16x8x16((float (&)[4])sums[i][4 * j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
};

template <class A, class B> struct Fragments<A, B, false> {
  float2 a[WARP_M / 8], b[WARP_N / 4];  // each at k and k + 1

  template <class Tile> static DEVICE float2 load_pair(const char* tile, u32 index, u32 k) {
    if (Tile::K_MAJOR) return *(const float2*)Tile::at(tile, index, k);
    return make_float2(*(const float*)Tile::at(tile, index, k), *(const float*)Tile::at(tile, index, k + 1));
  }

  DEVICE void load(const char* stage, int k) {
#pragma unroll
    for (int i = 0; i < WARP_M / 8; ++i) a[i] = load_pair<A>(stage, warp_row() + 8 * i + threadIdx.x % 32 / 4, k);
#pragma unroll
    for (int j = 0; j < WARP_N / 4; ++j)
      b[j] = load_pair<B>(stage + A::BYTES, warp_column() + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, k);
  }

  DEVICE void multiply(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < WARP_M / 8; ++i)
#pragma unroll
      for (int j = 0; j < WARP_N / 4; ++j) {
        float& sum = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
        sum = fmaf(a[i].y, b[j].y, fmaf(a[i].x, b[j].x, sum));
      }
  }
};

// Adds slices [begin, end) to the sums; fill(a, b, k) starts the copies of the one from k on.
// On return, no warp needs the stages any more.
template <class A, class B, class Fill> DEVICE void multiply(Sums& sums, int begin, int end, Fill fill) {
  constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
  char* const ring = dynamic_shared();
  const auto start = [&](int slice, int stage) {
    if (slice < end) fill(ring + stage, ring + stage + A::BYTES, slice * TILE_K);
    copy_commit();
  };
  const auto await_next = [] {
    copy_wait<STAGES - 2>();
    __syncthreads();
  };

#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) start(begin + i, i * STAGE_BYTES);
  await_next();
  int stage = 0, spare = (STAGES - 1) * STAGE_BYTES;
  Fragments<A, B> fragments[2];
  fragments[0].load(ring, 0);

  // Fragments are loaded a step ahead, even across slices, so the barrier has products to hide behind.
#pragma unroll 1
  for (int slice = begin; slice < end; ++slice) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step == STEPS - 1) {
        await_next();
        spare = stage;
        stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
      }
      fragments[(step + 1) % 2].load(ring + stage, (step + 1) % STEPS * STEP_K);
      fragments[step % 2].multiply(sums);
      if (step == 0) start(slice + STAGES - 1, spare);
    }
  }
  __syncthreads();  // the last step loaded fragments that nothing uses
}
