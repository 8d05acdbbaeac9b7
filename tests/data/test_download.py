import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from cudacnn.data.download import REMOTES, Remote
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.errors import Failure
from tests.data.files import cifar_bytes, noise, save_idx


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def faults():
    """What goes wrong with each of the next requests: an HTTP status, or "cut" for a short body."""
    return []


@pytest.fixture
def publish(site, faults, tmp_path, monkeypatch):
    """Points a data set's name at a loopback server for the files now in `site`."""
    monkeypatch.setenv("CUDACNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("cudacnn.data.download.RETRY_SECONDS", (0, 0, 0))

    class Unreliable(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not faults:
                super().do_GET()
            elif (fault := faults.pop(0)) == "cut":
                self.send_head().close()
            else:
                self.send_error(fault)

    server = HTTPServer(("127.0.0.1", 0), partial(Unreliable, directory=site))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def publish(name, classes=None):
        md5s = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in site.iterdir()}
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(REMOTES, name, Remote(url, md5s, classes))
        return DataOptions(dataset=name)

    yield publish
    server.shutdown()
    server.server_close()


def test_downloads_once_and_recovers_from_failures(site, publish):
    save_idx(site, zipped=True)
    options = publish("fashion-mnist", ("hat", "boot"))
    labels = site / "t10k-labels-idx1-ubyte.gz"
    labels.write_text("a proxy's login page")
    with pytest.raises(Failure, match="checksum"):
        load_dataset(options)
    labels.unlink()
    with pytest.raises(Failure, match=r"404.*data\.path"):
        load_dataset(options)
    save_idx(site, zipped=True)
    assert load_dataset(options).classes == ("hat", "boot")
    labels.unlink()
    assert len(load_dataset(options).test) == 6


def test_a_download_is_tried_four_times_unless_the_file_is_missing(site, publish, faults, capsys):
    save_idx(site, zipped=True)
    options = publish("mnist")
    for faults[:], untried in ([404, 503], [503]), ([503] * 5, [503]):
        with pytest.raises(Failure, match="cannot download"):
            load_dataset(options)
        assert faults == untried
    faults[:] = 503, "cut", 429
    assert len(load_dataset(options).test) == 6
    assert capsys.readouterr().err.count("trying again") == 3 + 3


def test_an_archive_unpacks_only_inside_its_folder(site, publish, tmp_path):
    batch = cifar_bytes(noise(2, 32, 32, 3), [0, 1])
    with tarfile.open(site / "cifar.tar.gz", "w:gz") as tar:
        for name in ("cifar/data_batch_1.bin", "../../stray", str(tmp_path / "stray")):
            member = tarfile.TarInfo(name)
            member.size = len(batch)
            tar.addfile(member, io.BytesIO(batch))
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
    assert len(load_dataset(publish("cifar10")).train) == 2
    assert list(tmp_path.rglob("stray")) == [tmp_path / "cache/datasets/cifar10/data/stray"]
    assert not list(tmp_path.rglob("link"))
