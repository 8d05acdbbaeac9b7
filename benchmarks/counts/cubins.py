"""What the compiler makes of a kernel: its CPU time, registers, spills and SASS."""

import hashlib
import json
import re
import subprocess
import time
from collections import Counter
from pathlib import Path

from msgspec import Struct

from cudacnn.kernels.cache import cache_root
from cudacnn.kernels.cuda.runtime import compiler
from cudacnn.kernels.cuda.runtime.compiler import Variant

# A warp's instruction holds these pipes for two cycles (64 lanes an SM), and for eight (16 lanes).
HALF_RATE = {
    "F2FP", "FMNMX", "FSEL", "FSET", "FSETP", "HMNMX2", "HSET2", "HSETP2", "I2FP", "IABS", "IADD3",
    "IMNMX", "ISETP", "LEA", "LOP3", "MOV", "P2R", "PLOP3", "PRMT", "R2P", "SEL", "SGXT", "SHF",
    "VIADD", "VIADDMNMX", "VIMNMX",
}  # fmt: skip
EIGHTH_RATE = {"F2F", "F2I", "FRND", "I2F", "MUFU"}
# Of one warp's instruction, by the start of its name. HFMA2.MMA is how ptxas loads a constant.
FLOPS = {"HMMA.16816": 4096, "HMMA.1688": 2048, "HFMA2.MMA": 0, "HFMA2": 128, "FFMA": 64}
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*?);")

Instructions = Counter[str]


def flops_of(instructions: Instructions) -> int:
    return sum(
        count * next((flops for start, flops in FLOPS.items() if name.startswith(start)), 0)
        for name, count in instructions.items()
    )


def issue_cycles(instructions: Instructions) -> int:
    """The fewest cycles in which one scheduler can issue these for one warp."""

    def among(pipe: set[str]) -> int:
        return sum(count for name, count in instructions.items() if name.split(".")[0] in pipe)

    return max(instructions.total(), 2 * among(HALF_RATE), 8 * among(EIGHTH_RATE))


class Sass(Struct, frozen=True):
    instructions: Instructions
    loops: list[Instructions]

    @classmethod
    def parse(cls, listing: str, kernel: str) -> "Sass":
        """Reads nvdisasm's output. A loop runs from a label to a later branch back to it."""
        names: list[str] = []
        labels, loops = dict[str, int](), list[Instructions]()
        code = listing.split(f"\n.text.{kernel}:")[1].split("\n.text.")[0]
        for line in code.splitlines():
            if label := re.match(r"(\.L_\w+):", line):
                labels[label[1]] = len(names)
            elif (found := INSTRUCTION.match(line)) and found[1] != "NOP":
                names.append(found[1])
                goal = re.search(r"\.L_\w+", found[2]) if found[1].startswith("BRA") else None
                # Every kernel ends in a branch to itself, which is not a loop.
                if goal and len(body := names[labels.get(goal[0], len(names)) :]) > 1:
                    loops.append(Counter(body))
        return cls(Counter(names), loops)

    def main_loop(self) -> Instructions | None:
        """The shortest loop that holds most of the arithmetic of any loop."""
        most = max(map(flops_of, self.loops), default=0)
        busy = [loop for loop in self.loops if 2 * flops_of(loop) > most]
        return min(busy, key=Counter.total, default=None)

    def longest_loop(self) -> Instructions | None:
        return max(self.loops, key=Counter.total, default=None)


class Cubin(Struct, frozen=True):
    path: Path
    log: str
    cpu_seconds: float

    @classmethod
    def of(cls, variant: Variant, capability: int) -> "Cubin":
        """Compiles a variant once, and keeps it with its time in the kernel cache's folder."""
        tools = Path(compiler.__file__).read_text("utf-8"), compiler.nvrtc_version()
        key = repr((variant.main(), variant.sources(), capability, tools))
        name = f"{Path(variant.file).stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.cubin"
        path = cache_root() / "counts" / name
        record = path.with_suffix(".json")
        if not record.exists():
            started = time.process_time()
            code, log = compiler.run_nvrtc(variant, capability)
            seconds = time.process_time() - started
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(code)
            record.write_text(json.dumps([log, seconds]))
        return cls(path, *json.loads(record.read_text()))

    def usage(self, kernel: str, unit: str) -> int:
        """A figure from ptxas's report, such as "registers" or "bytes spill stores"."""
        report = self.log.split(f"entry function '{kernel}'")[1]
        return int(re.findall(rf"(\d+) {unit}", report)[0])

    def sass(self, kernel: str) -> Sass:
        from cuda.pathfinder import find_nvidia_binary_utility

        listing = self.path.with_suffix(".sass")
        if not listing.exists():
            nvdisasm = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"
            command = [nvdisasm, "-c", "-ndf", self.path]
            listing.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
        return Sass.parse(listing.read_text(), kernel)
