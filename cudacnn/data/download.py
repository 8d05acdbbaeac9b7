"""Fetches the named data sets, once, and checks them."""

import shutil
import sys
import tarfile
import time
from pathlib import Path

from msgspec import Struct

from cudacnn.data.cache import locked_entry
from cudacnn.data.limits import check_claim
from cudacnn.errors import Failure
from cudacnn.kernels.cache import cache_root
from cudacnn.system.console import say

QUICKSTART = Path(__file__).with_name("quickstart.npz")
RETRY_SECONDS = (1, 2, 4)
PERMANENT_ERRORS = (401, 403, 404, 410)


class Remote(Struct, frozen=True):
    url: str
    md5s: dict[str, str]
    classes: tuple[str, ...] | None = None


REMOTES = {
    "mnist": Remote(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Remote(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        (
            "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
            "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
        ),
    ),
    "cifar10": Remote(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "cifar100": Remote(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    ),
}  # fmt: skip


def folder_of(name: str) -> Path:
    return cache_root() / "datasets" / name / "data"


def fetch(name: str) -> Path:
    """The folder that holds the data set, which appears only when it is whole."""
    if folder_of(name).is_dir():
        return folder_of(name)
    with locked_entry("datasets", name) as entry:
        ready = entry / folder_of(name).name
        if not ready.is_dir():  # another process may have fetched it while this one waited
            partial = entry / "partial"
            partial.mkdir(exist_ok=True)
            for file, md5 in REMOTES[name].md5s.items():
                _download(REMOTES[name].url + file, md5, partial / file)
                if file.endswith(".tar.gz"):
                    _unpack(partial / file)
            partial.replace(ready)
    return ready


def _download(url: str, md5: str, target: Path) -> None:
    import pooch
    from requests import RequestException

    pooch.get_logger().setLevel("WARNING")
    on_terminal = bool(sys.stderr and sys.stderr.isatty())
    for pause in (*RETRY_SECONDS, None):
        try:
            pooch.retrieve(url, f"md5:{md5}", target.name, target.parent, progressbar=on_terminal)
            return
        except RequestException as error:
            cause = str(error)
            if error.response is not None and error.response.status_code in PERMANENT_ERRORS:
                break
        except ValueError:
            cause = "its checksum is wrong"
        if pause is not None:
            say(f"downloading {url} failed ({cause}); trying again in {pause} s")
            time.sleep(pause)
    raise Failure(
        f"cannot download {url}: {cause}. Try again, or set data.path to a copy of the data."
    )


def _unpack(archive: Path) -> None:
    """Extracts only plain files, without their folders, so that none can land anywhere else."""
    total = 0
    with tarfile.open(archive, "r|gz") as tar:
        for member in tar:
            total += member.size
            check_claim(archive, total)
            if member.isfile() and (source := tar.extractfile(member)):
                with archive.with_name(Path(member.name).name).open("wb") as target:
                    shutil.copyfileobj(source, target)
    archive.unlink()
