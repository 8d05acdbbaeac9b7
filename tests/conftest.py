import contextlib
import json
import os
import subprocess
from pathlib import Path

import platformdirs
import pytest

TESTS = Path(__file__).parent
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, on small matrices


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Empty but for the CPU's kernels, which all runs share: their names are hashes of their IR."""
    from cudacnn.kernels.cpu.jit.compiler import CACHE_FOLDER

    cache, kernels = tmp_path_factory.mktemp("cache"), platformdirs.user_cache_path("cudacnn-tests")
    with contextlib.suppress(OSError):  # Windows may refuse to make a link
        kernels.mkdir(parents=True, exist_ok=True)
        (cache / CACHE_FOLDER).symlink_to(kernels, target_is_directory=True)
    os.environ["CUDACNN_CACHE"] = str(cache)


@pytest.fixture(autouse=True)
def _hidden_gpu(request, monkeypatch):
    """Tests of the application pin their figures to the CPU, even on a machine with a GPU."""
    of_kernels = request.path.relative_to(TESTS).parts[0] in ("emulator", "kernels", "layers")
    if not (of_kernels or request.node.get_closest_marker("uses_gpu")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr("cudacnn.kernels.cuda.runtime.libcuda._query", lambda question: None)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Makes `tmp_path` the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(empty_folder, capsys):
    """Runs a command in this process, in an empty folder, and requires that exit status.

    `cli.json(...)` adds --json, and returns the parsed output.
    """
    from cudacnn.cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(arguments, returned, out, err)

    run.json = lambda *arguments: json.loads(run(*arguments, "--json").stdout)
    return run
