// y = function(x * scale + shift) * gate + addend, or the same with the function applied last.
//
// Layout: as in source.cuh. The mask, which may be null, has a byte for each pack of y.
// Threads: as in source.cuh.
// Defines:
//   GATE_TYPE, ADDEND_TYPE, Y_TYPE   element types
//   ACTIVATES_LAST                   whether the function follows the sum, as in an SE-ResNet
#include "squeeze_excite/source.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
excite(SOURCE_PARAMETERS, const GATE_TYPE* __restrict__ gates,
       const ADDEND_TYPE* __restrict__ addend, Y_TYPE* __restrict__ y, u8* __restrict__ mask) {
  wait_for_predecessors();
  const ImageThread thread(descending_image(), pixels, padded_channels, scales, shifts);
  const Pack gate = load_pack(gates + thread.in_gate());
  thread.for_each_pixel(x, addend, [&](u32 at, const Pack& xs, const Pack& added) {
    Pack values;
    FOR_PACK(k) {
      float value = thread.normalised(xs, k);
      value = (ACTIVATES_LAST ? value : activate(value)) * gate[k];
      if (given<ADDEND_TYPE>) value += added[k];
      values[k] = !thread.is_channel(k) ? 0 : ACTIVATES_LAST ? activate(value) : value;
    }
    store_pack(y + at, values);
    if (ACTIVATES_LAST && mask) mask[at / 8] = positive_bits(as_stored(y, values));
  });
}
