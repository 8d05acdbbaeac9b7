// Gathers each row of y, through an index table, from the concatenated rows of up to 8 sources.
//
// Layout: y is `packs` packs, in rows of `row_packs`, and the sources' rows have `length0` to
// `length7` elements. For each element of a row, `table` has its offset in the concatenation, or -1
// for a zero. The table and the sizes are arguments, so that most gathers share one kernel.
// Threads: one for each pack of y.
// Defines:
//   SOURCE_TYPE, ADDEND_TYPE, Y_TYPE   element types
//   SOURCES                            how many are given
//   WHOLE_PACKS                        packs move whole, so the table has one entry for each
//   IN_PLACE                           the addend is y, so packs that gain nothing are skipped
//   THREADS                            threads in a block
#include "common/divisor.cuh"
#include "common/numbers.cuh"

using Source = const SOURCE_TYPE*;

extern "C" __global__ void __launch_bounds__(THREADS)
gather(const int* __restrict__ table, const ADDEND_TYPE* addend, Y_TYPE* y, u32 packs,
       Divisor row_packs, Source source0, Source source1, Source source2, Source source3,
       Source source4, Source source5, Source source6, Source source7, int length0, int length1,
       int length2, int length3, int length4, int length5, int length6, int length7) {
  wait_for_predecessors();
  const Source sources[] = {source0, source1, source2, source3, source4, source5, source6, source7};
  const int lengths[] = {length0, length1, length2, length3, length4, length5, length6, length7};
  const u32 pack = blockIdx.x * THREADS + threadIdx.x;
  if (pack >= packs) return;
  const int row = pack / row_packs;
  const int entry = pack % row_packs;
  const auto locate = [&](int offset) {
    Source found = sources[0] + row * lengths[0] + offset;
    UNROLLED for (int i = 1; i < SOURCES; ++i) {
      offset -= lengths[i - 1];
      if (offset >= 0) found = sources[i] + row * lengths[i] + offset;
    }
    return found;
  };

  Pack values = {};
  bool gathered = false;
  if constexpr (WHOLE_PACKS) {
    gathered = table[entry] >= 0;
    if (gathered) values = load_pack(locate(table[entry]));
  } else {
    const int4 low = ((const int4*)table)[2 * entry];
    const int4 high = ((const int4*)table)[2 * entry + 1];
    const int offsets[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    FOR_PACK(k) {
      // The load is outside the branch, so that all 8 are in flight together.
      const float value = load(locate(max(offsets[k], 0)));
      if (offsets[k] >= 0) {
        values[k] = value;
        gathered = true;
      }
    }
  }
  if (IN_PLACE && !gathered) return;

  const Pack added = load_pack(addend + 8 * pack);
  if (given<ADDEND_TYPE>) {
    FOR_PACK(k) values[k] += added[k];
  }
  store_pack(y + 8 * pack, values);
}
