// Copies row `cursor` of up to four queues to the fixed buffers that a captured step reads.
//
// Layout: the four rows together are WORDS 4-byte words.
// Threads: each copies UNROLL words. The cursor may move only once every block has read it, so the
// blocks count themselves in `arrivals`, and the last one moves it and resets the count to 0.
// Defines:
//   WORDS      the words to copy
//   ADVANCES   whether this launch increments the cursor
//   UNROLL     words for each thread
//   THREADS    threads in a block
#include "common/segments.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
next_batch(int* cursor, int* arrivals, const u32* queue0, const u32* queue1, const u32* queue2,
           const u32* queue3, u32* current0, u32* current1, u32* current2, u32* current3) {
  const u32* const queues[] = {queue0, queue1, queue2, queue3};
  u32* const currents[] = {current0, current1, current2, current3};
  const int row = *cursor;
  const int first = blockIdx.x * UNROLL * THREADS + threadIdx.x;
  u32 words[UNROLL];
  UNROLLED for (int i = 0; i < UNROLL; ++i) {
    words[i] = *locate(queues, row, min(first + i * THREADS, WORDS - 1));
  }
  UNROLLED for (int i = 0; i < UNROLL; ++i) {
    if (first + i * THREADS < WORDS) *locate(currents, 0, first + i * THREADS) = words[i];
  }

  __syncthreads();
  if (!ADVANCES || threadIdx.x > 0) return;
  __threadfence();  // this block's reads of the cursor come before its arrival
  if (atomicAdd(arrivals, 1) == gridDim.x - 1) {
    *arrivals = 0;
    *cursor = row + 1;
  }
}
