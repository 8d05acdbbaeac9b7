from cudacnn.config import load_config
from cudacnn.data.load import load_dataset
from cudacnn.training.step.engine import Engine


def engine_of(path, *overrides):
    """The plan of that config on its own data, in fp32."""
    config = load_config(path, overrides)
    return Engine(config, load_dataset(config.data), "fp32", streams=True)
