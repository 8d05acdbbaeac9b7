"""Names the formats that cannot be read, each with advice on converting it."""

import re
from collections.abc import Iterable
from pathlib import Path

from cudacnn.errors import InputError

AS_NPZ = "save the arrays with numpy.savez(FILE, train_images=..., train_labels=...)"
AS_PHOTOS = "save its images in a folder for each class"
ARCHIVE = "is an archive; unpack it, and give the folder"
PARQUET = (
    "is a Parquet file, which cudacnn does not read; open it with pandas or datasets and "
    f"{AS_PHOTOS}, or save it as CSV if it holds paths"
)
PICKLE = f"is a pickle, which is never loaded because it can run code; {AS_NPZ}"
PICKLED_CIFAR = (
    "is the pickled Python version of CIFAR, which is never loaded because a pickle can run "
    "code; use `dataset: {}` in place of data.path, or download the binary version"
)
BY_SUFFIX = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"), ARCHIVE),
    **dict.fromkeys((".pkl", ".pickle", ".p", ".pt", ".pth"), PICKLE),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), 'is a workbook; save its sheet as "CSV UTF-8"'),
    **dict.fromkeys((".h5", ".hdf5"), f"is an HDF5 file; open it with h5py and {AS_NPZ}"),
    **dict.fromkeys((".tfrecord", ".tfrec"), f"is a TFRecord file; {AS_PHOTOS}"),
    ".parquet": PARQUET,
    ".arrow": f"is an Arrow file; open it with datasets and {AS_PHOTOS}",
    ".mat": f"is a MATLAB file; open it with scipy.io.loadmat and {AS_NPZ}",
    ".npy": f"is a single array, without labels; {AS_NPZ}",
    ".dcm": "is a DICOM file; convert the scans to 16-bit PNG or TIFF",
    ".nii": f"is a NIfTI file; open it with nibabel and {AS_NPZ}",
}
CIFAR_PICKLES = {"cifar10": r"data_batch_\d|test_batch", "cifar100": "train|test"}


def refuse_known_formats(files: Iterable[Path]) -> None:
    """Raises for the first of these files that is in such a format."""
    for file in files:
        if problem := _problem(file):
            raise InputError(f"{file} {problem}")


def _problem(file: Path) -> str | None:
    if problem := BY_SUFFIX.get(file.suffix.lower()):
        return problem
    if file.suffix or not file.is_file():
        return None
    with file.open("rb") as opened:
        start = opened.read(4)
    if start[:1] == b"\x80":
        names = (name for name, files in CIFAR_PICKLES.items() if re.fullmatch(files, file.name))
        return next(map(PICKLED_CIFAR.format, names), PICKLE)
    return PARQUET if start == b"PAR1" else None
