// Deterministic split-K: gridDim.y blocks each accumulate a range of K, and their results are added
// in a fixed order within the same launch.
//
// The warps that hold the same outputs in those blocks form a reduction tree. At each node a warp
// writes its accumulators to the workspace and increments the node's counter. The last to arrive
// adds up all the children in index order and goes on to the parent; the others exit. No warp ever
// waits, so the blocks need not be resident together. Counters start at 0, and are reset to 0.
//
// Defines:
//   SPLIT_K           whether there may be several splits
//   FAN_IN            the children of a node: a power of two
//   SEPARATE_REDUCE   whether a second launch adds up the splits instead. That is quicker for large
//                     tiles, because in the tree a single block reads all of a node's children.
#pragma once
#include "common/partition.cuh"
#include "common/reduce.cuh"

// This block's part of `count` k-tiles.
DEVICE Range split_range(int count) {
  return SPLIT_K ? partition(count, gridDim.y, blockIdx.y) : Range{0, count};
}

// `tree` numbers the warps of one split. Returns whether this warp is to store its accumulators:
// they are the total, or else SEPARATE_REDUCE is set.
template <int Rows, int Columns>
DEVICE bool reduce_splits(float (&acc)[Rows][Columns], int tree, float4* workspace, int* counters) {
  if constexpr (SPLIT_K && !SEPARATE_REDUCE) {
    constexpr int VECTORS = Rows * Columns / 4;
    constexpr int IN_FLIGHT = VECTORS <= 2 ? FAN_IN : VECTORS <= 16 ? 16 / VECTORS : 1;  // children
    const int lane = threadIdx.x % 32;
    const u32 splits = gridDim.y;
    const auto slot = [&](u32 split) {
      return workspace + u64(tree * splits + split) * VECTORS * 32 + lane;
    };
    const auto vector = [&](int i) { return &acc[4 * i / Columns][4 * i % Columns]; };

    // At each level, a node's children are `spacing` splits apart.
    #pragma unroll 1
    for (u32 split = blockIdx.y, spacing = 1; spacing < splits; spacing *= FAN_IN) {
      const u32 first = split & -(spacing * FAN_IN);
      const u32 children = min(((splits - first - 1) >> (__ffs(spacing) - 1)) + 1, u32(FAN_IN));
      if (children == 1) continue;

      UNROLLED for (int i = 0; i < VECTORS; ++i) {
        float* v = vector(i);
        slot(split)[32 * i] = make_float4(v[0], v[1], v[2], v[3]);
        v[0] = v[1] = v[2] = v[3] = 0;
      }
      // A node's counter has the index of its second child, which is second in no other node.
      int* counter = counters + tree * splits + first + spacing;
      __syncwarp();  // so that the first lane releases the whole warp's stores
      const int is_last = lane == 0 && arrives_last(counter, children);
      if (!__shfl_sync(FULL_MASK, is_last, 0)) return false;
      __syncwarp();  // and acquires for the whole warp

      #pragma unroll 1
      for (u32 batch = 0; batch < children; batch += IN_FLIGHT) {
        UNROLLED for (int j = 0; j < IN_FLIGHT * VECTORS; ++j) {
          const u32 child = batch + j / VECTORS;
          const float4* from = slot(first + child * spacing) + j % VECTORS * 32;
          const bool exists = j < VECTORS || child < children;
          const float4 term = exists ? __ldcg(from) : float4{};  // L1 may be stale
          float* v = vector(j % VECTORS);
          v[0] += term.x;
          v[1] += term.y;
          v[2] += term.z;
          v[3] += term.w;
        }
      }
      split = first;
    }
  }
  return true;
}
