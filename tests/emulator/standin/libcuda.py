"""The functions of the CUDA driver API that CuPy and we call, under their C names."""

import ctypes
import functools
import os
from ctypes import c_int
from dataclasses import dataclass

import numpy as np

from tests.emulator import build, rules
from tests.emulator.rules import array_at
from tests.emulator.standin import cubin
from tests.emulator.standin import gpu as status
from tests.emulator.standin.gpu import Status, check, store
from tests.emulator.standin.graphs import GraphFunctions
from tests.emulator.streams import KernelError

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # the one function attribute that we use
DEFAULT_SHARED_BYTES = 48 * 1024
BFLOAT16 = 9  # CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
ERROR_NAMES = {
    status.INVALID_VALUE: "INVALID_VALUE",
    status.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    status.NO_DEVICE: "NO_DEVICE",
    status.INVALID_IMAGE: "INVALID_IMAGE",
    status.ILLEGAL_ADDRESS: "ILLEGAL_ADDRESS",
    803: "SYSTEM_DRIVER_MISMATCH",
}


@dataclass
class Function:
    kernel: cubin.Kernel
    variant: object  # the `compiler.Variant` that it came from
    max_dynamic_shared_bytes: int


class Libcuda(GraphFunctions):
    def __init__(self, gpu):
        self._gpu = gpu
        self.variants = {}  # by cubin: the emulator runs the source, not the machine code
        self.last_function = None

    def cuInit(self):
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        check(self._gpu.settings.gpus and not is_hidden, status.NO_DEVICE)

    def cuDriverGetVersion(self, out):
        store(out, self._gpu.settings.cuda, c_int)

    def cuDeviceGetCount(self, out):
        store(out, self._gpu.settings.gpus, c_int)

    def cuDeviceGet(self, out, index: c_int):
        check(0 <= index < self._gpu.settings.gpus, status.INVALID_DEVICE)
        store(out, index, c_int)

    def cuDeviceGetUuid_v2(self, out, device: c_int):
        array_at(out, 16).fill(device + 1)

    def cuDevicePrimaryCtxRetain(self, out, device: c_int):
        store(out, device + 1)

    def cuGetErrorName(self, code: c_int, out):
        store(out, ctypes.addressof(_error_name(code)))

    def cuGetErrorString(self, code: c_int, out):
        store(out, ctypes.addressof(_error_name(code)))

    def cuModuleLoadData(self, out, image):
        code = cubin.cubin_at(image)
        is_supported = cubin.cuda_major(code) <= self._gpu.settings.cuda // 1000
        check(is_supported, status.INVALID_IMAGE, "the cubin is newer than the driver")
        functions = {
            name: Function(k, self.variants[code], DEFAULT_SHARED_BYTES - k.static_shared_bytes)
            for name, k in cubin.read_kernels(code, self._gpu.card.capability).items()
        }
        self._gpu.create(out, functions)

    def cuModuleUnload(self, module):
        self._gpu.destroy(module)

    def cuModuleGetFunction(self, out, module, name):
        name = ctypes.string_at(name).decode()
        check(name in self._gpu[module], status.NOT_FOUND, f"there is no kernel {name}")
        self.last_function = self._gpu[module][name]
        self._gpu.create(out, self.last_function)

    def cuFuncGetAttribute(self, out, attribute: c_int, function):
        check(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, status.INVALID_VALUE)
        store(out, self._gpu[function].max_dynamic_shared_bytes, c_int)

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        function = self._gpu[function]
        check(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, status.INVALID_VALUE)
        fits = value + function.kernel.static_shared_bytes <= self._gpu.card.shared_bytes
        check(fits, status.INVALID_VALUE, f"{function.kernel.name}: too much shared memory")
        function.max_dynamic_shared_bytes = value

    def cuLaunchKernel(
        self, function, gx: c_int, gy: c_int, gz: c_int, bx: c_int, by: c_int, bz: c_int,
        shared_bytes: c_int, stream, parameters,
    ):  # fmt: skip
        gpu, function, stream = self._gpu, self._gpu[function], self._gpu[stream]
        kernel, sizes = function.kernel, function.kernel.parameter_sizes
        addresses = array_at(parameters, len(sizes), np.uint64).tolist()
        arguments = [array_at(*where).copy() for where in zip(addresses, sizes, strict=True)]
        try:
            dimensions = rules.launch_dimensions((gx, gy, gz), (bx, by, bz), arguments)
            kernel.check_launch(bx * by * bz, shared_bytes, gpu.card)
        except KernelError as error:  # unlike a fault in a running kernel, this is not sticky
            raise Status(status.INVALID_VALUE, str(error)) from None
        is_allowed = shared_bytes <= function.max_dynamic_shared_bytes
        check(is_allowed, status.INVALID_VALUE, f"{kernel.name}: shared memory needs opting in")

        def work():
            # A pointer, or a tensor map, whose first word is one, may reach its whole allocation.
            pointers = [a[:8].view(np.uint64).item() for a in arguments if a.size >= 8]
            spans = list(set(map(gpu.device.find, pointers)) - {None})
            module = _emulated_module(function.variant)
            rules.run_kernel(
                module, kernel.name, dimensions, shared_bytes, gpu.card, arguments, spans
            )

        node = stream.add(kernel.name, (lambda: None) if gpu.settings.dry else work)
        node.waits_first = kernel.has_wait
        if not stream.graph:
            gpu.note_launch([kernel.name])

    def cuEventRecordWithFlags(self, event, stream, is_external: c_int):
        event, stream = self._gpu[event], self._gpu[stream]
        check(stream.graph or not is_external, status.ILLEGAL_STATE, "external, but not captured")
        # In a capture, an ordinary event only orders nodes, and is never timed.
        event.node = stream.add("event", event.stamp if is_external or not stream.graph else None)

    def cuTensorMapEncodeTiled(self, out, dtype: c_int, rank: c_int, data, sizes, strides, box):
        tensor = self._tensor(out, dtype, rank, data, sizes, strides)
        array_at(out, 16, np.int64)[:] = rules.encode_tiled(*tensor, _ints(box, rank))

    def cuTensorMapEncodeIm2col(
        self, out, dtype: c_int, rank: c_int, data, sizes, strides, lower, upper,
        channels: c_int, pixels: c_int, steps,
    ):  # fmt: skip
        tensor = self._tensor(out, dtype, rank, data, sizes, strides)
        traversal = _ints(lower, 2), _ints(upper, 2), _ints(steps, 4)[1:3]
        array_at(out, 16, np.int64)[:] = rules.encode_im2col(*tensor, *traversal, channels, pixels)

    def _tensor(self, out, dtype, rank, data, sizes, strides):
        block = self._gpu.device.find(data)
        check(out % 64 == 0 and dtype == BFLOAT16 and block, status.INVALID_VALUE, "bad tensor map")
        offset = data - block.address
        span = block.part(offset, block.size - offset)
        return span, _ints(sizes, rank, np.uint64), _ints(strides, rank - 1, np.uint64)


_emulated_module = functools.cache(build.kernel_library)


@functools.cache
def _error_name(code):
    return ctypes.create_string_buffer(f"CUDA_ERROR_{ERROR_NAMES.get(code, code)}".encode())


def _ints(address, count, dtype=np.int32):
    return array_at(address, count, dtype).tolist()
