"""Whole steps of the engine, against the same steps written with PyTorch's optimisers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cudacnn.config import load_config
from cudacnn.data.load import load_dataset
from cudacnn.errors import InputError
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.weights.starting import normalised, starting_arrays
from tests.tiny import write_config

NETWORK = [
    {"name": "conv", "type": "Conv", "channels": 4, "kernel": 3, "bias": False},
    {"name": "norm", "type": "BatchNorm", "activation": "tanh"},
    {"name": "head", "type": "SoftMax"},
]
IMAGES, STEPS = 21, 3
DECAYED = ("conv.weight", "head.weight")


class Pair:
    """An engine, and a PyTorch model that starts the same and sees the same batches."""

    def __init__(self, folder, network=NETWORK, **train):
        train = {"epochs": 2, "batch_size": 8, "schedule": "constant"} | train
        self.config = load_config(
            write_config(folder, IMAGES, network=network, train=train, data={"validation": 0})
        )
        self.dataset, self.backend = load_dataset(self.config.data), CpuBackend("fp64")
        self.engine = Engine(self.config, self.dataset, "fp32", streams=False)
        start = starting_arrays(self.config, self.dataset, self.engine.network)
        self.loaded = LoadedEngine(self.engine, self.backend, start)
        self.p = {
            name: torch.tensor(start[name]).double() for name in self.engine.network.parameters
        }
        self.learned = {n: t.requires_grad_() for n, t in self.p.items() if "running" not in n}

    def groups(self, decay):
        return [
            {"params": t, "weight_decay": decay * (n in DECAYED)} for n, t in self.learned.items()
        ]

    def steps(self, class_weights=(1, 1, 1)):
        """Yields each step's number with its gradients ready, then compares the two results."""
        p, split = self.p, self.dataset.train
        weights = torch.tensor(class_weights).double()[split.labels.tolist()]
        for epoch, step in np.ndindex(2, STEPS):
            header, _, views, _ = self.engine.batches.draw(epoch, range(step, step + 1))
            rows = views["image"][0, : header["live"].item(), 0]
            samples = np.array([split.rows.tolist().index(row) for row in rows])
            x = torch.tensor(normalised(self.dataset, samples)).double()[:, 0].movedim(3, 1)
            norm = [p[f"norm.{role}"] for role in ("running_mean", "running_var", "weight", "bias")]
            x = F.batch_norm(F.conv2d(x, p["conv.weight"]), *norm, training=True).tanh()
            logits = F.linear(x.flatten(1), p["head.weight"], p["head.bias"])
            labels, smoothing = (
                torch.tensor(split.labels[samples]).long(),
                self.config.train.label_smoothing,
            )
            losses = F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
            loss = (losses * weights[samples] / weights.mean()).mean()
            for tensor in self.learned.values():
                tensor.grad = None
            loss.backward()
            [(found, right)] = self.loaded.queue(epoch, range(step, step + 1)).results()
            assert found == pytest.approx(loss.item(), rel=1e-4)
            assert right == (logits.argmax(1) == labels).sum()
            with torch.no_grad():
                yield epoch * STEPS + step
        ours = self.engine.state.download(self.backend)()
        for name, tensor in p.items():
            np.testing.assert_allclose(ours[name], tensor.detach(), 1e-4, 1e-6, False, name)


@pytest.mark.parametrize("name", ["sgd", "nesterov"])
def test_momentum_with_smoothing_clipping_and_class_weights(tmp_path, name):
    pair = Pair(
        tmp_path,
        optimizer=name,
        lr=0.05,
        momentum=0.8,
        weight_decay=0.01,
        label_smoothing=0.1,
        clip=3,
        class_weights={"1": 4},
    )
    optimizer = torch.optim.SGD(pair.groups(0.01), 0.05, 0.8, nesterov=name == "nesterov")
    norms = []
    for _ in pair.steps(class_weights=(1, 4, 1)):
        norms.append(torch.nn.utils.clip_grad_norm_(pair.learned.values(), 3))
        optimizer.step()
    assert min(norms) < 3 < max(norms)


def test_adamw_on_a_cosine(tmp_path):
    pair = Pair(
        tmp_path, optimizer="adamw", lr=0.01, beta2=0.95, weight_decay=0.3, schedule="cosine"
    )
    optimizer = torch.optim.AdamW(pair.groups(0.3), 0.01, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
    for _ in pair.steps():
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    "renormalize, rescaled",
    [(True, range(6)), (False, []), (4, [0, 4]), ([1, 5], [0, 1, 3]), ([3, 1], [0, 3, 5])],
)
def test_muon_takes_hidden_weights_and_nesterov_the_rest(tmp_path, renormalize, rescaled):
    muon = {"iterations": 3, "renormalize": renormalize}
    pair = Pair(tmp_path, optimizer="muon", lr=0.02, muon=muon)
    filters, velocity = pair.learned["conv.weight"], 0
    rest = torch.optim.SGD(pair.groups(0)[1:], 0.02, 0.9, nesterov=True)
    for step in pair.steps():
        velocity = 0.9 * velocity + filters.grad
        x = (filters.grad + 0.9 * velocity).flatten(1)
        u, singular, v = torch.linalg.svd(x / x.norm(), full_matrices=False)
        for _ in range(3):  # Newton-Schulz is this polynomial of the singular values
            singular = 3.4445 * singular - 4.7750 * singular**3 + 2.0315 * singular**5
        if step in rescaled:
            filters.mul_(2 / filters.norm())
        filters.sub_(0.02 * (u * singular @ v).view_as(filters))
        rest.step()


