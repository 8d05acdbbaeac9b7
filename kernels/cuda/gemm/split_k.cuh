// Finishes a sum that PARTS blocks share (blockIdx.y), in the same launch and in a fixed order.
//
// Warps with the same place in those blocks meet in a tree, FAN_IN at a node. Each leaves its sums
// in `partials` and counts itself in; the last to arrive adds them all up, from the first to the
// last, and climbs on. Nobody waits. Counters start at 0 and are left at 0.
// One block then reads a whole node, so large sums are DEFERRED to a launch of their own instead.
#pragma once
#include "common/ptx.cuh"

DEVICE int part_begin(int count, int part) { return u64(count) * part / PARTS; }

// True in the one warp of each `team` that now holds the whole sums, or in all if DEFERRED.
template <int Rows, int Columns>
DEVICE bool add_parts(float (&sums)[Rows][Columns], int team, float4* partials, int* counters) {
  constexpr int VECTORS = Rows * Columns / 4, AT_ONCE = VECTORS < 32 ? 32 / VECTORS : 1;
  if (PARTS == 1 || DEFERRED) return true;
  const int lane = threadIdx.x % 32;
  const auto slot = [&](int part) { return partials + u64(team * PARTS + part) * VECTORS * 32 + lane; };
  const auto vector = [&](int i) { return &sums[4 * i / Columns][4 * i % Columns]; };

#pragma unroll 1
  for (int part = blockIdx.y, spacing = 1; spacing < PARTS; spacing *= FAN_IN) {
    const int first = part - part % (spacing * FAN_IN);
    const int members = min(FAN_IN, (PARTS - first + spacing - 1) / spacing);
    if (members == 1) continue;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      float* v = vector(i);
      slot(part)[32 * i] = make_float4(v[0], v[1], v[2], v[3]);
      v[0] = v[1] = v[2] = v[3] = 0;
    }
    __threadfence();
    __syncwarp();
    int* counter = counters + team * PARTS + first + spacing;  // no other node has this second member
    const int earlier = lane == 0 ? atomicAdd(counter, 1) : 0;
    if (__shfl_sync(~0u, earlier, 0) != members - 1) return false;
    if (lane == 0) *counter = 0;
    __threadfence();
    __syncwarp();
#pragma unroll AT_ONCE
    for (int member = 0; member < members; ++member)
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const float4 more = __ldcg(slot(first + member * spacing) + 32 * i);
        float* v = vector(i);
        v[0] += more.x, v[1] += more.y, v[2] += more.z, v[3] += more.w;
      }
    part = first;
  }
  return true;
}
