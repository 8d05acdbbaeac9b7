import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests import tiny

ROOT = Path(__file__).parent.parent
LINKED = ("layers", "kernels", "configs")


def test_a_wheel_is_whole_without_links_and_trains_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in "cudacnn", *LINKED:
        shutil.copytree(
            ROOT / folder,
            source / folder,
            ignore=shutil.ignore_patterns("__pycache__", *LINKED),
        )
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*.*")}
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        assert {
            name if name.startswith("cudacnn/") else f"cudacnn/{name}" for name in expected
        } <= set(wheel.namelist())

    script = "import cudacnn; cudacnn.train('tiny.yaml'); print(cudacnn.__file__)"
    tiny.write_config(tmp_path, network="lowrank", data={"size": 16})
    where = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert Path(where.decode().strip()).is_relative_to(site)
    assert (tmp_path / "Result/tiny/last.safetensors").exists()


def test_a_clone_without_links_trains(tmp_path):
    clone = tmp_path / "clone"
    for folder in "cudacnn", *LINKED:
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns(*LINKED))
    for link in LINKED:
        (clone / "cudacnn" / link).write_text(f"../{link}")
    script = "import cudacnn.kernels; cudacnn.train('tiny.yaml'); print(cudacnn.kernels.__file__)"
    tiny.write_config(tmp_path, network="lowrank", data={"size": 16})
    where = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(clone)}
    )
    assert Path(where.decode().strip()).is_relative_to(clone)
