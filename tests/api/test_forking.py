import os
import subprocess
import sys

import pytest

import cudacnn
from tests import tiny

FORKS_MID_PREDICTION = """
import os, signal, sys, threading
import cudacnn
from cudacnn.inference.evaluator import Evaluator
from cudacnn.kernels.cpu import blas
from tests import tiny
from tqdm import tqdm

model, images = cudacnn.load(sys.argv[1], "cpu"), tiny.stripes(40, 9)[0]
expected, inside, forked = model.predict(images), threading.Event(), threading.Event()
usual = Evaluator._totals

def stalled(*arguments):
    Evaluator._totals = usual
    with blas._lock, tqdm.get_lock():
        inside.set()
        forked.wait()
    return usual(*arguments)

Evaluator._totals = stalled
thread = threading.Thread(target=model.predict, args=[images[::-1]])
thread.start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    with blas.single_threaded_blas(), tqdm.get_lock():
        os._exit(model.predict(images) != expected)
status = os.waitpid(child, 0)[1]
forked.set()
thread.join()
sys.exit(status != 0 or model.predict(images) != expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_is_forked_while_a_thread_predicts_can_predict(tmp_path):
    run = cudacnn.train(tiny.write_config(tmp_path, train={"epochs": 1}), output=tmp_path / "run")
    command = [sys.executable, "-c", FORKS_MID_PREDICTION, run]
    subprocess.run(command, check=True, timeout=120, env=os.environ | {"OMP_NUM_THREADS": "2"})
