"""The functions of cuFFT that CuPy calls for us, under their C names."""

import functools
from ctypes import c_int
from dataclasses import dataclass

import numpy as np

from tests.emulator import rules
from tests.emulator.standin.gpu import check, store
from tests.emulator.streams import Stream

REAL, COMPLEX = 0, 4  # CUDA_R_32F and CUDA_C_32F
INVALID_VALUE = 4
# CuPy links to these too, so they must exist.
UNUSED = """cufftExecC2C cufftExecC2R cufftExecD2Z cufftExecR2C cufftExecZ2D cufftExecZ2Z
    cufftGetVersion cufftMakePlan1d cufftMakePlanMany cufftXtExecDescriptorC2C
    cufftXtExecDescriptorZ2Z cufftXtMemcpy cufftXtSetGPUs cufftXtSetWorkArea"""


@dataclass
class Plan:
    shape: tuple[int, ...] = ()
    inverse: bool = False
    stream: Stream | None = None


class Cufft:
    def __init__(self, gpu):
        self._gpu = gpu

    def cufftCreate(self, out):
        self._gpu.create(out, Plan(), c_int)

    def cufftDestroy(self, plan: c_int):
        self._gpu.destroy(plan)

    def cufftSetAutoAllocation(self):
        pass

    def cufftSetWorkArea(self):
        pass

    def cufftXtMakePlanMany(
        self, plan: c_int, rank: c_int, lengths, in_embed, in_stride, in_distance, in_type: c_int,
        out_embed, out_stride, out_distance, out_type: c_int, batch, work_size,
    ):  # fmt: skip
        check({in_type, out_type} == {REAL, COMPLEX}, INVALID_VALUE, "not a real transform")
        check(not in_embed and not out_embed, INVALID_VALUE, "not a dense layout")
        plan = self._gpu[plan]
        plan.shape = (batch, *rules.array_at(lengths, rank, np.int64).tolist())
        plan.inverse = in_type == COMPLEX
        store(work_size, 4096)

    def cufftSetStream(self, plan: c_int, stream):
        self._gpu[plan].stream = self._gpu[stream]

    def cufftXtExec(self, plan: c_int, source, result):
        plan = self._gpu[plan]
        planes, spectrum = (result, source) if plan.inverse else (source, result)
        work = functools.partial(rules.run_fft, plan.shape, planes, spectrum, plan.inverse)
        plan.stream.add("cuFFT", (lambda: None) if self._gpu.settings.dry else work)
