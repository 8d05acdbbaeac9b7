// The GEMM main loop of the plain (FMA) and mma (mma.sync) tiers. A block computes a TILE_M x
// TILE_N tile of A B. Its operands pass through shared memory in k-tiles of TILE_K, by a cp.async
// pipeline that is STAGES deep. The caller supplies the function that loads a k-tile.
//
// Turing has no cp.async. There, shared memory holds two k-tiles, and each thread holds its part
// of a third in registers while the loads are in flight.
//
// A block is WARPS_M x WARPS_N warps. In both tiers the accumulators have mma.sync's layout: of
// each 16 x 8 block, lane l holds rows l / 4 and l / 4 + 8, at columns 2 (l % 4) and 2 (l % 4) + 1.
//
// Defines:
//   WORKING_TYPE             the operands' element type; float selects the plain tier
//   TILE_M, TILE_N, TILE_K   the block's tile
//   WARPS_M, WARPS_N         how its warps divide the tile
//   STAGES                   k-tiles in shared memory
//   BLOCKS_PER_SM            the occupancy that the tile was chosen for
//   TURING                   whether the GPU lacks cp.async and the m16n8k16 MMA
#pragma once
#include "gemm/swizzle.cuh"

using Working = WORKING_TYPE;
constexpr int WARPS = WARPS_M * WARPS_N;
constexpr int THREADS = 32 * WARPS;
constexpr int WARP_M = TILE_M / WARPS_M;
constexpr int WARP_N = TILE_N / WARPS_N;
constexpr int STEP_K = sizeof(Working) == 2 ? 16 : 2;  // the K of one set of fragments
constexpr int K_STEPS = TILE_K / STEP_K;
static_assert(WARP_M % 16 == 0 && WARP_N % 16 == 0 && K_STEPS % 2 == 0);
static_assert(TURING ? STAGES == 2 : STAGES >= 2);

// For each 16 rows, the 4 values of each 16 x 8 block in turn.
using Accumulators = float[WARP_M / 16][WARP_N / 2];

// Where this warp's part of the block's tile starts.
DEVICE u32 warp_m0() { return threadIdx.x / 32 / WARPS_N * WARP_M; }
DEVICE u32 warp_n0() { return threadIdx.x / 32 % WARPS_N * WARP_N; }

// One operand's k-tile in shared memory. `Extent` is TILE_M or TILE_N, and rows and columns are
// those of global memory. Consecutive threads copy consecutive 16-byte chunks of a row, and each
// thread copies the chunk at the same position in every pass over the rows and in every panel.
template <Major M, int Extent, int Rows = M == Major::K ? Extent : TILE_K,
          int Columns = M == Major::K ? TILE_K : Extent>
struct OperandTile : Swizzled<Working, Rows, Columns> {
  using Layout = Swizzled<Working, Rows, Columns>;
  static constexpr bool K_MAJOR = M == Major::K;
  static constexpr int ROW_CHUNKS = Layout::ROW_BYTES / 16;
  static constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
  static constexpr int PASSES = ceil_div(Rows, PASS_ROWS);
  static constexpr int PANELS = Columns / Layout::PANEL_WIDTH;

  // The position of this thread's chunk.
  static DEVICE int row(int pass) { return threadIdx.x / ROW_CHUNKS + pass * PASS_ROWS; }
  static DEVICE int column(int panel) {
    return threadIdx.x % ROW_CHUNKS * Layout::CHUNK + panel * Layout::PANEL_WIDTH;
  }

