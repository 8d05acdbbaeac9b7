// Copies row `cursor` of up to four queues to the fixed buffers that a captured step reads.
//
// Layout: the rows are `length0` to `length3` 4-byte words.
// Threads: one for each word of the four rows together. The cursor may move only once every block
// has read it, so the blocks count themselves in `arrivals`, and the last one moves it by `advance`
// and resets the count to 0.
// Defines:
//   THREADS   threads in a block
#include "common/numbers.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
next_batch(int* cursor, int* arrivals, int advance, const u32* queue0, const u32* queue1,
           const u32* queue2, const u32* queue3, u32* current0, u32* current1, u32* current2,
           u32* current3, u32 length0, u32 length1, u32 length2, u32 length3) {
  wait_for_predecessors();
  // Past this barrier the block holds the cursor's value, so it can arrive while it copies.
  __shared__ int row;
  if (threadIdx.x == 0) row = *cursor;
  __syncthreads();

  const u32* const queues[] = {queue0, queue1, queue2, queue3};
  u32* const currents[] = {current0, current1, current2, current3};
  const u32 lengths[] = {length0, length1, length2, length3};
  u32 index = blockIdx.x * THREADS + threadIdx.x, word = 0;
  u32* to = nullptr;
  UNROLLED for (int i = 0; i < 4; ++i) {
    if (index < lengths[i]) {
      word = queues[i][row * lengths[i] + index];
      to = currents[i] + index;
    }
    index -= lengths[i];  // wraps around once the word has been found
  }

  if (threadIdx.x == 0 && atomicAdd(arrivals, 1) == gridDim.x - 1) {
    *arrivals = 0;
    *cursor = row + advance;
  }
  if (to) *to = word;
}
