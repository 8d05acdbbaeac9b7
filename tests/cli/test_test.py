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
