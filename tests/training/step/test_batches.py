"""Which images are in each batch, and what augmentation does to them."""

import cv2
import numpy as np
import pytest

from cudacnn.config import AugmentOptions, VoteOptions
from cudacnn.config.schema import View
from cudacnn.data import Preprocessing
from cudacnn.inference.voting import VotingViews
from cudacnn.kernels import random, records
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.tensor import Tensor, constant
from cudacnn.pipeline.augmentation import draw_views
from cudacnn.pipeline.transforms import InputTransform
from tests.tiny import write_config
from tests.training.engines import engine_of

IMAGE = np.random.default_rng(0).integers(1, 256, (1, 12, 10, 3), np.uint8)


def transform_of(image=IMAGE, mean=0.0, **augment):
    channels = image.shape[3]
    numbers = Preprocessing(shape=image.shape, dtype="uint8", full_scale=255.0, fit="crop",
                            mean=(mean,) * channels, std=(1 / 255,) * channels)  # fmt: skip
    return InputTransform(numbers, AugmentOptions.model_validate(augment))


def render(transform, views, image=IMAGE, training=True, size=None):
    """In levels from 0 to 255."""
    backend, targets = CpuBackend("fp64"), np.zeros(len(views), records.TARGET)
    targets["key"] = views["key"]
    shape = len(views), *transform.shrunk_grid(size), image.shape[3]
    batch = Tensor("batch", shape, persistent=True)
    given = constant("views", views[:, None]), constant("targets", targets)
    source = transform.source(constant("images", image[None]), training)
    backend.load([[source(*given, batch)]])[0]()
    return backend.read(batch)()


def warps_of(**augment):
    return draw_views(transform_of(**augment), random.derive(0, np.arange(4000)))["warp"]


def draws(count=400, image=IMAGE, **augment):
    transform = transform_of(image, **augment)
    return render(transform, draw_views(transform, random.derive(1, np.arange(count))), image)


def distinct(pictures):
    return {np.rint(picture).astype(np.uint8).tobytes() for picture in pictures}


def epoch_of(tmp_path, epoch=0, **sections):
    engine = engine_of(write_config(tmp_path, 50, data={"validation": 0}, **sections))
    headers, targets, views, _ = engine.batches.draw(epoch, range(engine.lr_schedule.steps))
    live = np.arange(views.shape[1]) < headers["live"]
    return engine.batches.split, headers["live"].ravel(), targets[live], views[live], targets[~live]


@pytest.mark.parametrize(
    "batch, sizes", [(16, [16, 16, 9, 9]), (20, [20, 20, 10]), (49, [25, 25]), (99, [50])]
)
def test_an_epoch_uses_every_image_once(tmp_path, batch, sizes):
    split, live, targets, views, idle = epoch_of(tmp_path, train={"batch_size": batch})
    assert live.tolist() == sizes
    assert sorted(views["image"].ravel()) == sorted(split.rows)
    np.testing.assert_allclose(targets["weights"].sum(1), 1 / np.repeat(sizes, sizes), 1e-6)
    assert not idle["weights"].any()


def test_each_epoch_and_seed_draws_afresh(tmp_path):
    epochs = [epoch_of(tmp_path, e, train={"seed": s})[3] for e, s in ((0, 0), (1, 0), (0, 1))]
    assert len({views["image"].tobytes() for views in epochs}) == 3
    assert len(np.unique([views["key"] for views in epochs])) == 150


def test_an_alternating_flip_shows_each_image_both_ways(tmp_path):
    epochs = [epoch_of(tmp_path, e, augment={"flip": "alternating"})[3][:, 0] for e in (0, 1)]
    first, second = (views["warp"][np.argsort(views["image"]), 2, 2] for views in epochs)
    assert (first == -second).all() and set(first) == {-1, 1}


