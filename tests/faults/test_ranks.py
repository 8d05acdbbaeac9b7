"""Real MPI jobs, on this machine's loopback."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from cudacnn import load
from cudacnn.config import load_config
from cudacnn.data.load import load_dataset
from cudacnn.kernels import ops
from cudacnn.kernels.cuda import device_count, open_cuda
from cudacnn.kernels.tensor import Arena, Real, Tensor
from cudacnn.layers.plan import training
from cudacnn.system import distributed
from cudacnn.system.process_group import SINGLE_PROCESS, SingleProcessGroup
from cudacnn.training.step.engine import Engine
from tests import tiny
from tests.emulator import cuda_backend
from tests.faults.running import (
    EMULATED,
    advised,
    assert_same_but_for_rounding,
    assert_same_run,
    await_line,
    command,
    contents,
    finished,
    metrics,
    needs_mpi,
    progress,
    started,
    stop_at,
)

pytestmark = needs_mpi
slow = pytest.mark.slow
OWN_ARGUMENTS = "import sys; sys.argv = [w.format(rank=os.environ['PMI_RANK']) for w in sys.argv]"


@pytest.fixture
def plain(cli, tmp_path):
    """With dropout and mixup, but no batch norm, whose statistics are each rank's own."""
    train = {"batch_size": 7, "precision": "fp32", "clip": 2, "average": 0.5}
    return tiny.write_config(tmp_path, train=train, augment={"mixup": 0.4, "flip": True})


@pytest.mark.parametrize("ranks, overrides", [
    (2, "train.accumulate=2 vote.every=2 vote.below=0.7"),
    (3, "train.batch_size=2 train.epochs=1 train.lr=0.005"),  # a rank has no image
    pytest.param(3, "train.optimizer=muon train.sampling=balanced", marks=slow),
    pytest.param(2, "train.optimizer=sdca train.weight_decay=0.01", marks=slow),
    pytest.param(2, "train.groups=[{match:\tdense,stop:\t0.5}]", marks=slow),
    pytest.param(4, "data.validation=0.01", marks=slow),  # a rank has none to score
])  # fmt: skip
def test_several_ranks_train_the_model_that_one_does(cli, plain, ranks, overrides):
    arguments = "train", plain, *overrides.split(" "), "--device", "cpu"
    alone = cli(*arguments, "--output", "alone")
    together = command(*arguments, ranks=ranks)
    assert_same_but_for_rounding("Result/tiny", "alone")
    assert [path.name for path in Path("Result").iterdir()] == ["tiny"]
    assert together.stderr.count("\n") == alone.stderr.count("\n")
    assert together.stderr == Path("Result/tiny/log.txt").read_text()
    assert together.stdout.count("\n") == alone.stdout.count("\n")


def test_batch_norm_resumes_exactly_and_is_scored_as_it_is_saved(cli, config):
    arguments = "train", config, "calibrate=false", "--device", "cpu", "--output"
    command(*arguments, "unbroken", ranks=2)
    trap = "arm(at_step(9, send('SIGTERM')), rank=1); arm(single_steps(), rank=0)"
    stop = command(*arguments, "run", prelude=trap, ranks=2, status=143)
    assert stop.stderr.count("To go on") == 1 and advised(stop)[:3] == ["mpiexec", "-n", "2"]
    command(*advised(stop)[4:], ranks=2)
    assert_same_run("run", "unbroken")

    split = load_dataset(load_config(config).data).validation
    [model] = load("run/last.safetensors", "cpu").models
    probabilities = model.vote_totals(split.images, split.rows).probabilities
    loss = -np.log(probabilities[np.arange(len(split)), split.labels]).mean()
    assert metrics("run")[-1]["val_loss"] == pytest.approx(loss, rel=1e-4)


def test_a_run_resumes_on_any_number_of_ranks(cli, plain):
    cli("train", plain, "--output", "alone", "--device", "cpu")
    stop = stop_at(cli, 2, "train", plain, "--output", "run", "--device", "cpu")
    trap = "arm(at_step(7, send('SIGINT')))"
    command(*advised(stop)[1:], prelude=trap, ranks=3, status=130)
    assert progress("run").epoch == 1
    cli(*advised(stop)[1:])
    assert_same_but_for_rounding("run", "alone")


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
def test_a_signal_to_mpiexec_saves(plain, number):
    with started("train", plain, "train.epochs=1000000", "--device", "cpu", ranks=2) as job:
        await_line(job, "epoch")
        job.send_signal(number)
        assert "stopped and saved" in finished(job, 128 + number).stderr
    assert len(metrics("Result/tiny")) == progress("Result/tiny").epoch


