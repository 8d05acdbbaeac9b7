"""What each check's process runs, in a scratch folder that all the checks share.

A check is a generator of figures. Those that it has yielded survive a later failure or hang.
"""

import importlib.util


class Skipped(Exception):
    """An optional tool is missing."""


class Failed(Exception):
    """The check ran, and its result is wrong."""


def require_pytorch() -> None:
    if not importlib.util.find_spec("torch"):
        raise Skipped("PyTorch is not installed")
    import torch

    if not torch.cuda.is_available():
        raise Skipped(f"PyTorch {torch.__version__} cannot use the GPU")
