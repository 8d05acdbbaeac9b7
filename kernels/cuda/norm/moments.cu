// Partial sums and sums of squares of each channel over the live images, mapped by columns.cuh.
#include "common/columns.cuh"
#include "common/records.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
moments(const X_TYPE* __restrict__ x, const Step* __restrict__ step, float* __restrict__ partials) {
  const Column column;
  const int live_rows = step->live * PIXELS;
  ColumnSums sums;
  FOR_TILES_UPWARDS(tile) {
    Pack values[UNROLL];
    FOR_ROWS(u) values[u] = load_pack(x + column.at(column.row(tile, u).index));
    FOR_ROWS(u) {
      const Row row = column.row(tile, u);
      sums.add_moments(row.own && row.index < live_rows, values[u]);
    }
  }
  sums.write(partials);
}
