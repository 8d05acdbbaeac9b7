"""The data set and the input scaling, which CUDA-CNN had compiled in."""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data import Preprocessing
from cudacnn.data.download import REMOTES
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.sources import open_source

DIGITS = tuple("0123456789")
CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
    camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile
    cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp
    lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
    oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
    possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
    spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm"""


class DatasetInfo(Struct, frozen=True):
    """What a conversion needs of a data set, so that it downloads nothing."""

    side: int
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: float


DATASETS = {
    "mnist": DatasetInfo(28, DIGITS, (0.1307,), 0.31),
    "fashion-mnist": DatasetInfo(28, REMOTES["fashion-mnist"].classes or (), (0.2860,), 0.35),
    "cifar10": DatasetInfo(32, tuple(CIFAR10.split()), (0.4914, 0.4822, 0.4465), 0.25),
    "cifar100": DatasetInfo(32, tuple(CIFAR100.split()), (0.5071, 0.4865, 0.4409), 0.27),
}


class Scaling(Struct, frozen=True):
    """How one of the original's readers scaled a byte v, and that as a mean and std of v / 255."""

    formula: str
    mean: float | None  # None where it subtracted the mean image
    std: float


SCALINGS = {
    "mnist": Scaling("2v/255 - 1", 0.5, 0.5),
    "cifar10": Scaling("2v less the mean image", None, 1 / 510),
    "cifar100": Scaling("v/128 less the mean image", None, 128 / 255),
    "chinese": Scaling("(256 - v)/256", 256 / 255, -256 / 255),
}


class Data(Struct, frozen=True):
    section: dict[str, Any]
    classes: tuple[str, ...]
    preprocessing: Preprocessing  # ours: by the training split's mean and deviation
    reader: str  # the original's, among SCALINGS
    has_validation: bool = True  # a few images a class are too few to hold any out

    @property
    def scaling(self) -> Scaling:
        return SCALINGS[self.reader]

    @property
    def original_preprocessing(self) -> Preprocessing:
        ours, mean = self.preprocessing, self.scaling.mean
        means = ours.mean if mean is None else (mean,) * len(ours.mean)
        stds = (self.scaling.std,) * len(means)
        return replace(ours, mean=means, std=stds)


def choose_data(
    channels: int, classes: int, given: str | Path | None, reader: str | None, notes: list[str]
) -> Data:
    """The data set that is `given` by name or path, or else the one that the config suggests."""
    likely = "mnist" if channels == 1 else "cifar100" if classes == 100 else "cifar10"
    name = given if isinstance(given, str) else likely
    known = DATASETS[name]
    # With its size and channels stated, any other `data.path` is brought to fit the network.
    section: dict[str, Any] = {"size": known.side}
    if channels in (1, 3):
        section["channels"] = channels
    mean = known.mean if len(known.mean) == channels else (float(np.mean(known.mean)),) * channels
    preprocessing = Preprocessing(
        shape=(1, known.side, known.side, channels),
        dtype="uint8",
        full_scale=255.0,
        fit="crop",
        mean=mean,
        std=(known.std,) * channels,
    )
    reader = reader or (name if name in SCALINGS else likely)
    data = Data({"dataset": name} | section, known.classes, preprocessing, reader)
    clues = f"CHANNELS = {channels} and NUM_CLASSES = {classes}"
    if isinstance(given, Path):
        return _with_loaded_data(replace(data, section={"path": str(given.resolve())} | section))
    if given:
        if len(known.mean) != channels:
            notes.append(f"data: {name}'s images are converted to suit CHANNELS = {channels}")
        return data
    if (len(known.mean), len(known.classes)) == (channels, classes):
        notes.append(f"data: {name}, inferred from {clues}; --dataset or --data names another")
        return data
    notes.append(
        f"data: no known data set has {clues}, so train with data.path=FOLDER; "
        f"its images are brought to {known.side} pixels"
    )
    return replace(data, section=section, classes=tuple(map(str, range(classes))))


def _with_loaded_data(data: Data) -> Data:
    """Loads the user's data. Arrays keep their size, and photos shrink to the original's."""
    section = dict(data.section)
    if (arrays := open_source(Path(section["path"])).arrays) is not None:
        height, width = arrays.shape[2:4]
        section["size"] = height if height == width else [height, width]
    dataset = load_dataset(DataOptions(**section))
    return Data(
        section, dataset.classes, dataset.preprocessing, data.reader, bool(dataset.validation)
    )
