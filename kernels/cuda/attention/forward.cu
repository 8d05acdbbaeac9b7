// Attention's forward pass, with an online softmax. Each query keeps its largest score so far and
// its total weight, and rescales its sums when a tile of keys raises that largest score.
//
// Layout: as in kernels/ops/attention.py. `logsumexp` may be null.
// Threads: as in attention.cuh. A block owns queries, and streams the keys and values.
// Defines: those of attention.cuh.
#include "attention/attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
attention(const Working* __restrict__ qkv, Working* __restrict__ y, float* __restrict__ logsumexp,
          int tokens, int queries, float scale) {
  wait_for_predecessors();
  const float MINUS_INFINITY = __uint_as_float(0xFF800000), rate = scale * LOG2_E;
  Working* const q = Source(qkv, tokens, 0, 3).fetch_own(0);
  const Source keys(qkv, tokens, 1, 3), values(qkv, tokens, 2, 3);

  Results results = {};
  float largest[LANE_ROWS], total[LANE_ROWS] = {};  // `largest` is in the exponent's units
  FOR_LANE_ROWS(row) largest[row] = MINUS_INFINITY;
  for_each_tile(queries, keys, values, [&](int first, const Working* k, const Working* v) {
    Scores s = {};
    add_dot_products(s, q, k);
    if (tokens - first < TILE_TOKENS) {
      FOR_ELEMENTS(s, j, i) if (lane_column(j, i) >= tokens - first) s[j][i] = MINUS_INFINITY;
    }
    float own[LANE_ROWS], decay[LANE_ROWS];
    FOR_ELEMENTS(s, j, i) own[i / 2] = j + i % 2 ? fmaxf(own[i / 2], s[j][i]) : s[j][i];
    FOR_LANE_ROWS(row) {
      const float raised = fmaxf(largest[row], over_row(own[row], Max()) * rate);
      decay[row] = exp2f(largest[row] - raised);
      largest[row] = raised;
      total[row] *= decay[row];
    }
    FOR_ELEMENTS(s, j, i) total[i / 2] += s[j][i] = exp2f(s[j][i] * rate - largest[i / 2]);
    FOR_ELEMENTS(results, j, i) results[j][i] *= decay[i / 2];
    add_weighted_rows(results, s, v);
  });

  float inverse[LANE_ROWS];
  FOR_LANE_ROWS(row) {
    const float sum = over_row(total[row], Sum());
    inverse[row] = 1 / sum;
    const int token = warp_token() + lane_row(row);
    if (logsumexp && lane() % 4 == 0 && token < queries) {
      per_token(logsumexp, queries)[token] = largest[row] * (1 / LOG2_E) + logf(sum);
    }
  }
  FOR_ELEMENTS(results, j, i) results[j][i] *= inverse[i / 2];
  Head<Working>(y, queries).store(results, q);
}
