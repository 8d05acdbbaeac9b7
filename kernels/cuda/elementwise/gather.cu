// Moves elements by table from up to eight sources, whose rows lie side by side.
//
// Layout: rows of y are ROW_PACKS packs. The table has the stored offset of each element's
// source, or -1; with WHOLE_PACKS, only that of each pack's first. It is an argument, so that
// moves between the same shapes share a kernel.
// Threads: one for each pack of y. With IN_PLACE, the addend is y.
#include "common/lengths.cuh"

using Source = const SOURCE_TYPE*;

extern "C" __global__ void __launch_bounds__(THREADS)
gather(const int* __restrict__ table, const ADDEND_TYPE* addend, Y_TYPE* y, Source source0,
       Source source1, Source source2, Source source3, Source source4, Source source5,
       Source source6, Source source7) {
  const Source sources[] = {source0, source1, source2, source3, source4, source5, source6, source7};
  const u32 pack = blockIdx.x * THREADS + threadIdx.x;
  if (pack >= ROWS * ROW_PACKS) return;
  const int row = pack / ROW_PACKS, entry = pack % ROW_PACKS;

  Pack values = {};
  bool touched = false;
  if constexpr (WHOLE_PACKS) {
    touched = table[entry] >= 0;
    if (touched) values = load_pack(locate(sources, row, table[entry]));
  } else {
    const int4 low = ((const int4*)table)[2 * entry], high = ((const int4*)table)[2 * entry + 1];
    const int from[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    FOR_PACK(k) {
      const float value = load(locate(sources, row, max(from[k], 0)));  // no branch: 8 in flight
      if (from[k] >= 0) values[k] = value, touched = true;
    }
  }
  if (IN_PLACE && !touched) return;
  const Pack added = load_pack(addend + 8 * pack);
  if (given<ADDEND_TYPE>) FOR_PACK(k) values[k] += added[k];
  store_pack(y + 8 * pack, values);
}
