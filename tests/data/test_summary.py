import csv
import json
from pathlib import Path

from tests.data.files import save_folder
from tests.tiny import save_photos

CONFIG = "data: {}\nnetwork: [{type: SoftMax}]\ntrain: {epochs: 1}\nreport: false\n"


def test_train_and_check_say_what_they_understood_and_test_reads_the_same_layout(cli, tmp_path):
    save_photos(tmp_path / "set/seg_train/seg_train", 30, 0)
    save_photos(tmp_path / "set/seg_test/seg_test", 9, 1)
    save_folder(tmp_path / "set", {"seg_pred": 20})
    Path("net.yaml").write_text(CONFIG)
    trained = cli("train", "net.yaml", "data.path=set").stderr
    for said in trained, cli("check", "net.yaml", "data.path=set").stdout:
        assert "classes: a, b, c\n" in said
        assert "train from seg_train; validation held out from train; test from seg_test" in said
        assert said.count("seg_pred") == 1 and "Skipped 20 files" in said
    assert "skipped.csv" in trained
    with Path("Result/net/skipped.csv").open(encoding="utf-8-sig") as file:
        skipped = list(csv.DictReader(file))
    assert {row["path"] for row in skipped} == set(map(str, tmp_path.glob("set/seg_pred/*")))
    checked = json.loads(cli("check", "net.yaml", "data.path=set", "--json").stdout)
    assert checked["skipped"] == skipped
    for data in "set", "set/seg_test", "set/seg_train/../seg_test":
        assert json.loads(cli("test", "--data", data, "--json").stdout)["images"] == 9


def test_a_tables_columns_are_named_and_its_patients_stay_on_one_side(cli, tmp_path):
    photos = sorted(save_photos(tmp_path / "set/jpg", 60, 0).rglob("*.png"))
    rows = [f"{photo.stem},{photo.parent.name},P{at % 10},x" for at, photo in enumerate(photos)]
    Path("info.csv").write_text("\n".join(["id,kind,patient_id,site", *rows]))
    Path("net.yaml").write_text(CONFIG)
    keys = "data.path=info.csv", "data.images=set", "data.columns.label=kind"
    said = cli("train", "net.yaml", *keys).stderr
    assert "info.csv: path: id, label: kind, group: patient_id; ignored: site" in said
    cli("test", "--csv", "answers.csv")
    tested = [
        at for at, photo in enumerate(photos) if str(photo) in Path("answers.csv").read_text()
    ]
    assert len(tested) == 6 and len({at % 10 for at in tested}) == 1
    assert json.loads(cli("test", "--data", "info.csv", "--json").stdout)["images"] == 60
