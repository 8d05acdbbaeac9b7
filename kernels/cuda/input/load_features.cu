// Makes a batch of feature maps from the rows of a table that the views name.
//
// Layout: a row of `table` is `width` floats without padding, and a map's values start at `column`.
// A row of y is `pixels` pixels, each with CHANNELS channels padded to whole packs.
// Threads: one for each pack of y.
// Defines:
//   Y_TYPE     the element type
//   CHANNELS   of each pixel
//   THREADS    threads in a block
#include "common/numbers.cuh"
#include "common/records.cuh"

constexpr int PIXEL_PACKS = ceil_div(CHANNELS, 8);

extern "C" __global__ void __launch_bounds__(THREADS)
load_features(const float* __restrict__ table, const View* __restrict__ views, Y_TYPE* y, int rows,
              int pixels, int width, int column) {
  wait_for_predecessors();
  const u32 pack = blockIdx.x * THREADS + threadIdx.x;
  const int row = pack / PIXEL_PACKS / pixels;
  if (row >= rows) return;
  const int pixel = pack / PIXEL_PACKS % pixels;
  const int channel = pack % PIXEL_PACKS * 8;

  // The table may hold over 2^31 values.
  const float* from = table + (long long)views[row].image * width + column + pixel * CHANNELS;
  Pack values = {};
  FOR_PACK(k) {
    if (channel + k < CHANNELS) values[k] = from[channel + k];
  }
  store_pack(y + 8 * pack, values);
}