def test_normalized_gradients(tmp_path):
    pair = Pair(tmp_path, optimizer="normalized", lr=0.1, momentum=0)
    for _ in pair.steps():
        norm = torch.cat([tensor.grad.flatten() for tensor in pair.learned.values()]).norm()
        for tensor in pair.learned.values():
            tensor -= 0.1 * tensor.grad / norm


def test_sdca_keeps_the_weights_at_the_mean_of_its_duals(tmp_path):
    pair = Pair(tmp_path, optimizer="sdca", lr=0.05, weight_decay=0.2)
    duals = {
        name: torch.stack([0.2 * tensor.detach()] * STEPS) for name, tensor in pair.learned.items()
    }
    for step in pair.steps():
        for name, tensor in pair.learned.items():
            dual = duals[name][step % STEPS]
            dual -= 0.05 * 0.2 * STEPS * (tensor.grad + dual)
            tensor.copy_(duals[name].mean(0) / 0.2)


def test_a_layer_overrules_groups_and_groups_the_train_section(tmp_path):
    network = [NETWORK[0] | {"lr": 0.2, "momentum": 0.5, "weight_decay": 0.05}, *NETWORK[1:]]
    groups = [
        {"lr": 0.03},
        {"kind": "bias", "lr_scale": 2, "stop": 0.5},
        {"match": "head.weight", "start": 0.5},
    ]
    pair = Pair(tmp_path, network, lr=1, weight_decay=0.01, groups=groups)
    settings = {
        "conv.weight": (0.2, 0.5, 0.05, range(6)),
        "norm.weight": (0.03, 0.9, 0, range(6)),
        "norm.bias": (0.06, 0.9, 0, range(3)),
        "head.weight": (0.03, 0.9, 0.01, range(3, 6)),
        "head.bias": (0.06, 0.9, 0, range(3)),
    }
    optimizers = [
        (torch.optim.SGD([pair.p[name]], rate, momentum, weight_decay=decay), span)
        for name, (rate, momentum, decay, span) in settings.items()
    ]
    for step in pair.steps():
        for optimizer in (optimizer for optimizer, span in optimizers if step in span):
            optimizer.step()


def test_the_saved_model_is_the_moving_average(tmp_path):
    loaded = Pair(tmp_path, average=0.25).loaded
    expected = 0
    for taken, (epoch, step) in enumerate(np.ndindex(2, STEPS)):
        loaded.queue(epoch, range(step, step + 1)).results()
        saved, share = loaded.download()(), min(0.25, taken / (taken + 9))
        expected = share * expected + (1 - share) * saved["conv.weight:unaveraged"]
    np.testing.assert_allclose(saved["conv.weight"], expected, 1e-6)
    assert not np.allclose(saved["conv.weight"], saved["conv.weight:unaveraged"])


STAGES = [{"lr": 0.4, "epochs": 10, "momentum": 0.5}, {"lr": 0.1, "epochs": 20}]


@pytest.mark.parametrize("options, rates", [
    ({"lr": 0.6, "schedule": "linear"}, [0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
    ({"lr": 0.6, "schedule": "linear", "warmup": 0.5}, [0.2, 0.4, 0.6, 0.6, 0.4, 0.2]),
    ({"schedule": STAGES}, [0.4, 0.4, 0.1, 0.1, 0.1, 0.1]),
])  # fmt: skip
def test_schedules(tmp_path, options, rates):
    found = Pair(tmp_path, **options).engine.lr_schedule.rates(np.arange(6))[:, 0]
    assert found["rate"] == pytest.approx(rates)
    assert found["momentum"] == pytest.approx(
        [0.5 if options["schedule"] is STAGES else 0.9] * 2 + [0.9] * 4
    )


@pytest.mark.parametrize("options, cause", [
    ({"groups": [{"match": "cnov", "lr": 1}]}, "matches no parameter"),
    ({"groups": [{"frozen": True}]}, "nothing to train"),
    ({"class_weights": {"11": 2}}, "no class is called `11`"),
])  # fmt: skip
def test_settings_that_cannot_act_are_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        Pair(tmp_path, **options)