  // Calls visit(pass, panel) for each of this thread's chunks.
  template <class Visit> static DEVICE void for_each_chunk(Visit visit) {
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
        if (Rows % PASS_ROWS == 0 || row(pass) < Rows) visit(pass, panel);
      }
    }
  }

  char* first_chunk;                // this thread's, in the stage that is being filled
  bool in_range;                    // false past the last k-tile, where nothing is copied
  uint4 held[PASSES][PANELS] = {};  // on Turing, the chunks on their way to shared memory

  DEVICE void start_filling(u32 tile, bool exists) {
    first_chunk = dynamic_shared() + opaque(tile + Layout::offset(row(0), column(0)));
    in_range = exists;
  }

  DEVICE uint4* chunk(int pass, int panel) const {
    return (uint4*)(first_chunk + Layout::offset(pass * PASS_ROWS, panel * Layout::PANEL_WIDTH));
  }

  // Starts the copy of one chunk. Unless `valid`, it becomes zeros and `from` is not read.
  DEVICE void copy(int pass, int panel, const Working* from, bool valid) {
    if constexpr (TURING) {
      held[pass][panel] = valid ? __ldg((const uint4*)from) : uint4{};
    } else {
      cp_async(chunk(pass, panel), from, valid, in_range);
    }
  }

  // The same, with no branch, but if `is_constant` it only sets the chunk's first word to `value`.
  DEVICE void copy_or_set(int pass, int panel, const Working* from, bool valid, bool is_constant,
                          u32 value) {
    if constexpr (TURING) {
      copy(pass, panel, from, valid);
      if (is_constant) held[pass][panel].x = value;
    } else {
      cp_async(chunk(pass, panel), from, valid, in_range & !is_constant);
      if (in_range & is_constant) chunk(pass, panel)->x = value;
    }
  }

  // The offset of this thread's first chunk, where the tile starts at (top, left) in a matrix.
  static DEVICE u32 offset_in(u32 width, int top, int left) {
    return (top + row(0)) * width + left + column(0);
  }

  // Copies from a row-major matrix, given the address of this thread's first chunk. A chunk becomes
  // zeros unless exists(row, column), which are counted within the tile.
  template <class Exists> DEVICE void copy_rows(const Working* first, int width, Exists exists) {
    for_each_chunk([&](int pass, int panel) {
      const Working* from = first + i64(width) * (pass * PASS_ROWS);
      copy(pass, panel, from + panel * Layout::PANEL_WIDTH, exists(row(pass), column(panel)));
    });
  }

  DEVICE void store_held() const {
    for_each_chunk([&](int pass, int panel) { *chunk(pass, panel) = held[pass][panel]; });
  }

  // The element at (mn + mn_step, k + k_step), where `mn` is along M for A and along N for B. The
  // steps are constants that share no bits with the thread's own position.
  static DEVICE const char* at(u32 tile, u32 mn, u32 k, u32 mn_step, u32 k_step) {
    if (!K_MAJOR && Extent & (Extent - 1)) mn += mn_step, mn_step = 0;  // here they can share bits
    const u32 own = K_MAJOR ? Layout::offset(mn, k) : Layout::offset(k, mn);
    const u32 step = K_MAJOR ? Layout::offset(mn_step, k_step) : Layout::offset(k_step, mn_step);
    return Layout::address(tile + own, step);
  }
};

// A warp's operands in registers, for one step of STEP_K. A stage, which is an offset into shared
// memory, holds A's tile and then B's.
template <class A, class B, class Element = Working> struct Fragments {
  u32 a[WARP_M / 16][4];
  u32 b[WARP_N / 16][4];

  // Loads 16 x 16 elements. Each group of 8 lanes names one 8 x 8 matrix, by its (mn, k).
  template <class Tile>
  static DEVICE void load_16x16(u32 (&to)[4], u32 tile, u32 mn, u32 k, int mn_step, int k_step) {
    const u32 row = threadIdx.x % 8;
    if constexpr (Tile::K_MAJOR) {
      ldmatrix_x4(to, Tile::at(tile, mn + row, k, mn_step, k_step));
    } else {
      ldmatrix_x4_trans(to, Tile::at(tile, mn, k + row, mn_step, k_step));
    }
  }

  DEVICE void load(u32 stage, int k) {
    // mma.sync orders A's four matrices with M fastest, and B's with K fastest.
    const u32 fast = threadIdx.x / 8 % 2 * 8;
    const u32 slow = threadIdx.x / 16 % 2 * 8;
    UNROLLED for (int i = 0; i < WARP_M / 16; ++i) {
      load_16x16<A>(a[i], stage, warp_m0() + fast, slow, 16 * i, k);
    }
    UNROLLED for (int j = 0; j < WARP_N / 16; ++j) {
      load_16x16<B>(b[j], stage + A::BYTES, warp_n0() + slow, fast, 16 * j, k);
    }
  }

  DEVICE void multiply(Accumulators& acc) const {
    // Turing takes each half of K in its own sweep, so that consecutive MMAs stay independent.
    UNROLLED for (int half = 0; half < (TURING ? 2 : 1); ++half) {
      UNROLLED for (int i = 0; i < WARP_M / 16; ++i) {
        UNROLLED for (int j = 0; j < WARP_N / 8; ++j) {
          float (&d)[4] = (float (&)[4])acc[i][4 * j];
          const u32* b_halves = &b[j / 2][j % 2 * 2];
          if constexpr (TURING) {
            mma_m16n8k8(d, a[i][2 * half], a[i][2 * half + 1], b_halves[half]);
          } else {
            mma_m16n8k16<Element::FORMAT>(d, a[i], b_halves[0], b_halves[1]);
          }
        }
      }
    }
  }
};

