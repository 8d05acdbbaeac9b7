"""Makes something happen at a chosen moment of a real run, so that no test depends on timing."""

import os
import pkgutil
import signal
from unittest import mock


def before(target, action, call=1):
    """A patch that runs `action` ahead of that call of `target`, a dotted name."""
    original, calls = pkgutil.resolve_name(target), 0

    def trapped(*arguments, **keywords):
        nonlocal calls
        if (calls := calls + 1) == call:
            action()
        return original(*arguments, **keywords)

    return mock.patch(target, trapped)


def single_steps():
    from cudacnn.training.trainer import Trainer

    always_one = property(lambda self: 1, lambda self, length: None)
    return mock.patch.object(Trainer, "_chunk_steps", always_one, create=True)


def every_save():
    """Training waits for the disk, so that no save is skipped for a newer one."""
    from cudacnn.training.checkpoint_writer import CheckpointWriter

    save = CheckpointWriter.save

    def waiting(writer, *arguments):
        writer._interval = 0
        save(writer, *arguments)
        writer._job.exception()

    return mock.patch.object(CheckpointWriter, "save", waiting)


def at_step(step, action):
    """Runs `action` as this process queues that step, from 1. A stop comes within two more."""
    return [single_steps(), before("cudacnn.training.step.loaded.LoadedEngine.queue", action, step)]


def forward_overflows(*numbers):
    """Puts a NaN into one image of those steps of the run, as a sum of two infinities would."""
    import numpy as np

    from cudacnn.training.step.batches import Batches

    draw = Batches.draw

    def planted(batches, epoch, steps, *buffers):
        _, _, views, _ = records = draw(batches, epoch, steps, *buffers)
        chosen = np.isin(np.array(steps) + epoch * batches.lr_schedule.steps, numbers)
        views["warp"][chosen, 0, 0, 1, 3] = np.nan
        return records

    return mock.patch.object(Batches, "draw", planted)


def send(name):
    return lambda: os.kill(os.getpid(), signal.Signals[name])


def fail(error):
    def action():
        raise error

    return action


def arm(patches, rank=None):
    """For the rest of this process, if it is that rank."""
    if rank is None or int(os.environ["PMI_RANK"]) == rank:
        for patch in patches if isinstance(patches, list) else [patches]:
            patch.start()
