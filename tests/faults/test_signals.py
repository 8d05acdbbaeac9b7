import contextlib
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import cudacnn
from cudacnn.errors import Stopped
from tests.faults import traps
from tests.faults.running import (
    BIN,
    advised,
    assert_same_run,
    await_line,
    command,
    finished,
    metrics,
    progress,
    started,
)

SIGNALS = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)


@SIGNALS
def test_a_signal_from_outside_saves_the_run(config, number):
    with started("train", config, "train.epochs=1000000", "--output", "run") as process:
        await_line(process, "epoch")
        process.send_signal(number)
        assert "stopped and saved" in finished(process, 128 + number).stderr
    assert [row["epoch"] for row in metrics("run")] == list(range(1, progress("run").epoch + 1))


def test_the_printed_command_resumes_from_a_shell_anywhere(config, unbroken):
    run = Path("""it's a "run" $HOME=é""")
    trap = "arm(at_step(9, send('SIGTERM')))"
    stop = command("train", config, "--output", run, "--device", "cpu", prelude=trap, status=143)
    assert progress(run).epoch == 1 and 0 < progress(run).step < 7
    assert advised(stop)[-2:] == ["--device", "cpu"]
    line = stop.stderr.partition("To go on: ")[2]
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(line, shell=True, cwd=unbroken, env=env, check=True)
    assert_same_run(run, unbroken)


@SIGNALS
def test_a_signal_before_training_leaves_nothing(config, number):
    trap = f"arm(before('cudacnn.training.preparation.load_dataset', send('{number.name}')))"
    command("train", config, prelude=trap, status=128 + number)
    assert not Path("Result").exists()


def test_a_signal_that_a_library_turns_into_an_error_is_still_a_stop(config):
    trap = """
def importing():
    try:
        send('SIGINT')()
    except BaseException:
        raise ImportError('initialisation failed')
arm(before('cudacnn.training.preparation.load_dataset', importing))"""
    command("train", config, prelude=trap, status=130)


@pytest.mark.parametrize(
    "moment, call, saved",
    [
        ("cudacnn.inference.evaluator.Evaluator.vote_totals", 2, (1, 7)),
        ("cudacnn.training.checkpoint_writer.CheckpointWriter.save", 3, (3, 0)),
        ("cudacnn.training.checkpoint_writer.CheckpointWriter.close", 1, (3, 0)),
    ],
    ids=["validation", "last save", "waiting for the disk"],
)
def test_a_signal_between_steps_is_not_lost(cli, config, unbroken, moment, call, saved):
    trap = f"arm(before('{moment}', send('SIGTERM'), {call}))"
    stop = command("train", config, "--output", "run", prelude=trap, status=143)
    assert (progress("run").epoch, progress("run").step) == saved
    cli(*advised(stop)[1:])
    assert_same_run("run", unbroken)


def test_a_second_signal_does_not_cut_the_save_short(config):
    trap = """
arm(at_step(2, send('SIGINT')))
arm(before('cudacnn.training.checkpoint_writer.CheckpointWriter.close', send('SIGINT')))"""
    command("train", config, "--output", "run", prelude=trap, status=130)
    assert progress("run").step >= 2


def test_a_report_that_was_interrupted_is_written_on_resume(cli, config, unbroken):
    report = unbroken / "report.html"
    report.write_text("of the first three epochs")
    trap = "arm(before('cudacnn.training.finishing.Model', send('SIGTERM')))"
    longer = "train", "--resume", unbroken, "train.epochs=4", "report=true"
    stop = command(*longer, prelude=trap, status=143)
    assert shlex.join(advised(stop)) in (unbroken / "log.txt").read_text()
    cli(*advised(stop)[1:])
    assert "<html" in report.read_text()


def test_closing_the_terminal_saves_the_run(config):
    terminal, line = pty.openpty()
    adopt = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); import cudacnn.__main__"
    words = sys.executable, "-c", adopt, "train", config, "train.epochs=1000000", "--output", "run"
    process = subprocess.Popen(words, stdin=line, stdout=line, stderr=line, start_new_session=True)
    try:
        os.close(line)
        with os.fdopen(terminal, "rb") as screen:
            assert any(text.startswith(b"epoch") for text in screen)
        assert process.wait(60) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert f"stopped and saved {progress('run').position}" in Path("run/log.txt").read_text()


def test_under_nohup_a_hang_up_and_dead_output_do_not_stop_the_run(config, unbroken):
    trap = """
signal.signal(signal.SIGHUP, signal.SIG_IGN)
def hang_up():
    terminal, line = os.openpty()
    os.close(terminal)
    os.dup2(line, 1), os.dup2(line, 2)
    send('SIGHUP')()
arm(at_step(2, hang_up))"""
    command("train", config, "--output", "run", prelude=trap)
    assert_same_run("run", unbroken)
    assert "epoch 3/3" in Path("run/log.txt").read_text()


def test_a_closed_pipe_does_not_stop_the_run(config, unbroken):
    with started("train", config, "--output", "run") as process:
        process.stdout.close(), process.stderr.close()
        assert process.wait(60) == 0
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_loop_of_trials_does_not_swallow_a_stop(config, name):
    stop = traps.before("cudacnn.training.step.loaded.LoadedEngine.queue", traps.send(name), 2)
    with stop, pytest.raises(KeyboardInterrupt, match="To go on") as raised:
        for seed in range(3):
            with contextlib.suppress(Exception):
                cudacnn.train(config, f"train.seed={seed}")
    assert isinstance(raised.value, Stopped) and progress("Result/tiny").step
    assert [path.name for path in Path("Result").iterdir()] == ["tiny"]
