// What attention's three kernels share. They follow FlashAttention-2 (arXiv 2307.08691).
//
// A block owns BLOCK_TOKENS tokens of one head of one image, WARP_TOKENS for each warp. It streams
// all that head's tokens past them, a tile at a time. A warp's scores against a tile exist only in
// its registers, where they become the left operand of the next product. No two warps add to the
// same result, so there are no atomics.
//
// blockIdx.x chooses the tokens, blockIdx.y is the head and blockIdx.z the image. In every tier the
// accumulators have mma.sync's layout: of each 16 x 8 block, lane l holds rows l / 4 and l / 4 + 8,
// at columns 2 (l % 4) and 2 (l % 4) + 1. So a row lies in a quad of four lanes.
//
// Defines:
//   WORKING_TYPE   the element type; float selects the plain tier
//   HEAD_SIZE      a head's channels, a multiple of 8
//   WARPS          warps in a block
//   WARP_TOKENS    tokens that a warp owns, a multiple of 16
//   TILE_TOKENS    tokens in a streamed tile, a multiple of 16
//   TURING         whether the GPU lacks cp.async and the m16n8k16 MMA
#pragma once
#include "common/reduce.cuh"
#include "gemm/mma.cuh"

using Working = WORKING_TYPE;
constexpr int THREADS = 32 * WARPS;
constexpr int BLOCK_TOKENS = WARP_TOKENS * WARPS;
constexpr int LANE_ROWS = WARP_TOKENS / 8;
constexpr int CHUNK = 16 / sizeof(Working);            // elements in one copy
constexpr int PADDED = ceil_div(HEAD_SIZE, 16) * 16;   // with zeros, to a whole number of MMAs
// A row in shared memory is an odd number of chunks, so any 8 consecutive rows cover all the banks.
constexpr int STRIDE = PADDED + CHUNK;
constexpr float LOG2_E = 1.44269504f;

using Scores = float[TILE_TOKENS / 8][2 * LANE_ROWS];  // the warp's tokens x a tile's
using Results = float[PADDED / 8][2 * LANE_ROWS];      // the warp's tokens x the head's channels

// Visits the lane's accumulators. Element i of block j is in the lane's row i / 2.
#define FOR_ELEMENTS(matrix, j, i) \
  UNROLLED for (int j = 0; j < sizeof(matrix) / sizeof(*matrix); ++j) \
    UNROLLED for (int i = 0; i < 2 * LANE_ROWS; ++i)
#define FOR_LANE_ROWS(row) UNROLLED for (int row = 0; row < LANE_ROWS; ++row)

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int lane_row(int row) { return lane() / 4 + 8 * row; }
DEVICE int lane_column(int j, int i) { return 8 * j + lane() % 4 * 2 + i % 2; }
DEVICE int warp_token() { return blockIdx.x * BLOCK_TOKENS + threadIdx.x / 32 * WARP_TOKENS; }

template <class Combine> DEVICE float over_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(FULL_MASK, value, 1));
  return combine(value, __shfl_xor_sync(FULL_MASK, value, 2));
}

// This block's head in a tensor of N x heads x tokens.
template <class T> DEVICE T* per_token(T* tensor, int tokens) {
  return tensor + (i64(blockIdx.z) * gridDim.y + blockIdx.y) * tokens;
}

// This block's head in one of a map's equal parts, such as the keys in qkv.
template <class T> struct Head {
  T* start;
  int stride, tokens;

  DEVICE Head(T* maps, int tokens, int part = 0, int parts = 1)
      : stride(parts * gridDim.y * HEAD_SIZE), tokens(tokens) {
    start = maps + i64(blockIdx.z) * tokens * stride + (part * gridDim.y + blockIdx.y) * HEAD_SIZE;
  }

  DEVICE Head first_tokens(int count) const {
    Head fewer = *this;
    fewer.tokens = count;
    return fewer;
  }

  // Starts the block's copy of some tokens to shared memory. Past the last token it writes zeros.
  template <int Rows> DEVICE void fetch(Working* tile, int first) const {
    constexpr int ROW_CHUNKS = PADDED / CHUNK, CHUNKS = Rows * ROW_CHUNKS;
    UNROLLED for (int pass = 0; pass < CHUNKS; pass += THREADS) {
      const u32 chunk = pass + threadIdx.x;
      const int row = chunk / ROW_CHUNKS, column = chunk % ROW_CHUNKS * CHUNK;
      if (CHUNKS % THREADS && chunk >= CHUNKS) break;
      const bool inside = first + row < tokens && column < HEAD_SIZE;
      const T* const from = start + ((first + row) * stride + column);
      uint4* const to = (uint4*)(tile + row * STRIDE + column);
      if constexpr (TURING) {
        *to = inside ? __ldg((const uint4*)from) : uint4{};
      } else {
        cp_async(to, from, inside);
      }
    }
  }

  // Starts the copy of the block's tokens to its n-th tile, and returns this warp's rows of that.
  DEVICE Working* fetch_own(int n) const {
    const int first_row = 4 * TILE_TOKENS + n * BLOCK_TOKENS;
    Working* const tile = (Working*)dynamic_shared() + first_row * STRIDE;
    fetch<BLOCK_TOKENS>(tile, blockIdx.x * BLOCK_TOKENS);
    return tile + threadIdx.x / 32 * WARP_TOKENS * STRIDE;
  }

  // Stores the warp's tokens. They pass through its own `rows`, so that each store is 16 bytes.
  DEVICE void store(const Results& results, Working* rows) const {
    __syncwarp();
    FOR_ELEMENTS(results, j, i) {
      Working* const pair = rows + lane_row(i / 2) * STRIDE + lane_column(j, i);
      if (i % 2 == 0) store_pair(pair, results[j][i], results[j][i | 1]);
    }
    __syncwarp();
    constexpr int ROW_CHUNKS = HEAD_SIZE / CHUNK;
    UNROLLED for (int pass = 0; pass < WARP_TOKENS * ROW_CHUNKS; pass += 32) {
      const u32 chunk = pass + lane();
      const int row = chunk / ROW_CHUNKS, column = chunk % ROW_CHUNKS * CHUNK;
      if (row >= WARP_TOKENS || warp_token() + row >= tokens) break;
      T* const to = start + ((warp_token() + row) * stride + column);
      *(uint4*)to = *(const uint4*)(rows + row * STRIDE + column);
    }
  }
};