@pytest.mark.parametrize("rank, action", [
    (1, "send('SIGKILL')"),
    pytest.param(0, "send('SIGKILL')", marks=slow),
    (1, "fail(OSError('the disk is gone'))"),
])  # fmt: skip
def test_a_rank_that_dies_ends_the_job(plain, rank, action):
    trap = f"arm(before('cudacnn.inference.evaluator.Evaluator.vote_totals', {action}), {rank})"
    trap += "; import cudacnn.system.distributed; cudacnn.system.distributed.GRACE_SECONDS = 0.1"
    with started("train", plain, "--device", "cpu", prelude=trap, ranks=2) as job:
        message = finished(job, None).stderr
    assert "3 epochs of" in Path("Result/tiny/log.txt").read_text()  # so it died in the trap
    assert "SIGKILL" in action or "rank 1: error: the disk is gone" in message


@pytest.mark.parametrize("words, complaint", [
    ("train.lr=fast", "train.lr"),
    ("--output tiny.npz", "cannot write in"),  # which only rank 0 finds out
])  # fmt: skip
def test_bad_input_gets_one_message(plain, words, complaint):
    patient = "import cudacnn.system.distributed; cudacnn.system.distributed.GRACE_SECONDS = 500"
    refusal = command("train", plain, *words.split(), prelude=patient, ranks=2, status=2)
    assert refusal.stderr.count("error:") == 1 and complaint in refusal.stderr.splitlines()[-1]


@pytest.mark.parametrize("word, complaint", [
    ("train.seed={rank}", "differ in train.seed: rank 0 has 0, and rank 1 has 1"),
    pytest.param("--output=run{rank}", "differ in folder", marks=slow),
    pytest.param("data.path=data{rank}.npz", "differ in data:", marks=slow),
])  # fmt: skip
def test_tasks_that_are_not_one_run_are_refused(plain, word, complaint):
    for rank in range(2):
        images, labels = tiny.stripes(70, rank)
        np.savez(f"data{rank}.npz", train_images=images, train_labels=labels)
    before = contents(".")
    refusal = command("train", plain, word, prelude=OWN_ARGUMENTS, ranks=2, status=2).stderr
    assert complaint in refusal and refusal.count("CUDACNN_DISTRIBUTED=0") == 1
    assert contents(".") == before


def test_tasks_can_each_train_alone(cli, plain):
    words = "train.seed={rank}", "--output=run{rank}"
    alone = {"CUDACNN_DISTRIBUTED": "0", "SLURM_STEP_NUM_TASKS": "2"}
    command("train", plain, *words, prelude=OWN_ARGUMENTS, ranks=2, env=alone)
    cli("train", plain, "train.seed=1", "--output", "expected")
    assert_same_run("run1", "expected")
    assert metrics("run0") != metrics("run1")


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=slow)])
def test_a_hung_rank_ends_the_job(plain, rank):
    trap = f"""
from cudacnn.system.distributed import init_process_group
def hang():
    import time
    time.sleep(1000)
def impatient():  # only now, so that a slow start cannot time out
    init_process_group()._timeout = 1
arm(before('cudacnn.training.trainer.Trainer._train_epoch', impatient, 2))
arm(before('cudacnn.inference.evaluator.Evaluator.vote_totals', hang, 2), {rank})"""
    with started("train", plain, "--output", "run", prelude=trap, ranks=2) as job:
        assert "another rank has not answered for 1 s" in finished(job, None).stderr
    assert progress("run").epoch == 1


@slow
@pytest.mark.skipif("OPENMPI" not in os.environ, reason="set OPENMPI to where it is installed")
def test_under_open_mpi_the_printed_way_to_stop_saves(plain):
    home = Path(os.environ["OPENMPI"])
    env = {
        "MPI4PY_LIBMPI": str(home / "lib/libmpi.so"),
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_pml": "ob1",
    }
    mpiexec = [home / "bin/mpiexec", "--allow-run-as-root", "--oversubscribe"]
    with started("train", plain, "train.epochs=1000000", ranks=2, env=env, mpiexec=mpiexec) as job:
        await_line(job, "to stop and save, send SIGUSR1 to mpiexec")
        await_line(job, "epoch")
        job.send_signal(signal.SIGUSR1)
        assert "stopped and saved" in finished(job, None).stderr
    assert len(metrics("Result/tiny")) == progress("Result/tiny").epoch


