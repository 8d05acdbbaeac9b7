"""An export answers as its model does, and `test` and `predict` take it."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import cudacnn
from cudacnn.export.runtime import open_session
from cudacnn.runs.tensor_files import read_tensors
from tests import tiny

WIDE = [
    {"name": "conv", "type": "Conv", "channels": 32, "kernel": 3, "activation": "relu"},
    {"name": "dense", "type": "FC", "units": 48, "activation": "relu"},
    {"name": "head", "type": "SoftMax"},
]


@pytest.fixture
def run(cli, tmp_path):
    tiny.save_photos(tmp_path / "photos", 150, 0)
    tiny.save_photos(tmp_path / "new", 12, 1)
    config = tiny.write_config(tmp_path, data={"path": "photos"}, network=WIDE)
    cli("train", config, "--output", "run")
    return "run"


def outputs_of(file, images):
    session = open_session(Path(file).read_bytes())
    results = session.run(None, {"images": np.float32(images / 255).transpose(0, 3, 1, 2)})
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def unclear_images():
    """Blends of two classes, and then images that are like none."""
    first, second = (tiny.stripes(40, seed)[0] for seed in (5, 6))
    strangers = np.uint8([np.zeros_like(first[0]), np.full_like(first[0], 255)])
    return np.concatenate([first[:5], first // 2 + second // 2, strangers])


def test_thresholds_and_unknown_are_outputs_on_request(cli, run):
    images, model = unclear_images(), cudacnn.load(run)
    cli("export", run, "plain.onnx")
    assert list(outputs_of("plain.onnx", images)) == ["probabilities"]

    cli("export", run, "m.onnx", "--recall", "a=0.9", "--unknown")
    expected, outputs = model.predict(images, recall={"a": 0.9}), outputs_of("m.onnx", images)
    assert [each.label for each in expected] != [each.label for each in model.predict(images)]
    assert [model.classes[index] for index in outputs["label"]] == [e.label for e in expected]
    assert outputs["unknown"].tolist() == [each.unknown for each in expected]
    assert outputs["unknown"][-2:].all() and not outputs["unknown"].all()
    for ours, its in zip(expected, cudacnn.load("m.onnx").predict(images), strict=True):
        assert (its.label, its.unknown) == (ours.label, ours.unknown)
        assert its.probabilities == pytest.approx(ours.probabilities, abs=1e-4)
    voted = cudacnn.load([run, "m.onnx"]).predict(images)
    assert [each.label for each in voted] == [each.label for each in expected]
    assert "decides `a` by a threshold" in cli("test", "m.onnx").stderr


def test_a_multi_label_export_has_labels(tmp_path, empty_folder):
    images, classes = tiny.stripes(90, 0)
    labels = np.stack([classes != 0, classes != 1, classes == 2], 1)
    config = tiny.write_config(tmp_path, data={"multilabel": True}, train={"epochs": 6})
    model = cudacnn.load(cudacnn.train(config, images=images, labels=labels))
    model.export("m.onnx")
    expected = [each.labels for each in model.predict(unclear_images())]
    assert len(set(map(tuple, expected))) > 1
    assert [each.labels for each in cudacnn.load("m.onnx").predict(unclear_images())] == expected
    chosen = outputs_of("m.onnx", unclear_images())["labels"]
    assert [[model.classes[i] for i in np.flatnonzero(row)] for row in chosen] == expected


def test_an_export_is_scored_as_honestly_as_its_run(cli, run):
    cli("export", run, "m.onnx")
    for data in [], ["--data", "photos"], ["--data", "new"]:
        its, ours = (cli.json("test", m, *data) for m in ("m.onnx", run))
        for key in "images", "accuracy", "seen":
            assert its[key] == ours[key]
    shutil.rmtree(run)
    alone = cli("test", "m.onnx", "--data", "new", "--json")
    assert json.loads(alone.stdout)["accuracy"] == ours["accuracy"]
    assert "cannot tell whether" in " ".join(alone.stderr.split())
    assert "--data" in cli("test", "m.onnx", status=2).stderr
    assert len(cli("predict", "m.onnx", "new").stdout.splitlines()) == 12


def test_an_export_says_what_the_validation_split_chose(cli, run):
    for options, chosen in ([], "checkpoint, which"), (["--recall=a=0.9"], "and the thresholds"):
        cli("export", run, "m.onnx", *options)
        said = cli("test", "m.onnx", "--split", "validation").stderr
        assert "chose the best checkpoint" in said and chosen in said


def test_an_export_takes_no_threshold_from_weights_that_trained_on(cli, run):
    cli("export", f"{run}/last.safetensors", "last.onnx")
    cli("export", run, "m.onnx")
    ours, its = (cudacnn.load(each).decision("a=0.9", None).chosen for each in (run, "m.onnx"))
    assert its == ours
    cli("train", "--resume", run, "train.epochs=6")
    for file in "m.onnx", "last.onnx":
        assert "has changed" in cli("predict", file, "new", "--recall=a=0.9", status=2).stderr
    assert "flatters" in cli("test", "m.onnx", "--data", "photos").stderr  # the same images


def test_an_export_does_not_trust_a_run_that_replaced_its_own(cli, run):
    """Both runs have the same splits, but only the first knows what its starting weights saw."""
    cli("train", "tiny.yaml", "data.path=new", "--output", "base")
    cli("train", "tiny.yaml", "train.weights=base", "train.epochs=1", "--output", "tuned")
    cli("export", "tuned", "m.onnx")
    assert "flatters" in cli("test", "m.onnx", "--data", "new").stderr
    shutil.rmtree("tuned")
    shutil.move(run, "tuned")
    assert "was replaced" in cli("test", "m.onnx", "--data", "new").stderr


def test_what_an_export_cannot_do_is_refused_with_the_reason(cli, run):
    cli("export", run, "m.onnx")
    for words, cause in [
        ("train tiny.yaml train.weights=m.onnx", "is an ONNX file"),
        ("train --resume m.onnx", "is an ONNX file"),
        ("test m.onnx --report r.html", "needs a run or a checkpoint"),
        ("predict m.onnx new --explain maps", "needs a run or a checkpoint"),
        ("predict m.onnx new --device cuda", "on the CPU"),
        ("export run m.onnx --data new", "--data has no effect"),
        ("export run m.safetensors --weights int8", "need FILE.onnx"),
    ]:
        assert cause in cli(*words.split(), status=2).stderr


def test_files_that_are_not_our_exports_are_refused(cli):
    tiny.save_photos(Path("new"), 3, 1)
    Path("junk.onnx").write_bytes(b"junk")
    assert "as an ONNX file" in cli("predict", "junk.onnx", "new", status=2).stderr
    assert "does not exist" in cli("predict", "absent.onnx", "new", status=2).stderr


def test_an_export_whose_metadata_was_edited_is_refused(cli, run):
    cli("export", run, "m.onnx")
    cli("export", run, "m.safetensors")
    model, (metadata, arrays) = onnx.load("m.onnx"), read_tensors(Path("m.safetensors"))
    properties = {each.key: each.value for each in model.metadata_props}
    edits = [{"classes": "cat, dog"}, {"preprocessing": "{}"}, {"checkpoint": "null"}]
    for edit in [*edits, {"classes": '["too few"]'}]:
        onnx.helper.set_model_props(model, properties | edit)
        onnx.save(model, "edited.onnx")
        assert "edited.onnx is damaged" in cli("predict", "edited.onnx", "new", status=2).stderr
    for edit in edits:
        save_file(arrays, "edited.safetensors", metadata | edit)
        started = cli("train", "tiny.yaml", "train.weights=edited.safetensors", status=2)
        assert "edited.safetensors is damaged" in " ".join(started.stderr.split())


@pytest.mark.parametrize("weights, share", [("int8", 0.28), ("fp16", 0.52)])
def test_smaller_weights_are_measured(cli, run, weights, share):
    cli("export", run, "full.onnx")
    said = cli("export", run, "small.onnx", "--weights", weights).stdout
    assert "held-out images" in said and "change 0 answers" in said
    assert Path("small.onnx").stat().st_size < share * Path("full.onnx").stat().st_size
    full, small = (outputs_of(f, unclear_images()) for f in ("full.onnx", "small.onnx"))
    assert 0 < np.abs(full["probabilities"] - small["probabilities"]).max() < 0.05
    said = cli("export", run, "small.onnx", "--weights", weights, "--data", "new").stdout
    assert "On 12 held-out images" in said


@pytest.mark.parametrize("validation", [0, 0.1])
def test_the_test_split_does_not_choose_the_weights(cli, tmp_path, validation):
    for seed, (split, count) in enumerate({"train": 90, "test": 12}.items()):
        tiny.save_photos(tmp_path / "photos" / split, count, seed)
    data = {"path": "photos", "validation": validation, "near_copies": False}
    cli("train", tiny.write_config(tmp_path, data=data), "--output", "run")
    export = "export", "run", "m.onnx", "--weights=int8"
    assert "own splits" in cli(*export, "--data", "photos/test", status=2).stderr
    said = cli(*export).stdout
    shutil.rmtree("photos/test")
    assert cli(*export).stdout == said
    assert f"On {90 - round(90 * validation)} training images" in said
    assert ("On 9 held-out images" in said) == bool(validation)


def test_int8_spares_the_smallest_layers(cli, run):
    cli("export", run, "m.onnx", "--weights=int8")
    stored = {tuple(each.dims): each.data_type for each in onnx.load("m.onnx").graph.initializer}
    assert stored[32, 3, 3, 3] == stored[3, 48] == onnx.TensorProto.FLOAT16
    assert stored[48, 32 * 8 * 6] == onnx.TensorProto.INT8


def test_weights_that_cost_accuracy_are_not_written(cli, run, monkeypatch):
    monkeypatch.setattr("cudacnn.export.graph.INT8_PEAK", 0.4)  # every weight rounds to zero
    assert "costs over a point" in cli("export", run, "m.onnx", "--weights=int8", status=1).stderr
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 5, 2, 3), (1, 70, 90, 3), (3, 6, 7, 2)])
def test_novelty_agrees_for_images_of_any_shape(tmp_path, shape):
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    images = rng.integers(0, 256, (66, *shape[shape[0] == 1 :]), np.uint8)
    np.savez(tmp_path / "data.npz", train_images=images[:60], train_labels=labels)
    config = tmp_path / "linear.yaml"
    config.write_text(
        "data: {path: data.npz, near_copies: false}\nnetwork: [{type: SoftMax}]\ntrain: {epochs: 1}"
    )
    model = cudacnn.load(cudacnn.train(config, output=tmp_path / "run"))
    model.export(tmp_path / "m.onnx", unknown=True)
    dimming = np.arange(1, 7, dtype=np.uint8).reshape(6, 1, 1, 1, 1)
    stored = images[60:].reshape(6, *shape) // dimming
    ours, its = (
        each.models[0].answers(stored, np.arange(6), None).novelty
        for each in (model, cudacnn.load(tmp_path / "m.onnx"))
    )
    np.testing.assert_allclose(its, ours, rtol=0.01, atol=0.001)
