"""Opens a run's device, weights and data, and refuses what cannot be trained. It writes nothing."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.data.inventory import BeforeSlowWork
from cudacnn.data.load import load_dataset
from cudacnn.data.provenance import Provenance
from cudacnn.data.sources import Source
from cudacnn.kernels.backend import Backend
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Checkpoint
from cudacnn.system.devices import describe_for_training, open_device
from cudacnn.system.distributed import init_process_group
from cudacnn.system.process_group import ProcessGroup
from cudacnn.training import changes, distillation, resuming
from cudacnn.training.logger import RunLogger
from cudacnn.training.precompiling import precompiling
from cudacnn.training.weights.pretrained import Pretrained, load_pretrained
from cudacnn.training.weights.starting import with_normalisation


class Run(Struct, frozen=True):
    """All that a run starts from. It has a `checkpoint` or `pretrained` weights, or neither."""

    config: Config
    device: str  # as the user named it
    output: Path | None  # None for a new folder
    world: ProcessGroup
    logger: RunLogger
    backend: Backend
    dataset: Dataset
    pretrained: Pretrained | None
    checkpoint: Checkpoint | None
    changes: list[str]  # from the checkpoint's config
    in_place: bool  # whether it goes on in its checkpoint's folder
    cross_validation: Path | None = None  # the folder of the one that it is a fold of

    def resume_command(self, folder: Path) -> str:
        return resuming.resume_command(self.cross_validation or folder / folders.LAST, self.device)


def prepare_run(
    config: Config,
    device: str,
    output: Path | None,
    checkpoint: Checkpoint | None = None,
    quiet: bool = False,
    earlier_folds: Sequence[Provenance] = (),
) -> Run:
    world = init_process_group()
    _require_one_run(world, config, output, checkpoint)
    in_place = bool(checkpoint and output and resuming.is_own(checkpoint, output))
    if output:
        folders.require_free(output, in_place)
    changed = changes.accepted_changes(checkpoint, config) if checkpoint else []
    logger = RunLogger(quiet or world.rank > 0, config.tensorboard)

    @functools.cache
    def opened() -> Backend:
        """Called late, so that a GPU starts while the data is read, but before any long wait."""
        backend = open_device(device, config.train, world)
        ranks = f", on {world.size} ranks" if world.size > 1 else ""
        logger.info(f"device: {describe_for_training(backend)}{ranks}")
        return backend

    def precompile(source: Source | None) -> None:
        if not opened().is_cpu:
            stack.enter_context(precompiling(config, source, opened(), world))

    pretrained = None
    if config.train.weights and not checkpoint:
        opened()  # a broken install is reported before the download
        pretrained = load_pretrained(config, config.train.weights)
    teacher = None if checkpoint else distillation.read_teacher(config)
    with ExitStack() as stack:
        dataset = load_data(config, pretrained, teacher, checkpoint, earlier_folds, precompile)
    backend = opened()
    world.require_same(device=type(backend).__name__, data=dataset.fingerprint)
    if teacher:
        answers = distillation.teacher_answers(teacher, dataset, backend)
        logger.info(f"teacher: {teacher.path}, which has answered for {len(answers):,} images")
        dataset = distillation.with_answers(dataset, world.broadcast(answers))
    elif checkpoint and config.train.teacher:
        dataset = distillation.with_answers(dataset, checkpoint.arrays[distillation.ANSWERS])
    return Run(
        config, device, output, world, logger, backend, dataset, pretrained, checkpoint, changed,
        in_place,
    )  # fmt: skip


def _require_one_run(
    world: ProcessGroup, config: Config, output: Path | None, checkpoint: Checkpoint | None
) -> None:
    """Refuses ranks whose settings differ: a launcher may have meant them as separate runs."""
    if world.size > 1:
        settings = changes.flattened(config)
        settings.pop("data.path", None)  # each machine may have its own copy
        world.require_same(
            **settings,
            folder=(output or folders.RESULTS / config.name).resolve(),
            checkpoint=checkpoint and checkpoint.record.progress.position,
        )


def load_data(
    config: Config,
    pretrained: Pretrained | None,
    teacher: "distillation.Teacher | None",
    checkpoint: Checkpoint | None = None,
    earlier_folds: Sequence[Provenance] = (),
    before_slow_work: BeforeSlowWork = lambda source: None,
) -> Dataset:
    """The data as a run would have it, given the models that it starts from or learns from."""
    dataset = load_dataset(
        config.data,
        resumed=checkpoint.provenance if checkpoint else None,
        ancestor=pretrained.provenance if pretrained else None,
        teacher=teacher.provenance if teacher else None,
        before_slow_work=before_slow_work,
        earlier_folds=earlier_folds,
    )
    scored = {"train.patience": config.train.patience, "vote.every": config.vote.every}
    for key, value in scored.items():
        if value and not dataset.validation:
            raise config.error(key, f"`{key}` needs a validation split")
    if teacher:
        distillation.require_suitable(config, teacher.provenance, dataset)
    if checkpoint:
        changes.require_same_data(checkpoint, dataset)
        return replace(dataset, preprocessing=checkpoint.record.preprocessing)
    if pretrained and not config.data.normalize:
        return with_normalisation(dataset, pretrained)
    return dataset
