import re
from pathlib import Path

from cudacnn.data.layouts import labels, names, npz, tables_in_folder


def test_the_manual_has_every_word_that_decides_a_reading():
    page = (Path(__file__).parents[3] / "docs/layouts.md").read_text("utf-8")
    quoted = re.findall(r"`([^`\n]+)`", page)
    singulars = [text.replace("(s)", "") for text in quoted]
    documented = {"".join(names.words(text)) for text in quoted + singulars}
    lists = [
        *(names.SPLIT_WORDS, names.PART_WORDS, names.DOUBTFUL_ENDINGS, *names.HEADINGS.values()),
        *(names.LABEL_HEADINGS, names.OTHER_HEADINGS, names.PEOPLE, names.THINGS, names.ID_ENDINGS),
        *(labels.FLAG_WORDS, tables_in_folder.OUTPUTS, npz.IMAGE_WORDS, npz.LABEL_WORDS),
    ]
    assert {word for words in lists for word in words} - documented == set()
