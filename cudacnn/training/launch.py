"""Starts or resumes what a config asks for: one run, or a cross-validation."""

from pathlib import Path

from cudacnn.config import Config
from cudacnn.training.preparation import prepare_run
from cudacnn.training.resuming import Resumption
from cudacnn.training.session import train


def start(config: Config, folder: Path | None, device: str) -> Path:
    if config.data.cross_validates:
        return _cross_validate(config, device, folder, resuming=False)
    return train(prepare_run(config, device, folder))


def resume(resumption: Resumption, device: str) -> Path:
    config, folder, checkpoint = resumption.config, resumption.folder, resumption.checkpoint
    if config.data.cross_validates and not checkpoint:
        return _cross_validate(config, device, folder, resuming=True)
    return train(prepare_run(config, device, folder, checkpoint))


def _cross_validate(config: Config, device: str, folder: Path | None, resuming: bool) -> Path:
    from cudacnn.training.cross_validation import CrossValidation  # one run starts without it

    return CrossValidation(config, device, folder, resuming).run()