@pytest.mark.parametrize("other_ranks_group, threads", [("/job", 2), ("/other", 4)])
def test_ranks_in_one_cgroup_share_its_quota(monkeypatch, other_ranks_group, threads):
    monkeypatch.setattr("cudacnn.kernels.host.allowed_cores", lambda: set(range(64)))
    monkeypatch.setattr("cudacnn.kernels.host.cpu_quotas", lambda: {"/job": 4.0})
    others = iter([set(range(64)), [other_ranks_group]])
    assert distributed._share_of_cores(lambda own: [own, next(others)]) == threads


def test_a_launchers_variables_are_checked(cli, plain, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "")
    cli("train", plain, "train.epochs=1")
    monkeypatch.setenv("PMI_SIZE", "two")
    assert "PMI_SIZE must be a number" in cli("train", plain, status=2).stderr
    monkeypatch.delenv("PMI_SIZE")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "mpiexec -n 4" in cli("train", plain, status=2).stderr


def test_ranks_share_the_cores_before_numpy_loads(plain):
    spy = """
import sys
def note(event, arguments):
    if event == 'import' and arguments[0] == 'numpy':
        os.write(1, f"threads {os.environ.get('OMP_NUM_THREADS')};".encode())
sys.addaudithook(note)"""
    job = command("train", "--help", prelude=spy, ranks=2, env={"OMP_NUM_THREADS": None})
    assert job.stdout.count(f"threads {max(len(os.sched_getaffinity(0)) // 2, 1)};") == 2


def test_two_emulated_gpus_train_the_model_that_one_cpu_does(cli, plain):
    cli("train", plain, "train.epochs=1", "--output", "alone", "--device", "cpu")
    buckets = "import cudacnn.layers.plan.training as plan; plan.BUCKET_ELEMENTS = 30"
    job = command("train", plain, "train.epochs=1", prelude=f"{EMULATED}\n{buckets}", ranks=2)
    assert "cuda:0, emulator" in job.stderr
    assert_same_but_for_rounding("Result/tiny", "alone")


@slow
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_both(plain):
    arguments = "train", plain, "train.epochs=1", "train.precision=fp16", "--output"
    for run, rank in ("first", 0), ("second", 1):
        prelude = f"{EMULATED}\narm(forward_overflows(1), rank={rank})"
        command(*arguments, run, prelude=prelude, ranks=2)
    assert_same_run("first", "second")
    assert progress("first").skipped_steps == 1


def test_buckets_are_summed_while_the_backward_pass_goes_on(plain, monkeypatch):
    monkeypatch.setattr(training, "BUCKET_ELEMENTS", 30)
    config, pair = load_config(plain), SingleProcessGroup()
    pair.size = 2
    engine = Engine(config, load_dataset(config.data), "fp32", False, pair)
    step, gradients = engine.phases[0].step, engine.state.gradients.parts
    sums = {place: op for place, op in enumerate(step) if isinstance(op, ops.AllReduce)}
    summed = [part.name for op in sums.values() for part in op.parts]
    assert sorted(summed) == sorted(part.name for part in gradients)
    first_layers = next(place for place, op in enumerate(step) if gradients[0] in op.writes())
    assert min(sums) < first_layers < max(sums)


@pytest.mark.uses_gpu
@pytest.mark.skipif(not device_count(), reason="needs a GPU")
def test_nccl_sums_over_one_rank_within_a_graph():
    if not pytest.importorskip("cupy.cuda.nccl").available:
        pytest.skip("needs the nccl extra")
    check_a_sum_over_one_rank(open_cuda(0, "fp32", world=SINGLE_PROCESS))


def test_the_emulator_sums_over_one_rank():
    check_a_sum_over_one_rank(cuda_backend("plain", SINGLE_PROCESS))


def check_a_sum_over_one_rank(backend):
    parts = Arena(Tensor(name, (1000,), Real.FULL, (), persistent=True) for name in "ab").parts
    (replay,) = backend.load([[ops.AllReduce(tuple(parts))]])
    for values in np.random.default_rng(0).random((2, 1000), np.float32):
        backend.write(parts[1], values)
        replay()
        np.testing.assert_array_equal(backend.read(parts[1])(), values)


@slow
def test_several_ranks_cross_validate_as_one_does(cli, plain):
    arguments = "train", plain, "train.epochs=1", "--folds", 2, "--device", "cpu"
    cli(*arguments, "--output", "alone")
    assert command(*arguments, ranks=2).stdout.count("mean accuracy") == 1
    for fold in "fold-1", "fold-2":
        assert_same_but_for_rounding(Path("Result/tiny", fold), Path("alone", fold))
    assert len(Path("Result/tiny/out_of_fold.csv").read_text().splitlines()) == 1 + 70
