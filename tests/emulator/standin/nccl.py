"""The functions of NCCL that CuPy calls for us, under their C names. MPI carries the sums."""

from ctypes import c_int

import numpy as np

from tests.emulator.rules import array_at
from tests.emulator.standin.gpu import store

FLOAT32, SUM = 7, 0
UNIQUE_ID_BYTES = 128
# CuPy links to these too, so they must exist.
UNUSED = """ncclAllGather ncclBcast ncclBroadcast ncclCommAbort ncclCommCount ncclCommCuDevice
    ncclCommGetAsyncError ncclCommInitAll ncclCommSplit ncclCommUserRank ncclGetErrorString
    ncclGroupEnd ncclGroupStart ncclRecv ncclReduce ncclReduceScatter ncclSend"""


class Nccl:
    def __init__(self, gpu):
        self._gpu = gpu

    def ncclGetVersion(self, out):
        store(out, 22707, c_int)

    def ncclGetUniqueId(self, out):
        array_at(out, UNIQUE_ID_BYTES).fill(1)

    def ncclCommInitRankConfig(self, out, ranks: c_int, rank: c_int):
        """The unique id comes between `ranks` and `rank`, but is passed on the stack."""
        assert 0 <= rank < ranks
        self._gpu.communicates = ranks > 1
        self._gpu.create(out, ranks)

    def ncclCommDestroy(self, communicator):
        self._gpu.destroy(communicator)

    def ncclAllReduce(
        self, source, result, count, dtype: c_int, operation: c_int, communicator, stream
    ):
        gpu = self._gpu
        assert (dtype, operation) == (FLOAT32, SUM)
        assert gpu.device.find(source, 4 * count) and gpu.device.find(result, 4 * count)
        ranks = gpu[communicator]

        def work():
            sums = array_at(result, count, np.float32)
            sums[:] = array_at(source, count, np.float32)
            if ranks > 1:
                from mpi4py import MPI

                MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, sums)

        gpu[stream].add("NCCL", work)
