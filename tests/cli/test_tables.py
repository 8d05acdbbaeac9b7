"""A table is replaced only if it is still as it was written."""

from pathlib import Path

import pytest

from cudacnn.errors import InputError
from cudacnn.system.files import require_unedited, write_csv
from tests import tiny


def test_an_edited_table_is_kept_and_the_new_one_goes_beside_it(tmp_path, capsys):
    table = tmp_path / "labels.csv"
    for label in "ab":
        assert write_csv(table, [["label"], [label], ["z"]]) == table
        require_unedited(table, ["label"])
    table.write_bytes(shortened := table.read_bytes().removesuffix(b"z\r\n"))
    with pytest.raises(InputError, match="may have been edited"):
        require_unedited(table, ["label"])
    for label in "bc":
        beside = write_csv(table, [["label"], [label], ["z"]])
        assert (beside.name, beside.read_text().split()[1]) == ("labels-2.csv", label)
    assert table.read_bytes() == shortened and capsys.readouterr().err.count("has been edited") == 1


def test_an_earlier_releases_table_may_only_gain_rows(tmp_path):
    for name, first, kept in ("a.csv", 1, False), ("b.csv", 7, True):
        (table := tmp_path / name).write_bytes(b"epoch\r\n1\r\n")
        assert (write_csv(table, [["epoch"], [first], [2]]) != table) == kept


def test_commands_keep_the_edits(cli, tmp_path):
    cli("train", tiny.write_config(tmp_path, train={"epochs": 1}), "--folds", 2, "--output", "cv")
    photos = tiny.save_photos(tmp_path / "photos", 3, 0, "012")
    for table, command, status in [
        ("a.csv", ("predict", "cv", photos, "--csv", "a.csv"), 2),
        ("b.csv", ("test", "cv", "--csv", "b.csv"), 2),
        ("cv/out_of_fold.csv", ("train", "--resume", "cv"), 0),
    ]:
        cli(*command)
        cli(*command)
        Path(table).write_text(edited := Path(table).read_text().replace(",1", ",0", 1))
        assert table in cli(*command, status=status).stderr.replace("\\", "/")
        assert Path(table).read_text() == edited
    assert Path("cv/out_of_fold-2.csv").read_text() != edited
