"""Specialises kernels with NVRTC, which needs no GPU, and keeps the cubins on disk.

CuPy's own compile step cannot target sm_90a, and its cache does not see our headers change.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from cudacnn.kernels.backend import DeviceError
from cudacnn.kernels.cache import cache_root
from cudacnn.kernels.cuda.launch import Launch

SOURCES = Path(__file__).parents[1]
DIGEST_BYTES = 32
Built = TypeVar("Built")


@dataclass(frozen=True)
class Variant:
    """A .cu file with its defines: what one run of a compiler turns into code."""

    file: str
    defines: str

    @classmethod
    def of(cls, launch: Launch) -> "Variant":
        lines = (f"#define {name} {literal(value)}\n" for name, value in launch.defines.items())
        return cls(launch.file, "".join(lines))

    def main(self) -> str:
        return f'{self.defines}#include "{Path(self.file).name}"\n'

    def sources(self) -> dict[str, str]:
        """The text of the file and of all that it includes, by the name in each #include."""
        texts: dict[str, str] = {}
        wanted = [(Path(self.file).name, self.file)]
        for name, file in wanted:
            if name not in texts:
                texts[name] = text = (SOURCES / file).read_text(encoding="utf-8")
                wanted += [(header, header) for header in re.findall(r'#include "(.+?)"', text)]
        return texts


def literal(value: int | float | str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        if not np.isfinite(single):  # C++ has no literal for these
            return f"__builtin_bit_cast(float, {single.view(np.uint32):#x}u)"
        text = f"{float(single)!r}f"
    else:
        text = str(int(value))
    return f"({text})" if text.startswith("-") else text


def architecture(capability: int) -> str:
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def in_parallel(build: Callable[[Variant], Built], variants: Sequence[Variant]) -> list[Built]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(build, variants))


def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def _options(capability: int) -> list[str]:
    return [
        f"-arch={architecture(capability)}",
        "-std=c++17",
        "-default-device",
        "-ftz=true",
        "-Xptxas=-v",
        # Where there is a GPU, NVRTC has a cache of its own, and a hit leaves the log empty.
        *(["--no-cache"] if nvrtc_version() >= (12, 9) else []),
    ]


def run_nvrtc(variant: Variant, capability: int) -> tuple[bytes, str]:
    """The cubin, and the log, in which ptxas counts registers and spills."""
    from cuda.bindings import nvrtc

    sources = variant.sources()
    names, texts = [name.encode() for name in sources], [text.encode() for text in sources.values()]
    options = [option.encode() for option in _options(capability)]
    _, program = nvrtc.nvrtcCreateProgram(
        variant.main().encode(), b"main.cu", len(names), texts, names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(
                f"NVRTC {'.'.join(map(str, nvrtc_version()))} cannot compile {variant.file} for "
                f"{architecture(capability)}. A GPU newer than NVRTC needs a newer cuda-toolkit "
                f"package; anything else is a bug in cudacnn.\n{report}"
            )
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin(variant: Variant, capability: int) -> bytes:
    """An entry starts with its own digest, so a damaged one is compiled again."""
    key = repr((variant.main(), variant.sources(), _options(capability), nvrtc_version()))
    path = cache_root() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
            return entry[DIGEST_BYTES:]
    code, _ = run_nvrtc(variant, capability)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code