def test_balanced_sampling_evens_out_the_classes(tmp_path):
    path = write_config(tmp_path, train={"sampling": "balanced"}, data={"validation": 0})
    images, labels = np.arange(60 * 64.0).reshape(60, 8, 8), np.arange(60) < 6
    tests = {"test_images": -images[:1], "test_labels": [False]}
    np.savez(tmp_path / "tiny.npz", train_images=images, train_labels=labels, **tests)
    _, targets, views, _ = engine_of(path).batches.draw(0, range(4))
    live = targets["weights"][..., 0] > 0
    assert np.bincount(targets["labels"][live][:, 0]).tolist() == [30, 30]
    assert len(np.unique(views["image"][live])) == 30 + 6


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_labels_mix_as_the_pixels_do(tmp_path, kind):
    split, _, targets, views, _ = epoch_of(tmp_path, augment={kind: 1})
    top, bottom, left, right = views["box"][:, 1].T
    shares = targets["weights"][:, 1] / targets["weights"].sum(1)
    np.testing.assert_allclose(
        shares, views["share"][:, 1] * (bottom - top) * (right - left) / 80, 1e-5
    )
    assert (targets["labels"] == split.labels[np.argsort(split.rows)][views["image"]]).all()
    assert shares.std() > 0.1 and (views["share"][:, 1] == 1).all() == (kind == "cutmix")


def test_nothing_is_on_unless_asked_for():
    np.testing.assert_allclose(draws(3), [IMAGE] * 3)


def test_crops_reach_every_offset():
    assert distinct(draws(crop=3)) == distinct(
        IMAGE[:, y : y + 9, x : x + 7] for y, x in np.ndindex(4, 4)
    )


@pytest.mark.parametrize(
    "fill, mode", [("reflect", "reflect"), ("edge", "edge"), ("black", "constant")]
)
def test_shifts_pad_as_told(fill, mode):
    padded = np.pad(IMAGE, [(0, 0), (2, 2), (2, 2), (0, 0)], mode)
    expected = (padded[:, y : y + 12, x : x + 10] for y, x in np.ndindex(5, 5))
    assert distinct(draws(shift=2, fill=fill)) == distinct(expected)


def test_volumes_flip_and_crop_along_their_depth():
    volume = IMAGE.reshape(3, 4, 10, 3)
    found = draws(image=volume, flip=True, flip_axes=["depth"], crop=[1, 0, 0])
    assert distinct(found) == distinct([volume[:2], volume[1:], volume[1::-1], volume[:0:-1]])


def test_scale_and_rotation_are_independent_and_fill_their_ranges():
    warps = warps_of(scale=0.2, rotate=15)
    tall, wide = (1 / np.linalg.norm(warps[:, :, axis], axis=1) - 1 for axis in (1, 2))
    angle = np.degrees(np.arctan2(warps[:, 1, 2], warps[:, 2, 2]))
    for values, most in (tall, 0.2), (wide, 0.2), (angle, 15):
        assert (values.min(), values.max()) == pytest.approx((-most, most), rel=0.01)
    assert abs(np.corrcoef([tall, wide, angle]) - np.eye(3)).max() < 0.05


def test_a_turned_and_enlarged_view_matches_opencv():
    transform, vote = transform_of(fill="black"), VoteOptions(views=[View(rotate=30.0, scale=0.25)])
    [[found]] = render(transform, VotingViews.of(transform, vote).views, training=False)
    expected = cv2.warpAffine(
        IMAGE[0].astype(np.float32), cv2.getRotationMatrix2D((4.5, 5.5), 30, 1.25), (10, 12)
    )
    np.testing.assert_allclose(found, expected, atol=6)  # OpenCV may round to 1/32 of a pixel


def test_shrunk_views_match_opencvs_bilinear_resize():
    transform = transform_of(crop=2, shift=1, flip=True)
    views = draw_views(transform, random.derive(0, np.arange(20)))
    expected = [cv2.resize(full, (5, 6)) for [full] in render(transform, views)]
    transform.shrink(views, 5)
    np.testing.assert_allclose(render(transform, views, size=5)[:, 0], expected, atol=1e-2)


def test_elastic_is_simards_alpha():
    ramp = np.tile(np.arange(64, dtype=np.uint8)[:, None], (1, 64, 1, 1))
    moved = (draws(100, ramp, elastic=13.6) - ramp)[:, :, 12:-12, 12:-12]
    assert moved.std() == pytest.approx(13.6 / np.sqrt(3) / (2 * np.sqrt(np.pi) * 4), rel=0.06)


