"""Starts or resumes what a config asks for: one run, or a cross-validation."""

from pathlib import Path

from cudacnn.config import Config
from cudacnn.training.cross_validation import CrossValidation
from cudacnn.training.preparation import prepare_run
from cudacnn.training.resuming import Resumption
from cudacnn.training.session import train


def start(config: Config, output: str | Path | None, device: str) -> Path:
    folder = Path(output) if output else None
    if config.data.cross_validates:
        return CrossValidation(config, device, folder, resuming=False).run()
    return train(prepare_run(config, device, folder))


def resume(resumption: Resumption, device: str) -> Path:
    config, folder, checkpoint = resumption.config, resumption.folder, resumption.checkpoint
    if config.data.cross_validates and not checkpoint:
        return CrossValidation(config, device, folder, resuming=True).run()
    return train(prepare_run(config, device, folder, checkpoint))
