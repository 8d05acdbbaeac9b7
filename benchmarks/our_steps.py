"""cudacnn's side of a workload. It does not import PyTorch."""

from benchmarks.workloads import Workload
from cudacnn.config import Config
from cudacnn.kernels.backend import Backend
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.weights.starting import starting_arrays

DATA_BYTES = 300e6  # far past the cache


def loaded_engine(
    workload: Workload,
    config: Config,
    backend: Backend,
    data_bytes: float = DATA_BYTES,
    folds: bool = True,
) -> tuple[LoadedEngine, int]:
    """An engine that is ready to step, and its bytes of memory without the stored images."""
    batch_bytes = workload.batch * workload.side**2 * workload.channels
    dataset = workload.dataset(batches=min(max(int(data_bytes // batch_bytes), 2), 64))
    memory_bound = folds and not backend.is_cpu
    engine = Engine(config, dataset, backend.precision, streams=False, memory_bound=memory_bound)
    size = backend.footprint(engine.programs) - dataset.train.images.nbytes
    return LoadedEngine(engine, backend, starting_arrays(config, dataset, engine.network)), size
