"""Old configs to convert, and a way to run the command on them."""

from pathlib import Path

from cudacnn.cli.main import main

HERE = Path(__file__).parent
MNIST = (HERE / "mnist.txt").read_text()
EVERY_LAYER = (HERE / "every_layer.txt").read_text()
HEAD = "LAYER = SOFTMAX; NUM_CLASSES = 10; WEIGHT_DECAY = 0;"


def chain(*layers, top="CHANNELS = 1;"):
    """Each layer reads the one before, and they are called l0, l1, ..."""
    names = ["data", *(f"l{index}" for index in range(len(layers) + 1))]
    blocks = [
        f"[{layer} NAME = {name}; INPUT = {source};]\n"
        for layer, source, name in zip([*layers, HEAD], names, names[1:], strict=False)
    ]
    return f"BATCH_SIZE = 8; {top}\n[LAYER = DATA; NAME = data;]\n" + "".join(blocks)


def cudacnn(*words):
    return main([str(word) for word in words])


def convert(folder, content, *options, name="new"):
    """Returns the exit status."""
    old = folder / "old.txt"
    old.write_bytes(content.encode() if isinstance(content, str) else content)
    return cudacnn("convert", old, folder / f"{name}.yaml", *options)
