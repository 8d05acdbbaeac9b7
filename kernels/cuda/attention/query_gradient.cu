// The gradient of attention's queries. It also leaves each query's delta, the dot product of dy and
// y, for key_value_gradient.cu. Tokens that are not queries get zeros.
//
// Layout: as in kernels/ops/attention.py. `deltas` is like `logsumexp`.
// Threads: as in attention.cuh. A block owns queries, and streams the keys and values.
// Defines: those of attention.cuh.
#include "attention/attention.cuh"

// The lanes of a quad share the work, and all get the result.
DEVICE float dot_product(const Source& a, const Source& b, int token) {
  float sum = 0;
  for (int channel = lane() % 4 * 8; channel < HEAD_SIZE; channel += 32) {
    const Pack left = load_pack(a.start + (token * a.stride + channel));
    const Pack right = load_pack(b.start + (token * b.stride + channel));
    FOR_PACK(k) sum += left[k] * right[k];
  }
  return over_row(sum, Sum());
}

extern "C" __global__ void __launch_bounds__(THREADS)
attention_query_gradient(const Working* __restrict__ qkv, const Working* __restrict__ y,
                         const float* __restrict__ logsumexp, const Working* __restrict__ dy,
                         Working* __restrict__ d_qkv, float* __restrict__ deltas, int tokens,
                         int queries, float scale) {
  wait_for_predecessors();
  Working* const q = Source(qkv, tokens, 0, 3).fetch_own(0);
  const Working* const own_dy = Source(dy, queries).fetch_own(1);
  const Source keys(qkv, tokens, 1, 3), values(qkv, tokens, 2, 3);
  float shift[LANE_ROWS], delta[LANE_ROWS];
  FOR_LANE_ROWS(row) {
    const int token = warp_token() + lane_row(row), existing = min(token, queries - 1);
    shift[row] = per_token(logsumexp, queries)[existing] * LOG2_E;
    delta[row] = dot_product(Source(dy, queries), Source(y, queries), existing);
    if (lane() % 4 == 0 && token < queries) per_token(deltas, queries)[token] = delta[row];
  }

  Results dq = {};
  for_each_tile(queries, keys, values, [&](int first, const Working* k, const Working* v) {
    Scores s = {}, ds = {};
    add_dot_products(s, q, k);
    add_dot_products(ds, own_dy, v);
    FOR_ELEMENTS(s, j, i) {
      // A missing key is zeros, but its probability could overflow, and that times zero is NaN.
      const float p = exp2f(s[j][i] * (scale * LOG2_E) - shift[i / 2]);
      ds[j][i] = lane_column(j, i) < tokens - first ? p * (ds[j][i] - delta[i / 2]) : 0;
    }
    add_weighted_rows(dq, ds, k);
  });
  FOR_ELEMENTS(dq, j, i) dq[j][i] = warp_token() + lane_row(i / 2) < queries ? dq[j][i] * scale : 0;
  Head<Working>(d_qkv, tokens, 0, 3).store(dq, q);
}
