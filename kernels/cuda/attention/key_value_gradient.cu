// The gradients of attention's keys and values. Its scores are transposed, with a row for each key.
// Computing them here as well as in query_gradient.cu is the price of having no atomics.
//
// Layout: as in query_gradient.cu, which writes the `deltas`.
// Threads: as in attention.cuh. A block owns keys and values, and streams the queries and dy.
// Defines: those of attention.cuh.
#include "attention/attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
attention_key_value_gradient(const Working* __restrict__ qkv, const float* __restrict__ logsumexp,
                             const float* __restrict__ deltas, const Working* __restrict__ dy,
                             Working* __restrict__ d_qkv, int tokens, int queries, float scale) {
  wait_for_predecessors();
  Working* const k = Source(qkv, tokens, 1, 3).fetch_own(0);
  Working* const v = Source(qkv, tokens, 2, 3).fetch_own(1);
  const Source qs = Source(qkv, tokens, 0, 3).first_tokens(queries), dys(dy, queries);
  logsumexp = per_token(logsumexp, queries);
  deltas = per_token(deltas, queries);

  Results dk = {}, dv = {};
  // Each lane loads one query's numbers, a tile ahead. A missing query is zeros, and adds nothing.
  static_assert(TILE_TOKENS <= 32);
  const auto numbers = [&](int query) {
    return query < queries ? make_float2(logsumexp[query], deltas[query]) : float2{};
  };
  float2 next = numbers(lane());
  for_each_tile(tokens, qs, dys, [&](int first, const Working* q, const Working* tile_dy) {
    const float shift = next.x * LOG2_E, delta = next.y;
    next = numbers(first + TILE_TOKENS + lane());
    Scores p = {}, ds = {};
    add_dot_products(p, k, q);
    add_dot_products(ds, v, tile_dy);
    UNROLLED for (int j = 0; j < TILE_TOKENS / 8; ++j) {
      UNROLLED for (int column = 0; column < 2; ++column) {
        const float its_shift = __shfl_sync(FULL_MASK, shift, lane_column(j, column));
        const float its_delta = __shfl_sync(FULL_MASK, delta, lane_column(j, column));
        UNROLLED for (int i = column; i < 2 * LANE_ROWS; i += 2) {
          p[j][i] = exp2f(p[j][i] * (scale * LOG2_E) - its_shift);
          ds[j][i] = p[j][i] * (ds[j][i] - its_delta);
        }
      }
    }
    add_weighted_rows(dv, p, tile_dy);
    add_weighted_rows(dk, ds, q);
  });
  FOR_ELEMENTS(dk, j, i) dk[j][i] *= scale;
  Head<Working>(d_qkv, tokens, 1, 3).store(dk, k);
  Head<Working>(d_qkv, tokens, 2, 3).store(dv, v);
}
