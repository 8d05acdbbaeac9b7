"""Builds data sets of empty files from templates, since listing them decodes nothing."""

import itertools
import re
import shlex

import pytest

from cudacnn.config import parse_config
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS
from cudacnn.data.sources import open_source, open_test_source
from cudacnn.errors import InputError

CLASSES = ("ant", "bee", "cow")
FOLDERS, NUMBERS = "{c}/{i}.jpg", ("0", "1", "2")
ONE_HOT = {"ant": "1,0,0", "bee": "0,1,0", "cow": "0,0,1"}
BARE_CONFIG = "data: {}\nnetwork: [{type: SoftMax}]"
PHOTOS = 4  # of each class, for each template


def expand(templates, classes=CLASSES):
    """Yields text and its class, for each template of those that `|` separates.

    {c} is the class and {k} its index; {i} counts within the class, and {n} across classes.
    """
    for template in filter(None, templates.split("|")):
        for (k, c), i in itertools.product(enumerate(classes), range(PHOTOS)):
            yield template.format(c=c, k=k, i=i, n=k * PHOTOS + i), c


def touch(root, templates, classes=CLASSES):
    for name, _ in expand(templates, classes):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def build(root, classes=CLASSES, unused="", tables=None, **splits):
    """Returns the right listing. `tables` maps a file's name to its header and row templates."""
    for templates in unused, *splits.values():
        touch(root, templates, classes)
    for name, (header, rows) in (tables or {}).items():
        lines = [header] * bool(header) + [row for row, _ in expand(rows, classes)]
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("\n".join(lines) + "\n", "utf-8")
    return sorted(
        (str(root / name), label, split)
        for split, templates in splits.items()
        for name, label in expand(templates, classes)
    )


def rows_of(samples):
    splits = [SPLITS[split] for split in samples.splits]
    return sorted(zip(samples.paths, samples.labels, splits, strict=True))


def samples_at(path, **options):
    return open_source(path, DataOptions(**options)).samples


def listed(path, **options):
    return rows_of(samples_at(path, **options))


def listed_for_model(path, known=CLASSES, **trained_on):
    return rows_of(open_test_source(path, DataOptions(**trained_on), known).samples)


def refusal(path, **options):
    with pytest.raises(InputError) as refused:
        samples_at(path, **options)
    return str(refused.value)


def offered_options(message):
    """The `data:` section that each line of a question offers, when it is typed."""
    keys = [shlex.split(typed)[0] for typed in re.findall(r"^  (.+?) gives ", message, re.M)]
    sections = (parse_config(BARE_CONFIG, overrides=[key]).data for key in keys)
    return [section.model_dump(exclude_unset=True) for section in sections]


def answers(path, **options):
    """Every listing that answering the questions can lead to."""
    try:
        return [listed(options.pop("path", path), **options)]
    except InputError as error:
        offers = [options | each for each in offered_options(str(error)) if each.keys() - options]
        return [listing for each in offers for listing in answers(path, **each)]


def one_hot(root, name, header, path, ones=ONE_HOT):
    rows = [f"{path.format(n=n)},{ones[CLASSES[n // 4]]}" for n in range(12)]
    (root / name).write_text("\n".join([header, *rows]))
