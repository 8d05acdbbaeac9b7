// Deterministic split-K: SPLIT_K blocks (blockIdx.y) each accumulate a range of K, and their
// results are added in a fixed order within the same launch.
//
// The warps that hold the same outputs in those blocks form a reduction tree. At each node a warp
// writes its accumulators to the workspace and increments the node's counter. The last to arrive
// adds up all the children in index order and goes on to the parent; the others exit. No warp ever
// waits, so the blocks need not be resident together. Counters start at 0, and are reset to 0.
//
// Defines:
//   SPLIT_K           the number of splits
//   FAN_IN            the children of a node
//   SEPARATE_REDUCE   whether a second launch adds up the splits instead. That is quicker for large
//                     tiles, because in the tree a single block reads all of a node's children.
#pragma once
#include "common/reduce.cuh"

// The first of `count` k-tiles that belongs to the given split.
DEVICE int split_begin(int count, int split) { return u64(count) * split / SPLIT_K; }

// `tree` numbers the warps of one split. Returns whether this warp is to store its accumulators:
// they are the total, or else SEPARATE_REDUCE is set.
template <int Rows, int Columns>
DEVICE bool reduce_splits(float (&acc)[Rows][Columns], int tree, float4* workspace, int* counters) {
  constexpr int VECTORS = Rows * Columns / 4;
  constexpr int CHILDREN_IN_FLIGHT = VECTORS < 32 ? 32 / VECTORS : 1;
  if (SPLIT_K == 1 || SEPARATE_REDUCE) return true;
  const int lane = threadIdx.x % 32;
  const auto slot = [&](int split) {
    return workspace + u64(tree * SPLIT_K + split) * VECTORS * 32 + lane;
  };
  const auto vector = [&](int i) { return &acc[4 * i / Columns][4 * i % Columns]; };

  // At each level, a node's children are `spacing` splits apart.
  #pragma unroll 1
  for (int split = blockIdx.y, spacing = 1; spacing < SPLIT_K; spacing *= FAN_IN) {
    const int first = split - split % (spacing * FAN_IN);
    const int children = min(FAN_IN, (SPLIT_K - first + spacing - 1) / spacing);
    if (children == 1) continue;

    UNROLLED for (int i = 0; i < VECTORS; ++i) {
      float* v = vector(i);
      slot(split)[32 * i] = make_float4(v[0], v[1], v[2], v[3]);
      v[0] = v[1] = v[2] = v[3] = 0;
    }
    __threadfence();  // release: the stores above are visible before the counter moves
    __syncwarp();

    // A node's counter has the index of its second child, which is second in no other node.
    int* counter = counters + tree * SPLIT_K + first + spacing;
    const int arrived = lane == 0 ? atomicAdd(counter, 1) : 0;
    if (__shfl_sync(FULL_MASK, arrived, 0) != children - 1) return false;
    if (lane == 0) *counter = 0;
    __threadfence();  // acquire
    __syncwarp();

    #pragma unroll CHILDREN_IN_FLIGHT
    for (int child = 0; child < children; ++child) {
      UNROLLED for (int i = 0; i < VECTORS; ++i) {
        const float4 term = __ldcg(slot(first + child * spacing) + 32 * i);  // L1 may be stale
        float* v = vector(i);
        v[0] += term.x;
        v[1] += term.y;
        v[2] += term.z;
        v[3] += term.w;
      }
    }
    split = first;
  }
  return true;
}