// The plain tier: each lane loads the rows of A and the columns of B that its accumulators need.
template <class A, class B> struct Fragments<A, B, float> {
  float2 a[WARP_M / 8];  // x is at k, and y at k + 1
  float2 b[WARP_N / 4];

  template <class Tile> static DEVICE float2 load_two_k(u32 tile, u32 mn, int mn_step, int k) {
    const auto at = [&](int k) { return Tile::at(tile, mn, 0, mn_step, k); };
    if (Tile::K_MAJOR) return *(const float2*)at(k);
    return make_float2(*(const float*)at(k), *(const float*)at(k + 1));
  }

  DEVICE void load(u32 stage, int k) {
    UNROLLED for (int i = 0; i < WARP_M / 8; ++i) {
      a[i] = load_two_k<A>(stage, warp_m0() + threadIdx.x % 32 / 4, 8 * i, k);
    }
    UNROLLED for (int j = 0; j < WARP_N / 4; ++j) {
      const u32 n = warp_n0() + threadIdx.x % 4 * 2 + j % 2;
      b[j] = load_two_k<B>(stage + A::BYTES, n, j / 2 * 8, k);
    }
  }

  DEVICE void multiply(Accumulators& acc) const {
    UNROLLED for (int i = 0; i < WARP_M / 8; ++i) {
      UNROLLED for (int j = 0; j < WARP_N / 4; ++j) {
        float& sum = acc[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
        sum = fmaf(a[i].y, b[j].y, fmaf(a[i].x, b[j].x, sum));
      }
    }
  }
};

// Accumulates k-tiles [begin, end). load_tiles(a, b, k0) gets the two OperandTiles, and must start
// the copies of the k-tile that begins at k0. On return, the block may reuse shared memory.
template <class A, class B, class LoadTiles>
DEVICE void gemm_main_loop(Accumulators& acc, int begin, int end, LoadTiles load_tiles) {
  constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
  A a;
  B b;
  const auto prefetch = [&](int k_tile, int stage, bool among_mmas = true) {
    a.start_filling(stage, k_tile < end);
    b.start_filling(stage + A::BYTES, k_tile < end);
    // A branch would keep the copies from mixing with the MMAs, so there each one is predicated.
    // Turing's loads take the branch all the same, since that needs fewer registers.
    if ((among_mmas && !TURING) || k_tile < end) load_tiles(a, b, k_tile * TILE_K);
    // Commits even past the end, so that the number of groups in flight stays constant.
    if constexpr (!TURING) cp_async_commit();
  };
  const auto wait_for_next_tile = [&] {
    if constexpr (TURING) {
      a.store_held();
      b.store_held();
    } else {
      cp_async_wait<STAGES - 2>();
    }
    __syncthreads();
  };

  #pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) prefetch(begin + i, i * STAGE_BYTES, /*among_mmas=*/false);
  wait_for_next_tile();
  int read_stage = 0;  // both in bytes
  int write_stage = (STAGES - 1) * STAGE_BYTES;
  if (TURING) prefetch(begin + 1, write_stage);
  Fragments<A, B> fragments[2];
  fragments[0].load(0, 0);

  // Fragments are double-buffered, and loaded one step ahead even across k-tiles. So the last
  // step's MMAs hide the latency of the barrier and of the next k-tile's first loads.
  #pragma unroll 1
  for (int k_tile = begin; k_tile < end; ++k_tile) {
    UNROLLED for (int step = 0; step < K_STEPS; ++step) {
      if (step == K_STEPS - 1) {
        wait_for_next_tile();
        write_stage = read_stage;
        read_stage = read_stage == (STAGES - 1) * STAGE_BYTES ? 0 : read_stage + STAGE_BYTES;
        if (TURING) prefetch(k_tile + 2, write_stage);
      }
      fragments[(step + 1) % 2].load(read_stage, (step + 1) % K_STEPS * STEP_K);
      fragments[step % 2].multiply(acc);
      if (!TURING && step == 0) prefetch(k_tile + STAGES - 1, write_stage);
    }
  }
  __syncthreads();  // other warps may still be loading the fragments past the last step
}
