"""Specialises kernels with NVRTC, which needs no GPU, and keeps the cubins on disk.

CuPy's own compile step cannot target sm_90a, and its cache does not see our headers change.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec import Struct

from cudacnn.kernels.backend import DeviceError
from cudacnn.kernels.cache import cached_bytes
from cudacnn.kernels.cuda.launch import Launch
from cudacnn.kernels.host import core_count

SOURCES = Path(__file__).parents[1]
Built = TypeVar("Built")


class Variant(Struct, frozen=True):
    """A .cu file with its defines, which compiles to one cubin."""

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
                texts[name], headers = _read_source(SOURCES, file)
                wanted += [(header, header) for header in headers]
        return texts


@functools.cache
def _read_source(folder: Path, file: str) -> tuple[str, list[str]]:
    """A source file's text and includes. Like a Python module, it is read once in a process."""
    text = (folder / file).read_text(encoding="utf-8")
    return text, re.findall(r'#include "(.+?)"', text)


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


def in_parallel(
    build: Callable[[Variant], Built],
    variants: Sequence[Variant],
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Built]:
    """Builds on every core, while this thread runs `meanwhile`. An error cancels the rest."""
    pool = ThreadPoolExecutor(core_count())
    try:
        results = pool.map(build, variants)
        meanwhile()
        return list(results)
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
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
        *(["--minimal"] if nvrtc_version() >= (12, 4) else []),  # skips headers that we never use
        # Where there is a GPU, NVRTC has a cache of its own, and a hit leaves the log empty.
        *(["--no-cache"] if nvrtc_version() >= (12, 9) else []),
    ]


def run_nvrtc(variant: Variant, capability: int, folder: Path | None = None) -> tuple[bytes, str]:
    """Returns the cubin, and the log in which ptxas reports registers and spills.

    Given the folder that holds a copy of the sources, the cubin gets line info that points there.
    """
    from cuda.bindings import nvrtc

    sources, flags = variant.sources(), _options(capability)
    if folder:
        flags.append("-lineinfo")
        sources = {n: f'#line 1 "{(folder / n).as_posix()}"\n{text}' for n, text in sources.items()}
    names, texts = [name.encode() for name in sources], [text.encode() for text in sources.values()]
    options = [option.encode() for option in flags]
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


def nsight_folder() -> Path | None:
    """Where the user wants each kernel's source and cubin kept, if they are profiling."""
    return Path(folder).absolute() if (folder := os.environ.get("CUDACNN_NSIGHT")) else None


def cubin(variant: Variant, capability: int) -> bytes:
    settings = repr((variant.main(), _options(capability), nvrtc_version()))
    key = hashlib.sha256("\0".join([settings, *variant.sources().values()]).encode()).hexdigest()
    if folder := nsight_folder():
        return _compile_into(folder / f"{Path(variant.file).stem}-{key[:12]}", variant, capability)
    return cached_bytes("kernels", key, lambda: run_nvrtc(variant, capability)[0])


def _compile_into(folder: Path, variant: Variant, capability: int) -> bytes:
    for name, text in {"main.cu": variant.main(), **variant.sources()}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    code, log = run_nvrtc(variant, capability, folder)
    (folder / "main.cubin").write_bytes(code)
    (folder / "ptxas.log").write_text(log, encoding="utf-8")
    return code
