"""Loads the report's template, which escapes all that it is given."""

import hashlib
import marshal
import math
import statistics
import sys
from pathlib import Path

import jinja2

from cudacnn.kernels.cache import cached_bytes
from cudacnn.system.console import duration, printable, quantity


def load_template() -> jinja2.Template:
    """Loads the template. Its code is cached, since compiling takes longer than a small report."""
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "percent": lambda share: "-" if math.isnan(share) else f"{share:.1%}",
        "commas": "{:,}".format,
        "quantity": quantity,
        "duration": duration,
        "stdev": statistics.stdev,
    }
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    inputs = source, Path(__file__).read_bytes(), jinja2.__version__, sys.version
    name = hashlib.sha256(repr(inputs).encode()).hexdigest()
    code = cached_bytes("templates", name, lambda: marshal.dumps(environment.compile(source)))
    return jinja2.Template.from_code(environment, marshal.loads(code), environment.globals)
