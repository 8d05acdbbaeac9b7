"""The real hub client, against a hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import safetensors.numpy

from cudacnn.config import load_config
from cudacnn.config.hub import BACKBONES, REVISIONS
from cudacnn.errors import Failure, InputError
from cudacnn.training.weights.pretrained import load_pretrained

MAIN = "1" * 40
FILES = {
    "model.safetensors": safetensors.numpy.save({"fc.bias": np.ones(2, np.float32)}),
    "config.json": json.dumps(
        {"architecture": "resnet34", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    ).encode(),
}
REFUSALS = {
    "us/gated/": (401, "GatedRepo"),
    "us/absent/": (401, "RepoNotFound"),
    "us/pickled/resolve/main/model": (404, "EntryNotFound"),
    "us/bare/resolve/main/config": (404, "EntryNotFound"),
    "us/model/resolve/v9/": (404, "RevisionNotFound"),
    "us/blocked/": (403, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        *_, revision, file = self.path.split("/")
        refusals = (how for start, how in REFUSALS.items() if self.path[1:].startswith(start))
        status, code = next(refusals, (200, "") if file in FILES else (404, ""))
        self.body = FILES[file] if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", MAIN if revision == "main" else revision)
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("Content-Length", len(self.body))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The paths that the hub has been asked for."""
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.requests, address = [], f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server.requests
    server.shutdown()
    server.server_close()


def weights(name):
    return load_pretrained(load_config("resnet18", [f"train.weights={name}"]), name)


def test_a_backbone_is_fetched_at_its_pinned_revision_beside_a_folder_called_timm(
    requests, tmp_path
):
    (tmp_path / "timm").mkdir()
    assert weights(BACKBONES["resnet18"]).mean == (0.485, 0.456, 0.406)
    assert set(requests) == {
        f"/timm/resnet18.a1_in1k/resolve/{REVISIONS['resnet18']}/model.safetensors"
    }


@pytest.mark.parametrize("name", [BACKBONES["resnet18"], "us/model", f"us/model@{MAIN}", "us/bare"])
def test_a_cached_model_needs_no_network(requests, name):
    first = weights(name)
    assert requests
    requests.clear()
    assert (weights(name).std, requests) == (first.std, [])


def test_a_hub_model_and_its_downloaded_folder_bring_the_same(requests, tmp_path):
    (tmp_path / "downloaded").mkdir()
    for file, content in FILES.items():
        (tmp_path / "downloaded" / file).write_bytes(content)
    for name in "us/model", "downloaded", "downloaded/model.safetensors":
        config = load_config("finetune", ["network=auto", f"train.weights={name}"])
        assert config.layers == load_config("resnet34").layers
        assert (weights(name).mean, weights(name).std) == ((0.5,) * 3, (0.25,) * 3)
    (tmp_path / "downloaded/config.json").write_text('{"pretrained_cfg": {"mean": [1]}}')
    with pytest.raises(InputError, match=r"config\.json is damaged"):
        weights("downloaded")


@pytest.mark.parametrize("name, message", [
    ("us/gated", "is a gated model"),
    ("us/absent", "the hub has no model of that name"),
    ("us/pickled", "is on the hub, but has no model.safetensors"),
    ("us/model@v9", "has no revision `v9`"),
    ("us/blocked", r"is not in the cache, and cannot be downloaded \(403"),
])  # fmt: skip
def test_a_refusal_names_its_cause(requests, name, message):
    with pytest.raises(Failure, match=message):
        weights(name)


def test_a_config_asks_the_hub_only_to_resolve_an_unknown_models_network(requests):
    load_config("resnet18", ["train.weights=us/model"])
    load_config("finetune")
    load_config("finetune", [f"train.weights={BACKBONES['resnet34']}"])
    assert not requests
    load_config("finetune", ["train.weights=us/model"])
    assert set(requests) == {"/us/model/resolve/main/config.json"}


def test_a_mistyped_path_is_not_sent(requests, tmp_path):
    (tmp_path / "Result").mkdir()
    with pytest.raises(InputError, match="neither a file nor a model"):
        weights("Result/secret-project")
    assert not requests
