"""From which filter size `method: fft` beats direct convolution, for a layer's three passes.

python -m benchmarks.fft [--device cpu] [--side 64] [--channels 16] [--batch 16]
"""

import argparse
import statistics

from cudacnn.config import parse_config
from cudacnn.data.synthetic import noise
from cudacnn.system.devices import open_device
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.step.timing import kernel_timings, step_seconds
from cudacnn.training.weights.starting import starting_arrays

CONFIG = """
data: {{}}
network:
  - {{name: before, type: NIN, channels: {channels}}}
  - {{name: timed, type: Conv, channels: {channels}, kernel: {kernel}, padding: same,
      bias: false, method: {method}}}
  - {{type: Pooling, mode: average, global: true}}
  - {{type: SoftMax}}
train: {{batch_size: {batch}, lr: 1e-4}}
"""
ITS_OUTPUTS = ("timed", "timed.weight:gradient", "before:gradient")


def seconds(arguments: argparse.Namespace, kernel: int, method: str) -> float:
    config = parse_config(CONFIG.format(kernel=kernel, method=method, **vars(arguments)))
    backend, dataset = (
        open_device(arguments.device, config.train),
        noise(arguments.batch, arguments.side, 3, 10),
    )
    engine = Engine(config, dataset, backend.precision, streams=False)
    loaded = LoadedEngine(engine, backend, starting_arrays(config, dataset, engine.network))
    step_seconds(loaded, 1)
    repeats = (kernel_timings(loaded) for _ in range(5))
    return statistics.median(
        sum(t.seconds for t in each if t.tensor in ITS_OUTPUTS) for each in repeats
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    for name, default in ("side", 64), ("channels", 16), ("batch", 16):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    print("| Filter | Direct, ms | FFT, ms | Speed of FFT |\n|---|---|---|---|")
    for kernel in 3, 5, 7, 9, 11, 15, 21:
        direct, fft = (seconds(arguments, kernel, method) for method in ("direct", "fft"))
        print(
            f"| {kernel} | {1e3 * direct:.1f} | {1e3 * fft:.1f} | {direct / fft:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
