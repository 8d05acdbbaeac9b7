"""Python imports this at start-up when `standin.environment` has put it on PYTHONPATH."""

from tests.emulator.standin.install import install

install()
