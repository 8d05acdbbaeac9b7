// One head's loss and its gradient.
//
// Layout: the logits and their gradient are N x PADDED_CLASSES, and `log` is slots x N x 2.
// Threads: a block for each image.
// Defines: only those of the headers.
#include "loss/loss.cuh"

extern "C" __global__ void __launch_bounds__(LOSS_THREADS)
loss(const float* __restrict__ logits, const Target* __restrict__ targets,
     const float* __restrict__ target_table, const Step* __restrict__ step,
     const LossScale* __restrict__ loss_scale, D_LOGITS_TYPE* __restrict__ d_logits,
     float2* __restrict__ log, float smoothing, float weight) {
  wait_for_predecessors();
  const Target target = targets[blockIdx.x];
  const u32 row = blockIdx.x * PADDED_CLASSES, entry = step->slot * gridDim.x + blockIdx.x;
  const float2 result = image_loss(logits + row, target, target_table, smoothing, weight,
                                   scale_of(loss_scale), d_logits + row);
  if (threadIdx.x == 0) log[entry] = result;
}
