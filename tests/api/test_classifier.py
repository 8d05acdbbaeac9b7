import io
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import cudacnn
from benchmarks.torch_networks import resnet
from cudacnn.errors import InputError
from tests import tiny
from tests.tiny import probabilities

IMAGES, _ = tiny.stripes(12, 9)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    return cudacnn.train(tiny.write_config(folder), output=folder / "run", device="cpu")


def test_every_form_of_an_image_gets_the_same_answer(run, tmp_path):
    model, image = cudacnn.load(run), IMAGES[0]
    Image.fromarray(image).save(path := tmp_path / "a.png")
    turned = Image.fromarray(np.rot90(image))
    turned.getexif()[0x0112] = 6
    rgba = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])
    forms = [path, str(path), tmp_path, path.read_bytes(), Image.open(path), turned, rgba]
    forms.append(io.BytesIO(path.read_bytes()))
    expected = probabilities(model.predict(image))
    for form in [*forms, iter([image]), np.array([str(path)])]:
        assert np.array_equal(probabilities(model.predict(form)), expected)
    assert [answer.path for answer in model.predict(forms)] == [str(path)] * 3 + [None] * 5
    assert model.predict([]) == []
    for wrong, cause in (b"junk", "not in an image format"), (run, "no images"), (3, "must be"):
        with pytest.raises(InputError, match=cause):
            model.predict([image, wrong])


def test_arrays_that_would_be_misread_are_refused(run):
    model, image = cudacnn.load(run), IMAGES[0]
    assert model.predict(image / 255) == model.predict(image) == model.predict([image])
    for wrong in image.transpose(2, 0, 1), image.tolist(), None, image[0, 0]:
        with pytest.raises(InputError):
            model.predict(wrong)


def test_threads_get_their_own_answers(run):
    model = cudacnn.load(run)
    batches = [np.roll(IMAGES, number, 0)[: 1 + number % 3] for number in range(120)]
    expected = [model.predict(batch) for batch in batches]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(model.predict, batches)) == expected
    finally:
        sys.setswitchinterval(usual)


def test_embeddings_are_what_the_head_reads(run):
    model, weights = cudacnn.load(run), load_file(run / "best.safetensors")
    features = model.embed(IMAGES)
    assert (features.shape, features.dtype, model.embed([]).shape) == ((12, 12), "f4", (0, 12))
    logits = torch.from_numpy(features @ weights["head.weight"].T + weights["head.bias"])
    logits /= weights["calibration:temperature"].item()
    assert np.allclose(logits.softmax(1), probabilities(model.predict(IMAGES)), atol=1e-5)


def test_history_is_the_whole_runs(tmp_path):
    worsening = {"train.schedule": [{"lr": 0.02, "epochs": 2}, {"lr": 5, "epochs": 1}]}
    run = cudacnn.train(tiny.write_config(tmp_path), worsening, output=tmp_path / "run")
    model = cudacnn.load(run)
    assert model.models[0].checkpoint.record.progress.epoch < 3
    written = [float(row["val_loss"]) for row in tiny.csv_rows(run / "metrics.csv")]
    assert [row["val_loss"] for row in model.history] == pytest.approx(written, rel=1e-3)


def test_it_tests_as_the_command_does(cli, run):
    model = cudacnn.load(run)
    assert model.test(vote=True) == cli.json("test", run, "--vote")
    best = max(row["val_accuracy"] for row in model.history)
    assert model.test(split="validation")["accuracy"] == best
    answers = np.array([int(answer.label) for answer in model.predict(IMAGES)])
    wrong = np.where(np.arange(12) < 3, (answers + 1) % 3, answers)
    assert model.test(images=IMAGES, labels=wrong)["accuracy"] == 0.75
    assert model.test(tiny.save_photos(Path("new"), 9, 5, "012"), csv="a.csv")["images"] == 9
    assert len(Path("a.csv").read_text().splitlines()) == 10


def test_a_list_or_a_folder_of_folds_votes(cli, run, tmp_path):
    other = cudacnn.train(run / "config.yaml", "train.seed=1", output="folds/fold-2")
    shutil.copytree(run, "folds/fold-1")
    each = [probabilities(cudacnn.load(one).predict(IMAGES)) for one in (run, other)]
    for model in cudacnn.load([run, other]), cudacnn.load("folds"):
        assert np.allclose(probabilities(model.predict(IMAGES)), np.mean(each, 0))
        assert model.embed(IMAGES).shape == (12, 24)
        assert [row["model"] for row in model.history] == [0, 0, 0, 1, 1, 1]
    assert len(cli.json("test", "folds")["models"]) == 2
    assert "fold-1" in cli("export", "folds", "m.onnx", status=2).stderr


def test_exported_weights_load_strictly_in_pytorch(cli, tmp_path):
    settings = {"network": "resnet18", "data": {"size": 32}, "train": {"epochs": 1, "lr": 1e-3}}
    run = cudacnn.train(tiny.write_config(tmp_path, 20), settings, output="run")
    model = cudacnn.load(run)
    model.export("weights.safetensors")
    parameters = model.models[0].network.parameter_count
    assert Path("weights.safetensors").stat().st_size < 4.01 * parameters + 1e5
    network, weights = resnet(18).eval(), load_file("weights.safetensors")
    network.fc = torch.nn.Linear(512, 3)
    assert weights.keys() == network.state_dict().keys()
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    images = tiny.stripes(2, 3, (32, 32, 3))[0]
    inputs = (images / 255 - model.preprocessing.mean) / model.preprocessing.std
    logits = network(torch.from_numpy(inputs).float().permute(0, 3, 1, 2)).detach()
    assert np.allclose(logits.softmax(1), probabilities(model.predict(images)), atol=1e-4)


def test_a_run_from_exported_weights_knows_what_they_have_seen(cli, run):
    cli("export", run, "m.safetensors")
    settings = run / "config.yaml", "data.seed=5", "train.epochs=1"
    direct = cudacnn.train(*settings, f"train.weights={run}")
    tiny.assert_identical(direct, cudacnn.train(*settings, "train.weights=m.safetensors"))
    moved = Path("m.safetensors").rename("Result/m.safetensors")
    assert "cannot be recognised" in cli("train", *settings, f"train.weights={moved}").stderr


def test_exported_weights_replace_only_their_own_kind(cli, run):
    for _ in range(2):
        cli("export", run, "m.safetensors")
    before = (run / "last.safetensors").read_bytes()
    assert "exists and is not" in cli("export", run, run / "last.safetensors", status=2).stderr
    assert (run / "last.safetensors").read_bytes() == before
    assert ".onnx or .safetensors" in cli("export", run, "m.pt", status=2).stderr


def test_a_head_that_reads_the_images_embeds_them_as_they_are(tmp_path):
    normalize = {"normalize": {"mean": 0.5, "std": 0.25}}
    config = tiny.write_config(tmp_path, data=normalize, network=[{"type": "SoftMax"}])
    model = cudacnn.load(cudacnn.train(config, output=tmp_path / "run"))
    images = IMAGES[:3]
    expected = ((images / 255 - 0.5) / 0.25).transpose(0, 3, 1, 2).reshape(3, -1)
    np.testing.assert_allclose(model.embed(images), expected, atol=1e-5)