def test_resized_crops_stay_inside_and_span_their_areas():
    warps = warps_of(resized_crop=0.3, crop=2)
    first, last = warps @ [0, -0.5, -0.5, 1], warps @ [0, 9.5, 7.5, 1]
    assert (first[:, 1:] > -0.501).all() and (last[:, 1:] < [11.501, 9.501]).all()
    areas = (last - first)[:, 1:].prod(1) / 120
    assert (areas.min(), areas.max()) == pytest.approx((0.3, 1), abs=0.03)


def test_noise_cutout_and_colour():
    noise = draws(noise=0.5) - IMAGE
    assert (noise.min(), noise.max(), noise.std(0).min()) == pytest.approx(
        (-0.5, 0.5, 0.27), abs=0.03
    )
    holes = (draws(cutout=4) == 0).all(4).sum((1, 2, 3))
    assert (holes.min(), holes.max()) == (4, 16)
    gains = draws(image=IMAGE // 2, brightness=0.4).sum((1, 2, 3, 4)) / (IMAGE // 2).sum()
    assert (gains.min(), gains.max()) == pytest.approx((0.6, 1.4), abs=0.02)
    grey = IMAGE[..., :1].repeat(3, 3)
    np.testing.assert_allclose(draws(9, grey, saturation=1, hue=0.5), [grey] * 9, atol=1e-3)


@pytest.mark.parametrize("option, least", [
    ({"contrast": 0.5}, 300), ({"saturation": 0.5}, 300), ({"hue": 0.2}, 300),
    ({"randaugment": {"operations": 1}}, 23),  # 9 operations that go both ways, and 5 that do not
])  # fmt: skip
def test_every_option_acts(option, least):
    assert len(distinct(draws(image=IMAGE // 2 + 60, mean=0.5, **option))) >= least


@pytest.mark.parametrize("augment, views, count", [
    ({}, None, 1),
    ({"flip": True}, None, 2),
    ({"crop": [1, 0]}, None, 2),
    ({"rotate": 12, "shift": 2}, None, 7),
    ({"scale": 0.12, "rotate": 12, "elastic": 5}, None, 11),
    ({}, "combinations", 1),
    ({"scale": 0.12, "rotate": 12, "elastic": 5}, "combinations", 27),
])  # fmt: skip
def test_the_views_that_vote_follow_the_augmentation(augment, views, count):
    transform = transform_of(**augment)
    voting = VotingViews.of(transform, VoteOptions(views=views))
    seen = render(transform, voting.views, training=False)
    assert len(seen) == len(distinct(seen)) == count


@pytest.mark.parametrize("views, offsets, centre_share", [
    (None, [(1, 1), (0, 1), (3, 1), (1, 0), (1, 3)], 1 / 3),
    ("combinations", [(1, 1), (0, 0), (0, 3), (3, 0), (3, 3)], 1 / 5),
])  # fmt: skip
def test_the_crops_that_vote_reach_the_images_edges(views, offsets, centre_share):
    transform = transform_of(crop=3, flip=True)
    voting = VotingViews.of(transform, VoteOptions(views=views))
    crops = [IMAGE[:, y : y + 9, x : x + 7] for y, x in offsets]
    expected = [view for crop in crops for view in (crop, crop[:, :, ::-1])]
    np.testing.assert_allclose(render(transform, voting.views, training=False), expected)
    assert voting.weights[:2].sum() / voting.weights.sum() == pytest.approx(centre_share)


GEOMETRIC = {"crop": 2, "flip": True, "rotate": 15, "scale": 0.2, "elastic": 3, "noise": 0.1}


@pytest.mark.parametrize(
    "edit", [{"cutout": 2}, {"mixup": 0.2}, {"cutmix": 1}, {"hue": 0.1}, {"randaugment": {}}]
)
def test_only_augmentation_that_edits_pixels_needs_the_long_record(edit):
    assert transform_of(**GEOMETRIC).view_type == records.VIEW
    assert transform_of(**GEOMETRIC, **edit).view_type == records.EDITED_VIEW


def test_both_kinds_of_record_give_the_same_geometry():
    transform, keys = transform_of(**GEOMETRIC), random.derive(0, np.arange(8))
    short, long = (
        draw_views(transform, keys, out=np.empty(8, kind))
        for kind in (records.VIEW, records.EDITED_VIEW)
    )
    np.testing.assert_array_equal(render(transform, short), render(transform, long))
