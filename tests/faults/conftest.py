import pytest

from tests import tiny


@pytest.fixture
def config(cli, tmp_path):
    """tiny.yaml in the working folder: 3 epochs of 7 steps, with batch norm and dropout."""
    return tiny.write_config(tmp_path, network=tiny.WITH_NORM, train={"batch_size": 8})


@pytest.fixture
def unbroken(cli, config, tmp_path):
    cli("train", config, "--output", "unbroken")
    return tmp_path / "unbroken"
