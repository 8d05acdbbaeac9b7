"""A GPU may go on starting while quick data is read, but a bad device never costs a long wait."""

from unittest import mock

import pytest

from cudacnn.data import inventory
from tests.data.files import save_folder


@pytest.fixture
def store(monkeypatch):
    spy = mock.Mock(wraps=inventory.store_as_trained)
    monkeypatch.setattr(inventory, "store_as_trained", spy)
    return spy


def refuse_the_device(cli, *arguments):
    assert "No NVIDIA driver" in cli("train", *arguments, "--device", "cuda", status=1).stderr


def test_a_published_set_is_read_before_the_device_is_needed(cli, store):
    refuse_the_device(cli, "quickstart")
    assert store.called


def test_a_bad_device_is_refused_before_photos_are_decoded(cli, store, tmp_path):
    save_folder(tmp_path / "photos", {"a": 3, "b": 3})
    refuse_the_device(cli, "mnist", "data.path=photos")
    assert not store.called


@pytest.mark.parametrize("recipe, download", [
    ("mnist", "cudacnn.data.inventory.fetch"),
    ("finetune", "cudacnn.training.preparation.load_pretrained"),
])  # fmt: skip
def test_a_bad_device_is_refused_before_a_download(cli, recipe, download, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACNN_CACHE", str(tmp_path / "cache"))
    with mock.patch(download) as fetch:
        refuse_the_device(cli, recipe)
    assert not fetch.called
