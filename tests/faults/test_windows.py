"""Windows, simulated: its rules for open files, and its shells' quoting."""

import sys
import threading
from pathlib import Path

import pytest

from cudacnn.system import shell
from tests.faults import traps
from tests.faults.running import assert_same_run, metrics, progress, stop_at
from tests.faults.windows import windows_sharing_rules


def test_viewers_of_the_metrics_and_the_log_do_not_end_the_run(cli, config, unbroken):
    stop_at(cli, 9, "train", config, "--output", "run")
    with windows_sharing_rules() as viewed:
        viewed |= {"run/metrics.csv", "run/log.txt"}
        message = cli("train", "--resume", "run").stderr
    assert progress("run").epoch == 3 and len(metrics("run")) == 1
    assert "metrics.csv is open in another program" in message
    cli(*message.partition("then run: cudacnn")[2].split())
    assert_same_run("run", unbroken)


def test_the_metrics_and_the_log_catch_up_once_the_viewer_has_closed(cli, config, unbroken):
    with (
        windows_sharing_rules() as viewed,
        traps.before("cudacnn.training.trainer.Trainer._train_epoch", viewed.clear, 3),
    ):
        viewed |= {"run/metrics.csv", "run/log.txt"}
        message = cli("train", config, "--output", "run").stderr
    assert_same_run("run", unbroken)
    assert Path("run/log.txt").read_text() == message


def test_a_save_waits_for_a_reader_of_the_checkpoint(cli, config, unbroken):
    with windows_sharing_rules() as viewed:
        viewed.add("run/last.safetensors")
        with traps.before("os.fsync", threading.Timer(0.3, viewed.clear).start, 3):
            cli("train", config, "--output", "run")
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("parents, word, quoted", [
    (["cmd.exe"], r"Result\tiny-2", r"Result\tiny-2"),
    (["cmd.exe", "pwsh.exe"], r"C:\Jo's R&D\run", r'''"C:\Jo's R&D\run"'''),
    ([], "100%PATH% sure\\", r'"100"^%"PATH"^%" sure\\"'),
    (["python.exe", "pwsh.exe"], r"C:\Jo's $HOME", r"'C:\Jo''s $HOME'"),
    (["powershell.exe"], "a,b", "'a,b'"),
    (["bash.exe"], r"Result\tiny", r"'Result\tiny'"),
])  # fmt: skip
def test_printed_commands_suit_the_shell(monkeypatch, parents, word, quoted):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(shell, "_parent_names", lambda: parents)
    assert shell.command_line("cudacnn", "test", word) == f"cudacnn test {quoted}"
