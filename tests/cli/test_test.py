import json
from pathlib import Path

import numpy as np

from tests import tiny


def test_the_validation_split_and_a_report_on_it(cli, tmp_path):
    cli("train", tiny.write_config(tmp_path))
    done = cli("test", "--split", "validation", "--report", "r.html", "--json")
    result = json.loads(done.stdout)
    assert (result["images"], result["roc_auc"], result["at_chance"]) == (15, 1, False)
    assert "chose the best checkpoint" in done.stderr
    assert "15 images of the <b>validation split" in Path("r.html").read_text()
    cli("test", "--report", "r.html")
    assert "23 images of the <b>test split" in Path("r.html").read_text()
    assert "exists and is not" in cli("test", "--report", "tiny.yaml", status=2).stderr
    cli("test", "--split", "validation", "--data", "tiny.npz", status=2)


def test_a_model_at_chance_is_said_to_be(cli, tmp_path):
    cli("train", tiny.write_config(tmp_path))
    images, _ = tiny.stripes(90, 5)
    np.savez("shuffled.npz", test_images=images, test_labels=np.arange(90) % 3)
    done = cli("test", "Result/tiny", "Result/tiny", "--data", "shuffled.npz", "--report", "r.html")
    assert "at chance" in done.stderr and "ROC AUC   0." in done.stdout
    page = Path("r.html").read_text()
    assert "at chance" in page and "the vote of" in page and "taken for" in page


def test_a_split_that_lost_copies_is_also_scored_with_them(cli, tmp_path):
    config = tiny.write_config(tmp_path)
    with tiny.edited_arrays() as arrays:
        arrays["test_images"][:4] = arrays["train_images"][:4]
        arrays["test_labels"][:4] = arrays["train_labels"][:4]
        arrays["test_labels"][4] = (arrays["test_labels"][4] + 1) % 3
    cli("train", config)
    result = cli.json("test")
    assert (result["accuracy"], result["with_copies"]["accuracy"]) == (18 / 19, 22 / 23)
    assert "on 23 images, with the copies" in cli("test").stdout


def test_a_vote_of_one_view_is_said_to_be_none(cli, tmp_path):
    cli("train", tiny.write_config(tmp_path, train={"epochs": 1}))
    assert "no other views" in cli("test", "--vote").stderr
    cli("train", "tiny.yaml", "augment.flip=true")
    assert "no other views" not in cli("test", "--vote").stderr
