"""`train.probe`: fits a new head on frozen features, whose scores decide what else trains."""

import math
import time

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.config.schema import TrainOptions
from cudacnn.data.digests import are_among
from cudacnn.data.splits.folds import assign_folds
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Outputs
from cudacnn.inference.scaling import mean_probabilities
from cudacnn.inference.voting import VotingViews
from cudacnn.layers import Network
from cudacnn.layers.dense import SoftMax
from cudacnn.layers.elementwise import Dropout
from cudacnn.layers.plan import State, Trunk, frozen_trunk
from cudacnn.pipeline.network import build_network
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.checkpoint import Choices
from cudacnn.runs.history import Row
from cudacnn.training.diagnosis import diverged
from cudacnn.training.linear_probe import LinearProbe, fit_probe
from cudacnn.training.preparation import Run
from cudacnn.training.step.batches import effective_weights
from cudacnn.training.step.features import FeatureCache, FeatureRows, describe_pass, room_on_disk
from cudacnn.training.step.loaded import Arrays
from cudacnn.training.step.lr_schedule import LrSchedule
from cudacnn.training.step.parts import IMAGES_FOR_LAST_STAGE
from cudacnn.training.trainer import score_columns

FOLDS = 5
# Past these, the regression would need gigabytes, and a few epochs have steps enough to converge.
MAX_IMAGES, MAX_OUTPUTS = 20_000, 1 << 22
# The whole network trains if the out-of-fold score is over a standard error below these. A large
# set makes that slow, and has enough images to teach the last stage until the score is SATURATED.
SEPARATED, SEPARATED_IN_A_LARGE_SET, SATURATED = 0.9, 0.8, 0.95
NEAR_CHANCE = 1.5  # times the score of guessing
MAX_HEAD_GAIN = 36  # a class's weights times the features, by their norms, at the full rate
MIN_STEPS, SMALL_BATCH = 100, 8  # for the whole network; small batches make those steps cheap
LAST_STAGE_EPOCHS = 3  # enough, since the head is already fitted


class Probe(Struct, frozen=True):
    """A fitted head, and what its scores have decided about the rest of the run."""

    network: Network
    arrays: Arrays  # the starting weights, with the head that any steps start from
    choices: Choices
    verdict: list[str]  # for the user
    seconds: float
    outputs: dict[str, Outputs]  # by split; the training logits are out of fold
    trunk_digest: str  # identifies the frozen layers' entry in the cache
    state: State | None  # holds `arrays` on the device, if the frozen layers had to run
    row: Row | None  # the run's only epoch, if nothing is left to train


def with_choices(config: Config, choices: Choices) -> Config:
    return replace(config, train=config.train.model_copy(update=choices))


def probe_features(run: Run) -> Probe | None:
    """Fits the probe, if the config asks for one and the head is a new linear layer."""
    config, dataset, split = run.config, run.dataset, run.dataset.train
    if not (config.train.probe and run.pretrained and config.train.freeze in ("auto", "trunk")):
        return None
    if config.train.teacher:  # the probe would learn from labels alone
        return None
    if len(split) > MAX_IMAGES or len(split) * len(dataset.classes) > MAX_OUTPUTS:
        return None
    transform = InputTransform(dataset.preprocessing, config.augment)
    network = build_network(config, transform, len(dataset.classes))
    given = run.pretrained.parameters_for(config, network, dataset.classes)
    if len(seen := _seen_images_here(run)) and seen.all():  # so a new head forgets nothing
        given = {name: given[name] for name in given.keys() - _head_parameters(network)}
    if not (trunk := _trunk(network, new=network.parameters.keys() - given.keys())):
        return None
    return _probe(run, State(network, run.backend.precision), transform, trunk, given)


