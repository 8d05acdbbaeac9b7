"""What the compiled code of a launch adds to its counts: registers, spills and instructions."""

import math
from collections import Counter

from benchmarks.counts.cubins import Cubin, Instructions, Sass, flops_of, issue_cycles
from benchmarks.counts.work import Work
from cudacnn.kernels.cuda.launch import Launch
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.tensor import ceil_div


def inspect(launch: Launch, work: Work, capability: int) -> tuple[int, dict[str, int | str]]:
    """The cycles that schedulers need to issue it, or 0 if unknown, and notes on its code."""
    cubin = Cubin.of(Variant.of(launch), capability)
    code = cubin.sass(launch.kernel)
    loop = code.main_loop() if launch.flops else code.longest_loop()
    return issue_cycles(_executed(launch, work, code, loop)), {
        "registers": cubin.usage(launch.kernel, "registers"),
        "spill bytes": cubin.usage(launch.kernel, "bytes stack frame"),
        "instructions": code.instructions.total(),
        "in loop": loop.total() if loop else 0,
        "cubin": cubin.path.name,
    }


def _executed(launch: Launch, work: Work, code: Sass, loop: Instructions | None) -> Instructions:
    """The instructions of all warps together; none where a loop's trip count is unknown."""
    block_warps = ceil_div(math.prod(launch.block), 32)
    if not code.loops:
        loop, trips = Counter(), 0.0
    elif work.unit == "wgmma" or not loop:  # with wgmma, warps have roles and issue little
        return Counter()
    elif launch.flops:
        trips = work.flops / flops_of(loop)
    elif "LAST_PACK_CHANNELS" in launch.defines:  # per_channel.cuh's mapping
        _, _, tiles, *_ = launch.arguments
        trips = int(tiles) * launch.grid[0] * block_warps
    else:
        return Counter()
    around, entries = code.instructions - loop, work.tiles * block_warps
    return Counter(
        {name: round(entries * around[name] + trips * loop[name]) for name in code.instructions}
    )
