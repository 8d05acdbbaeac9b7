// Combines two tensors element by element, and the gradient of that. A sum of one term is a cast.
//
// Layout: flat tensors of one shape. Every mode maps the zeros of the padding to zeros.
// Threads: one for each pack. The size is an argument, so that all shapes share one kernel.
// Defines:
//   MERGE                                      a member of Merge
//   A_TYPE, B_TYPE, Y_TYPE, DA_TYPE, DB_TYPE   element types; dy has y's
//   THREADS                                    threads in a block
#include "common/numbers.cuh"

enum class Merge { sum, product, max, min };
constexpr Merge MODE = Merge::MERGE;

// For max and min. A tie selects a, and a NaN in either operand is passed on.
DEVICE bool selects_a(float a, float b) { return a != a || (MODE == Merge::max ? a >= b : a <= b); }

extern "C" __global__ void __launch_bounds__(THREADS)
merge(const A_TYPE* __restrict__ as, const B_TYPE* __restrict__ bs, Y_TYPE* __restrict__ ys,
      int packs, float a_weight, float b_weight) {
  wait_for_predecessors();
  const int pack = blockIdx.x * THREADS + threadIdx.x;
  if (pack >= packs) return;
  const Pack a = load_pack(as + 8 * pack);
  const Pack b = load_pack(bs + 8 * pack);
  Pack y;
  FOR_PACK(k) {
    if (MODE == Merge::sum) {
      y[k] = a_weight * a[k] + b_weight * b[k];
    } else if (MODE == Merge::product) {
      y[k] = a[k] * b[k];
    } else {
      y[k] = selects_a(a[k], b[k]) ? a[k] : b[k];
    }
  }
  store_pack(ys + 8 * pack, y);
}

extern "C" __global__ void __launch_bounds__(THREADS)
merge_gradient(const A_TYPE* __restrict__ as, const B_TYPE* __restrict__ bs,
               const Y_TYPE* __restrict__ dys, DA_TYPE* __restrict__ das, DB_TYPE* __restrict__ dbs,
               int packs) {
  wait_for_predecessors();
  const int pack = blockIdx.x * THREADS + threadIdx.x;
  if (pack >= packs) return;
  const Pack a = load_pack(as + 8 * pack);
  const Pack b = load_pack(bs + 8 * pack);
  const Pack dy = load_pack(dys + 8 * pack);
  Pack da, db;
  FOR_PACK(k) {
    da[k] = dy[k] * (MODE == Merge::product ? b[k] : selects_a(a[k], b[k]));
    db[k] = dy[k] * (MODE == Merge::product ? a[k] : !selects_a(a[k], b[k]));
  }
  store_pack(das + 8 * pack, da);
  store_pack(dbs + 8 * pack, db);
}
