"""Translates each of the original's layers, with a note wherever the result differs."""

import math
from typing import Any

from cudacnn.convert.graph import OldLayer
from cudacnn.layers import DATA

Entry = dict[str, Any]
Shape = tuple[int, ...]  # channels, height and width; empty for a vector

ACTIVATIONS = {
    "NL_RELU": "relu",
    "NL_LRELU": "leaky_relu",
    "NL_TANH": "scaled_tanh",
    "NL_SIGMOID": "sigmoid",
}
SPATIAL = ("CONVCFM", "CONV", "NIN", "LOCAL", "ONE", "LRN", "POOLING")
WEIGHTED = ("CONVCFM", "CONV", "NIN", "LOCAL", "ONE", "FC", "SOFTMAX")


class Translator:
    """A method for each of the original's layer types adds its entries and returns its shape.

    With `as_trained`, the network is what the original really computed, defects included, which is
    what its weights expect. Otherwise it is what the config says.
    """

    def __init__(
        self, layers: dict[str, OldLayer], shape: Shape, notes: list[str], as_trained: bool
    ) -> None:
        self.entries: list[Entry] = []
        self.places: list[str] = []  # of each entry, in the old file
        self.notes, self.as_trained = notes, as_trained
        self._latest_non_linearity = "NULL"  # of the blocks so far, other than NIN
        self.is_legacy_format = any(
            layer.kind == "NIN" and "KERNEL_AMOUNT" not in layer.block.settings
            for layer in layers.values()
        )
        if self.is_legacy_format:
            notes.append(
                "network: a NIN has no KERNEL_AMOUNT, on which the original aborts. This follows "
                "the apparent intent: such a NIN keeps its width, and CONV is dense"
            )
        images = DATA
        if as_trained and shape[0] > 1:
            images = self._first_channel_only(layers[DATA], shape[0])
        shapes = {DATA: shape}
        for self.layer in (layer for layer in layers.values() if layer.inputs):
            self.block, shape = self.layer.block, shapes[self.layer.inputs[0]]
            self.inputs = [images if name == DATA else name for name in self.layer.inputs]
            if self.layer.kind in SPATIAL and not shape:
                problem = f"{self.layer.kind} needs maps, but `{self.inputs[0]}` gives a vector"
                raise self.block.error("INPUT", problem)
            shapes[self.layer.name] = getattr(self, f"_{self.layer.kind.lower()}")(shape)
            if self.layer.kind in WEIGHTED:
                self.entries[-1]["weight_decay"] = self.block.number("WEIGHT_DECAY")
                self.block.used_keys |= {"initW", "initType"}

    def _first_channel_only(self, data: OldLayer, channels: int) -> str:
        """Copies channel 0 into every channel, and returns the name of the result."""
        self.layer, self.block, self.inputs = data, data.block, [DATA]
        self._add("Split", "first_channel", parts=channels, part=0)
        self.inputs *= channels
        self._add("Combine", "repeated")
        self._note("every channel is a copy of the first, as it was when these weights trained")
        return self.inputs[0]

    def _add(self, kind: str, step: str = "", **options: Any) -> None:
        """Adds an entry, without its options that are None. `step` names a helper, as NAME.step."""
        name = f"{self.layer.name}.{step}" if step else self.layer.name
        entry: Entry = {"name": name, "type": kind}
        if len(self.inputs) > 1:
            entry["inputs"] = self.inputs
        elif self.inputs[0] != (self.entries[-1]["name"] if self.entries else DATA):
            entry["input"] = self.inputs[0]
        self.entries.append(entry | {k: v for k, v in options.items() if v is not None})
        self.places.append(self.block.place)
        self.inputs = [name]

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.layer.name}: {text}")

    def _activation(self) -> str | None:
        word = self.block.word("NON_LINEARITY", "NULL")
        if self.layer.kind != "NIN":
            self._latest_non_linearity = word
        elif self.as_trained and word != self._latest_non_linearity:
            written, word = word[:60], self._latest_non_linearity
            self._note(f"these weights trained with an earlier block's {word[:60]}, not {written}")
        if word == "NL_SIGMOID" and self.as_trained:
            self._note("no activation: NL_SIGMOID did nothing when these weights trained")
            return None
        if word == "NL_TANH":
            self._note("NL_TANH is `scaled_tanh`, 1.7159 tanh(2x/3)")
        elif word == "NL_SIGMOID":
            self._note("NL_SIGMOID is a true sigmoid here; the original left it unimplemented")
        elif word not in (*ACTIVATIONS, "NULL"):
            self._note(f"no activation, as in the original: `{word[:60]}` is not one that it knew")
        return ACTIVATIONS.get(word)

    def _convcfm(self, shape: Shape) -> Shape:
        return self._convolution("ConvCFM", shape, self.block.whole("KERNEL_AMOUNT"))

    def _conv(self, shape: Shape) -> Shape:
        if self.is_legacy_format:
            return self._convolution("Conv", shape, self.block.whole("KERNEL_AMOUNT"))
        self.block.used_keys.add("KERNEL_AMOUNT")
        self._note(f"CONV is depthwise and ignores KERNEL_AMOUNT, so it has {shape[0]} channel(s)")
        return self._convolution("Conv", shape, shape[0], groups=shape[0] if shape[0] > 1 else None)

    def _convolution(self, kind: str, shape: Shape, channels: int, **options: Any) -> Shape:
        kernel, padding = self.block.whole("KERNEL_SIZE"), self.block.whole("PADDING", 0)
        sides = [side + 2 * padding - kernel + 1 for side in shape[1:]]
        if min(sides) < 1:
            problem = f"a kernel of {kernel} does not fit its input of {'x'.join(map(str, shape))}"
            raise self.block.error("KERNEL_SIZE", problem)
        options |= {"kernel": kernel, "padding": padding or None, "activation": self._activation()}
        self._add(kind, channels=channels, **options)
        return channels, *sides

    def _nin(self, shape: Shape) -> Shape:
        channels = self.block.whole("KERNEL_AMOUNT", default=str(shape[0]))
        if (activation := self._activation()) and not self.as_trained:
            self._note("its own NON_LINEARITY applies; the original used that of an earlier layer")
        self._add("NIN", channels=channels, activation=activation)
        return channels, *shape[1:]

    def _local(self, shape: Shape) -> Shape:
        kernel, padding = self.block.whole("KERNEL_SIZE"), None
        if kernel % 2 == 0:
            self._note("an even kernel reaches further up and left, hence the Pad and the Crop")
            self._add("Pad", "pad", padding=kernel // 2)
            self._add("Crop", "crop", size=[side + kernel - 1 for side in shape[1:]])
            padding = "valid"
        self._add("LocalConnect", kernel=kernel, padding=padding, activation=self._activation())
        return shape

    def _one(self, shape: Shape) -> Shape:
        self._add("One")
        return shape

    def _lrn(self, shape: Shape) -> Shape:
        channels, span = shape[0], self.block.whole("LRN_N")
        reach = channels - 1 if channels < span else span // 2
        size = 2 * reach + 1
        # Ours always divides by `size`; the original, by the channels that a window really has.
        alpha = self.block.number("LRN_ALPHA") * size / min(size, channels)
        if size != span or size > channels:
            self._note(f"`size: {size}` and `alpha: {alpha:g}` give the window of LRN_N = {span}")
        if 0 < reach < channels - 1:
            self._note(
                f"the first and last {reach} channel(s) differ: their sum of squares is divided "
                "as in the middle, where the original divided by their shorter window"
            )
        beta, k = self.block.number("LRN_BALTA"), self.block.number("LRN_K", minimum=1e-30)
        self._add("LRN", size=size, alpha=alpha, beta=beta, k=k, activation=self._activation())
        return shape

    def _pooling(self, shape: Shape) -> Shape:
        size, stride = self.block.whole("SIZE"), self.block.whole("SKIP")
        sides = [math.ceil(side / stride) for side in shape[1:]]
        overhang = max(size - 1 - (side - 1) % stride for side in shape[1:])  # of the last window
        window: Entry = {"size": size, "stride": stride if stride != size else None}
        if overhang >= stride or size > min(shape[1:]):
            window["padding"] = "end"
            self._note("`padding: end` keeps the original's output size, ceil(side / SKIP)")
        elif overhang > 0:
            window["ceil"] = True
        word, activation = self.block.word("POOLINGTYPE", "none"), self._activation()
        if word not in ("max", "avr", "average"):
            self._note(f"it averages, as in the original, since POOLINGTYPE is `{word[:60]}`")
        if word == "max" or overhang <= 0:
            mode = None if word == "max" else "average"
            self._add("Pooling", mode=mode, **window, activation=activation)
        else:
            self._note(f"a sum times 1/{size**2}: the original divided clipped windows by it too")
            self._add("Pooling", "sum", mode="sum", **window)
            self._add("Combine", mode="sum", weights=[size**-2], activation=activation)
        return shape[0], *sides

    def _branchlayer(self, shape: Shape) -> Shape:
        self._add("Branch")
        return shape

    def _combinelayer(self, shape: Shape) -> Shape:
        self._add("Combine", mode="flatten")
        return ()

    def _fc(self, shape: Shape) -> Shape:
        units = self.block.whole("NUM_FULLCONNECT_NEURONS")
        dropout = self.block.number("DROPOUT_RATE", below=1) or None
        self._add("FC", units=units, activation=self._activation(), dropout=dropout)
        return ()

    def _softmax(self, shape: Shape) -> Shape:
        # The original applied none here, but a later NIN inherited it.
        self._latest_non_linearity = self.block.word("NON_LINEARITY", "NULL")
        self._add("SoftMax")
        return ()
