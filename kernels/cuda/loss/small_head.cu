// A fully connected layer to a few classes, its loss and its dgrad, in one launch. As three, they
// would each take longer to start than to run.
//
// Layout: as in loss.cu. x, `activated` and dx are N x `inputs`, and `weights` is `inputs` x
// PADDED_CLASSES, where `inputs` includes the padding. `bias` and `activated` may be null.
// Threads: a block for each image, whose threads stride over its inputs. One warp takes the loss.
// Defines:
//   THREADS   threads in a block
#include "common/functions.cuh"
#include "loss/loss.cuh"

using Working = D_LOGITS_TYPE;
constexpr int PACKS = PADDED_CLASSES / 8;

#define FOR_INPUTS(i) _Pragma("unroll 4") for (u32 i = threadIdx.x; i < inputs; i += THREADS)

extern "C" __global__ void __launch_bounds__(THREADS, 1)
small_head(float* __restrict__ logits, const Target* __restrict__ targets,
           const float* __restrict__ target_table, const Step* __restrict__ step,
           const LossScale* __restrict__ loss_scale, Working* __restrict__ d_logits,
           float2* __restrict__ log, float smoothing, float weight, const Working* __restrict__ x,
           const Working* __restrict__ weights, const float* __restrict__ bias,
           const Working* __restrict__ activated, Working* __restrict__ dx, u32 inputs) {
  wait_for_predecessors();
  __shared__ float own_logits[PADDED_CLASSES];
  alignas(16) __shared__ Working own_d_logits[PADDED_CLASSES];
  const Target target = targets[blockIdx.x];
  const u32 entry = step->slot * gridDim.x + blockIdx.x, first = blockIdx.x * inputs;
  const u32 c = threadIdx.x, at = blockIdx.x * PADDED_CLASSES + c;
  const float scale = scale_of(loss_scale), offset = bias && c < PADDED_CLASSES ? bias[c] : 0;

  Pack sums[PACKS] = {};
  FOR_INPUTS(i) {
    const float input = load(x + first + i);
    UNROLLED for (int p = 0; p < PACKS; ++p) {
      const Pack w = load_pack(weights + (i * PADDED_CLASSES + 8 * p));
      FOR_PACK(k) sums[p][k] += input * w[k];
    }
  }
  UNROLLED for (int p = 0; p < PACKS; ++p) {
    const float total = block_sum<THREADS, 8>(reduce_scatter(sums[p]));
    if (c / 8 == p) logits[at] = own_logits[c] = total + offset;
  }

  if (threadIdx.x < LOSS_THREADS) {
    __syncwarp();
    const float2 result =
        image_loss(own_logits, target, target_table, smoothing, weight, scale, own_d_logits);
    if (c == 0) log[entry] = result;
    if (c < PADDED_CLASSES) d_logits[at] = own_d_logits[c];
  }
  __syncthreads();

  FOR_INPUTS(i) {
    float gradient = 0;
    UNROLLED for (int p = 0; p < PACKS; ++p) {
      const Pack w = load_pack(weights + (i * PADDED_CLASSES + 8 * p));
      const Pack dy = load_pack(own_d_logits + 8 * p);
      FOR_PACK(k) gradient += dy[k] * w[k];
    }
    if (activated) gradient *= derivative_from_output(load(activated + first + i));
    store(dx + first + i, gradient * dropout_factor(targets, blockIdx.x, i));
  }
}
