import os
import subprocess

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, on small matrices


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["CUDACNN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder, and requires that exit status."""
    from cudacnn.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(arguments, returned, out, err)

    return run
