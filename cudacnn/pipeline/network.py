"""Builds a config's network for the images that the input pipeline delivers."""

from cudacnn.config import Config
from cudacnn.layers import Network, NetworkError
from cudacnn.layers.geometry import describe
from cudacnn.pipeline.transforms import InputTransform


def build_network(config: Config, transform: InputTransform, classes: int) -> Network:
    shape, augment = transform.preprocessing.shape, config.augment
    if (transform.grid < 1).any():
        raise config.error("augment.crop", f"`crop` leaves nothing of images of {describe(shape)}")
    for key in ("saturation", "hue"):
        if getattr(augment, key) and shape[3] != 3:
            raise config.error(f"augment.{key}", f"`{key}` needs colour images")
    if "depth" in augment.flip_axes and shape[0] == 1:
        raise config.error("augment.flip_axes", "only volumes have a depth to flip")
    for key in ("shift", "cutout"):
        if getattr(augment, key) >= max(shape[1:3]):
            problem = f"`{key}` is as large as images of {describe(shape)}"
            raise config.error(f"augment.{key}", problem)
    for index, layer in enumerate(config.layers):
        if config.data.multilabel and getattr(layer, "loss", None) == "mse":
            raise config.error(f"network.{index}.loss", "data.multilabel needs cross-entropy")
    try:
        return Network(config.layers, (*transform.grid.tolist(), shape[3]), classes)
    except NetworkError as error:
        raise config.network_error(error) from None


def shrunk_networks(
    config: Config, transform: InputTransform, network: Network
) -> dict[float | None, Network]:
    """The network at each size of progressive resizing, and under None at full size."""
    networks: dict[float | None, Network] = {None: network}
    for index, stage in enumerate(config.augment.sizes):
        key = f"augment.sizes.{index}.size"
        if stage.size > min(network.shape[1:3]):
            problem = f"{stage.size} is more than the network's input of {describe(network.shape)}"
            raise config.error(key, f"`sizes` can only shrink images, and {problem}")
        try:
            networks[stage.size] = network.resized(transform.shrunk_grid(stage.size).tolist())
        except NetworkError as error:
            raise config.error(key, f"at a size of {stage.size}, {error}") from None
    return networks