def _probe(run: Run, state: State, transform: InputTransform, trunk: Trunk, given: Arrays) -> Probe:
    config, dataset, network = run.config, run.dataset, state.network
    labels, started = dataset.train.labels, time.perf_counter()
    has_steps = _asks_for_steps(config, network, len(labels))
    features, cache = _features(run, state, transform, trunk, given)
    training, validation = np.split(features, [len(labels)])
    weights, classes = effective_weights(config, dataset), len(dataset.classes)
    fitted = run.world.broadcast(fit_probe(training, labels, classes, weights, _folds(run)))
    head, seconds = _head_arrays(network, fitted), time.perf_counter() - started
    for name, array in head.items() if cache.computed else ():
        tensor = state.trained.full[name]
        run.backend.write(tensor, network.parameters[name].to_stored(array, tensor.shape))

    scored = fitted.scored
    evidence = _scores(fitted.out_of_fold[scored], labels[scored]) if scored.any() else None
    # If every image has the same features, the images do not differ, and no training would help.
    differ = (training != training[0]).any()
    choices, decision = _choose(config.train, evidence if differ else None, len(labels))
    verdict = [describe_pass(cache.computed, seconds), decision]
    outputs = {"validation": Outputs(fitted.logits(validation), validation)}
    scores = {}
    if dataset.validation:
        scores["val"] = _scores(outputs["validation"].logits, dataset.validation.labels)
    if evidence and not _seen_images_here(run).any():  # which would flatter it
        name, score, _ = _summary(evidence)
        verdict.insert(1, f"linear probe: {name} {score:.1%}, out of fold on the training images")
        outputs["train"], scores["oof"] = Outputs(fitted.out_of_fold, training), evidence

    row = None
    if choices.get("freeze", "trunk") != "trunk":
        if evidence and _is_near_chance(evidence):
            # This head fits noise, which the layers would amplify in place of finding the cue.
            head = {name: np.zeros_like(array) for name, array in head.items()}
        else:
            choices["lr"] = _safe_rate(config.train.base_rate, fitted, training)
        verdict.append("chosen: " + " ".join(f"train.{k}={v}" for k, v in choices.items()))
    elif not has_steps:
        choices["epochs"], row = 1, _row(_scores(fitted.logits(training), labels), scores, seconds)
        verdict.append(
            "the head has converged, so no steps follow, and train.lr acts only with train.epochs"
        )
    on_device = state if row and cache.computed else None
    return Probe(
        network, given | head, choices, verdict, seconds, outputs, cache.digest, on_device, row
    )


def _row(fit: Scores, held_out: dict[str, Scores], seconds: float) -> Row:
    """The probe as an epoch of metrics.csv. `held_out` is by the prefix of its columns."""
    row: Row = {"epoch": 1, "lr": 0.0, "train_loss": fit.loss, "train_accuracy": fit.accuracy}
    for prefix, scores in held_out.items():
        row |= score_columns(prefix, scores)
    return row | {"seconds": round(seconds, 3), "feed_seconds": 0.0}


def _safe_rate(rate: float, fitted: LinearProbe, features: np.ndarray) -> float:
    """Lowers the rate for a head with large weights, whose logits the usual steps would wreck."""
    gain = np.linalg.norm(fitted.weight, axis=1).mean() * np.linalg.norm(features, axis=1).mean()
    return rate if gain <= MAX_HEAD_GAIN else float(f"{rate * MAX_HEAD_GAIN / gain:.2g}")


def _head_parameters(network: Network) -> list[str]:
    return [f"{network.layers[-1].name}.{role}" for role in ("weight", "bias")]


def _head_arrays(network: Network, fitted: LinearProbe) -> Arrays:
    head = network.layers[-1]
    assert isinstance(head, SoftMax)
    arrays = ((each / head.scale).astype(np.float32, "C") for each in (fitted.weight, fitted.bias))
    return dict(zip(_head_parameters(network), arrays, strict=True))


def _asks_for_steps(config: Config, network: Network, images: int) -> bool:
    """Whether the config wants more than a converged head, whatever the probe finds."""
    trained = LrSchedule(with_choices(config, {"freeze": "trunk"}), network, images).optimizer_specs
    augments = config.augment.model_dump(exclude_defaults=True)
    return bool(config.train.epochs or augments or trained.keys() - _head_parameters(network))


def _trunk(network: Network, new: set[str]) -> Trunk | None:
    """The frozen layers, if only the head is new and it reads a vector, perhaps after dropout."""
    if not isinstance(network.layers[-1], SoftMax) or new != set(_head_parameters(network)):
        return None
    trunk = frozen_trunk(network, new)
    if not trunk or len(trunk.outputs) > 1 or network.shapes[trunk.outputs[0]][:3] != (1, 1, 1):
        return None
    between = [layer for layer in network.layers[:-1] if layer.name not in trunk.layers]
    return trunk if all(isinstance(layer, Dropout) for layer in between) else None


