// Copies row `cursor` of up to four queues to the fixed buffers that a captured step reads.
//
// Layout: the four rows together are WORDS 4-byte words.
// Threads: a single block, so that one barrier lets every thread read the cursor before it moves.
// Defines:
//   WORDS      the words to copy
//   ADVANCES   whether this launch increments the cursor
//   THREADS    threads in the block
#include "common/segments.cuh"

constexpr int IN_FLIGHT = WORDS < 16 * THREADS ? ceil_div(WORDS, THREADS) : 16;

extern "C" __global__ void __launch_bounds__(THREADS)
next_batch(int* cursor, const u32* queue0, const u32* queue1, const u32* queue2, const u32* queue3,
           u32* current0, u32* current1, u32* current2, u32* current3) {
  const u32* const queues[] = {queue0, queue1, queue2, queue3};
  u32* const currents[] = {current0, current1, current2, current3};
  const int row = *cursor;
  __syncthreads();
  if (ADVANCES && threadIdx.x == 0) *cursor = row + 1;
  #pragma unroll 1
  for (int first = threadIdx.x; first < WORDS; first += IN_FLIGHT * THREADS) {
    u32 words[IN_FLIGHT];
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      words[i] = *locate(queues, row, min(first + i * THREADS, WORDS - 1));
    }
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * THREADS < WORDS) *locate(currents, 0, first + i * THREADS) = words[i];
    }
  }
}
