"""Merges neighbouring operations, so that fewer kernels run and fewer bytes move.

The passes, in order:

    chains        element-wise operations in a row become one Pointwise, and their gradients one
                  PointwiseGradient
    epilogues     a convolution, or another producer, takes over the Pointwise that follows it, and
                  a dgrad the derivative of the activation before its convolution
    addends       a strided shortcut's gradient is stored without its zeros
    cropping      so is that of a 2 x 2 pooling, where it has an odd last row or column
    statistics    whatever writes a batch norm's input also sums its moments
    accumulation  weight gradients are summed in place, in their destination
    consumers     a producer is paired with a pooling, a batch norm's gradient or a residual sum,
                  which the CUDA kernels fuse and the CPU runs as before
    masks         the ReLU after a residual sum saves a bit of each element for its gradient
    gates         squeeze and excitation computes its map twice, and never stores it
    pooled        a 1 x 1 convolution is fused with a 3 x 3 max pooling, in both directions
    shortcuts     a projection shortcut joins the GEMM that adds it
    depthwise     a depthwise convolution activates its own input, and takes both gradients at once
    back to back  a widening and a narrowing 1 x 1 convolution share their passes over the wide map
    on load       those gradients, and a first layer's wgrad, compute a batch norm's as they load
    heads         a small head's layer, loss and dgrad become one launch

Chains come first, because an activation costs less after a pooling than in the convolution before.
"""

from cudacnn.kernels import ops
from cudacnn.layers.plan.autodiff import Backward
from cudacnn.layers.plan.fusion.accumulation import accumulate_in_place
from cudacnn.layers.plan.fusion.back_to_back import fuse_back_to_back
from cudacnn.layers.plan.fusion.chains import fuse_chains
from cudacnn.layers.plan.fusion.consumers import crop_unpooled_gradients, fuse_consumers
from cudacnn.layers.plan.fusion.depthwise import fuse_depthwise
from cudacnn.layers.plan.fusion.epilogues import fuse_epilogues, fuse_statistics
from cudacnn.layers.plan.fusion.heads import fuse_heads
from cudacnn.layers.plan.fusion.norm_on_load import fuse_norms_into_readers
from cudacnn.layers.plan.fusion.pooled import fuse_pooled_convs
from cudacnn.layers.plan.fusion.residuals import join_shortcuts, save_masks, subsample_addends
from cudacnn.layers.plan.fusion.squeeze_excite import fuse_squeeze_excite


def fuse(
    forward: ops.Program, backward: Backward | None = None, memory_bound: bool = True
) -> list[ops.Op]:
    """Returns one program, which does the work of both. See `StepOptions.memory_bound`."""
    program = fuse_epilogues(fuse_chains(forward, backward))
    if memory_bound:
        program = crop_unpooled_gradients(subsample_addends(program))
    for fusion in fuse_statistics, accumulate_in_place, fuse_consumers, save_masks:
        program = fusion(program)
    program = fuse_squeeze_excite(program, recomputes=memory_bound)
    if memory_bound:
        program = fuse_pooled_convs(program)
    if memory_bound and backward:
        program = fuse_back_to_back(fuse_depthwise(join_shortcuts(program)))
        program = fuse_heads(fuse_norms_into_readers(program))
    unfused = [*forward, *(backward.ops if backward else ())]
    unwritten = {tensor for op in unfused for tensor in op.writes() if not tensor.persistent}
    for op in program:
        unwritten.difference_update(op.writes())
        assert unwritten.isdisjoint(op.reads()), f"fusion lost an input of {type(op).__name__}"
    return program