using Source = Head<const Working>;

// Calls visit(first token, a's tile, b's tile) for each tile, while the next one loads. The copies
// of `fetch_own` are complete before the first call. Warps past the first `owned` tokens only load.
template <class Visit>
DEVICE void for_each_tile(int owned, const Source& a, const Source& b, Visit visit) {
  constexpr int TILE = TILE_TOKENS * STRIDE;
  const auto stage = [](int first) {
    return (Working*)dynamic_shared() + u32(first) / TILE_TOKENS % 2 * 2 * TILE;
  };
  const auto fetch = [&](int first) {
    a.fetch<TILE_TOKENS>(stage(first), first);
    b.fetch<TILE_TOKENS>(stage(first) + TILE, first);
    if constexpr (!TURING) cp_async_commit();
  };
  fetch(0);
  #pragma unroll 1
  for (int first = 0; first < a.tokens; first += TILE_TOKENS) {
    if constexpr (!TURING) cp_async_wait<0>();
    __syncthreads();  // this tile has arrived, and every warp has finished with the other stage
    if (first + TILE_TOKENS < a.tokens) fetch(first + TILE_TOKENS);
    if (warp_token() < owned) visit(first, stage(first), stage(first) + TILE);
  }
}

// ---- The two products, on tensor cores

using Operand = u32[WARP_TOKENS / 16][4];  // the warp's tokens x 16

// Adds a b[16 x 16] to two neighbouring blocks of accumulators.
template <Format F>
DEVICE void multiply(float (*blocks)[2 * LANE_ROWS], const Operand& a, const u32 (&b)[4]) {
  UNROLLED for (int m = 0; m < WARP_TOKENS / 16; ++m) UNROLLED for (int j = 0; j < 2; ++j) {
    float(&d)[4] = *(float(*)[4])(blocks[j] + 4 * m);
    mma<Half<F>>(d, a[m], b[2 * j], b[2 * j + 1]);
  }
}

// scores += rows tile^T
template <Format F>
DEVICE void add_dot_products(Scores& scores, const Half<F>* rows, const Half<F>* tile) {
  rows += lane() % 16 * STRIDE + lane() / 16 * 8;
  tile += (lane() % 8 + lane() / 16 * 8) * STRIDE + lane() / 8 % 2 * 8;
  UNROLLED for (int channel = 0; channel < PADDED; channel += 16) {
    Operand a;
    UNROLLED for (int m = 0; m < WARP_TOKENS / 16; ++m) {
      ldmatrix_x4(a[m], rows + 16 * m * STRIDE + channel);
    }
    UNROLLED for (int token = 0; token < TILE_TOKENS; token += 16) {
      u32 b[4];
      ldmatrix_x4(b, tile + token * STRIDE + channel);
      multiply<F>(scores + token / 8, a, b);
    }
  }
}

// results += weights tile. Once rounded, two blocks of accumulators are laid out as an operand.
template <Format F>
DEVICE void add_weighted_rows(Results& results, const Scores& weights, const Half<F>* tile) {
  tile += lane() % 16 * STRIDE + lane() / 16 * 8;
  UNROLLED for (int token = 0; token < TILE_TOKENS; token += 16) {
    Operand a;
    FOR_LANE_ROWS(row) UNROLLED for (int j = 0; j < 2; ++j) {
      const float* const pair = weights[token / 8 + j] + 2 * row;
      a[row / 2][2 * j + row % 2] = round_pair<F>(pair[0], pair[1]);
    }
    UNROLLED for (int channel = 0; channel < PADDED; channel += 16) {
      u32 b[4];
      ldmatrix_x4_trans(b, tile + token * STRIDE + channel);
      multiply<F>(results + channel / 8, a, b);
    }
  }
}

// ---- The same, in the plain tier

DEVICE void add_dot_products(Scores& scores, const float* rows, const float* tile) {
  #pragma unroll 2
  for (int channel = 0; channel < HEAD_SIZE; channel += 4) {
    FOR_ELEMENTS(scores, j, i) {
      const float4 a = *(const float4*)(rows + lane_row(i / 2) * STRIDE + channel);
      const float4 b = *(const float4*)(tile + lane_column(j, i) * STRIDE + channel);
      scores[j][i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, scores[j][i]))));
    }
  }
}

// Each lane of a quad in turn shares the weights that it holds.
DEVICE void add_weighted_rows(Results& results, const Scores& weights, const float* tile) {
  #pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
    FOR_ELEMENTS(weights, j, i) {
      const float weight = __shfl_sync(FULL_MASK, weights[j][i], holder, 4);
      const float* const row = tile + (8 * j + 2 * holder + i % 2) * STRIDE;
      UNROLLED for (int block = 0; block < HEAD_SIZE / 8; ++block) {
        const float2 pair = load_pair(row + lane_column(block, 0));
        results[block][i & ~1] += weight * pair.x;
        results[block][i | 1] += weight * pair.y;
      }
    }
  }
}