def _features(
    run: Run, state: State, transform: InputTransform, trunk: Trunk, given: Arrays
) -> tuple[np.ndarray, FeatureCache]:
    """The features of the training images and then the validation images."""
    config, backend = run.config, run.backend
    rows = FeatureRows(run.dataset, transform, VotingViews.of(transform, None).views, True)
    parameters = state.network.parameters
    arrays = given | {n: np.zeros(parameters[n].shape) for n in parameters.keys() - given.keys()}
    cache = None
    for each in filter(None, (_early_trunk(run, state.network, trunk, rows), trunk)):
        cache = FeatureCache(config, state, transform, each, rows, cache, config.train.batch_size)
    assert cache
    values, order = cache.open(backend, arrays, quiet=run.world.rank > 0, upload=True)
    if not np.isfinite(features := np.asarray(values)[order]).all():
        raise diverged(config, backend.precision, 0)
    return features, cache


def _early_trunk(run: Run, network: Network, trunk: Trunk, rows: FeatureRows) -> Trunk | None:
    """The layers before the last stage, if the probe should keep their output for it to train on.

    A GPU computes them again in less time than it takes to save them.
    """
    config, images = run.config, len(run.dataset.train)
    if not (run.backend.is_cpu and config.train.cache_features) or images < IMAGES_FOR_LAST_STAGE:
        return None
    schedule = LrSchedule(config, network, images)
    early = frozen_trunk(network, schedule.trainable(schedule.total - 1))
    if not early or not early.layers < trunk.layers:
        return None
    return early if 4 * early.width * rows.count <= room_on_disk() else None


def _folds(run: Run) -> np.ndarray:
    split = run.dataset.train
    groups = split.digests if split.groups is None else split.groups
    return assign_folds(split.labels, groups, FOLDS)


def _seen_images_here(run: Run) -> np.ndarray:
    """For each image that the starting weights have seen, whether this run's data has it too."""
    if not (earlier := run.pretrained and run.pretrained.provenance):
        return np.zeros(0, bool)
    digests = np.concatenate([split.digests for split in run.dataset.splits.values()])
    return are_among(earlier.images.seen, digests)


def _scores(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return Scores.of(mean_probabilities(logits[None], labels.ndim == 2), labels)


def _summary(scores: Scores) -> tuple[str, float, float]:
    """The name of a score that counts each class alike, its value, and its standard error."""
    if scores.multilabel:
        name, by_class = "mean average precision", scores.class_average_precision
    else:
        name, by_class = "balanced accuracy", scores.recall
    counts = scores.support[present := scores.support > 0]
    score = float(by_class[present].mean())
    return name, score, math.sqrt(score * (1 - score) * (1 / counts).sum()) / len(counts)


def _is_near_chance(scores: Scores) -> bool:
    chance = scores.support[scores.support > 0].mean() / len(scores.labels)
    return bool(_summary(scores)[1] < NEAR_CHANCE * chance)


def _choose(train: TrainOptions, evidence: Scores | None, images: int) -> tuple[Choices, str]:
    """What trains after the probe, and why."""
    if train.freeze == "trunk":
        return {}, "training only the head"
    _, score, error = _summary(evidence) if evidence else ("", 1, 0)
    is_small = images < IMAGES_FOR_LAST_STAGE
    quicker = "train.freeze=trunk trains only the head, which is quicker"
    if score + error < (SEPARATED if is_small else SEPARATED_IN_A_LARGE_SET):
        choices: Choices = {"freeze": "none", "min_steps": max(train.min_steps, MIN_STEPS)}
        if is_small:
            choices["batch_size"] = min(train.batch_size, SMALL_BATCH)
        reason = "the frozen features do not separate the classes"
        return choices, f"{reason}, so the whole network trains; {quicker}"
    if score < SATURATED and not is_small:
        reason = "the frozen features leave room to improve"
        choices = {"freeze": "early"}
        least_epochs = train.min_steps * train.batch_size / images
        if not train.epochs and 0 < least_epochs <= LAST_STAGE_EPOCHS:
            choices["epochs"] = LAST_STAGE_EPOCHS
        return choices, f"{reason}, so the last stage trains too; {quicker}"
    return {"freeze": "trunk"}, "training only the head; train.freeze=none trains the whole network"
