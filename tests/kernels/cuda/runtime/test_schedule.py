"""Streams and shared scratch memory never change what a program computes."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda.launch import Collective
from cudacnn.kernels.cuda.runtime import backend as cuda
from cudacnn.kernels.cuda.runtime.schedule import COLLECTIVE_STREAM, OVERLAP, graph_nodes, schedule
from cudacnn.kernels.cuda.runtime.survey import H100, Cost, survey
from cudacnn.kernels.ops import Augment
from cudacnn.kernels.records import TARGET, VIEW
from cudacnn.kernels.tensor import Arena, Tensor
from tests.emulator import KernelError, cuda_backend
from tests.kernels.toys import Given, add, vector


def random_program(seed):
    random = np.random.default_rng(seed)
    kept = [vector(f"k{i}", persistent=True, initial=random.uniform(-1, 1, 64)) for i in range(6)]
    live, program = kept.copy(), []
    for step in range(60):
        a, b = (random.choice(live[-8:] + kept[:2]) for _ in "ab")
        y = vector(f"t{step}", random.choice([64, 128]))
        y = random.choice(kept) if random.random() < 0.3 else y
        program.append(add(a, b, y))
        live.append(y)
    return program, kept


def run_twice(program, kept, tier):
    backend = cuda_backend(tier)
    (run,) = backend.load([program])
    run(), run()
    return [backend.read(tensor)() for tensor in kept]


@pytest.mark.parametrize("seed, tier", list(enumerate(4 * ["mma", "wgmma"])))
def test_a_random_program_gives_what_running_it_in_order_gives(seed, tier):
    program, kept = random_program(seed)
    values = {tensor: tensor.initial.astype(np.float32) for tensor in kept}
    for op in program * 2:
        a, b = (np.resize(values[tensor], op.outputs[0].shape) for tensor in op.inputs)
        values[op.outputs[0]] = a + 2 * b
    np.testing.assert_array_equal(run_twice(program, kept, tier), [values[each] for each in kept])

    plan = schedule(program, H100)
    assert len(set(plan.streams)) > 1
    assert plan.scratch_bytes < sum(map(H100.bytes, plan.offsets)) / 2


@pytest.mark.parametrize("tier", ["mma", "wgmma"])
@pytest.mark.parametrize("fault", ["waits", "offsets"])
def test_the_emulator_sees_a_missing_wait_or_wrongly_shared_memory(fault, tier, monkeypatch):
    def faulty(program, target):
        plan = schedule(program, target)
        wrong = {"waits": [[]] * len(plan.waits), "offsets": dict.fromkeys(plan.offsets, 0)}
        return replace(plan, **{fault: wrong[fault]})

    monkeypatch.setattr(cuda, "schedule", faulty)
    with pytest.raises(KernelError, match="race"):
        run_twice(*random_program(0), tier)


def backward_pass(layers):
    """Each layer's gradient feeds its weight gradient, and the next layer's."""
    weights, program = vector("weights", persistent=True), []
    dy = weights
    for layer in range(layers):
        dx = vector(f"dx{layer}")
        program += [add(dy, dy, vector(f"dw{layer}", persistent=True)), add(dy, weights, dx)]
        dy = dx
    return program


def ancestors(plan):
    before, tails = [], {}
    for index, stream in enumerate(plan.streams):
        direct = plan.waits[index] + tails.get(stream, [])
        before.append(set(direct).union(*(before[earlier] for earlier in direct)))
        tails[stream] = [index]
    return before


def test_weight_gradients_overlap_with_the_next_layer_in_bounded_memory():
    plan = schedule(backward_pass(50), H100)
    before = ancestors(plan)
    for weight_gradient in range(0, 96, 2):
        assert weight_gradient not in before[weight_gradient + 1] | before[weight_gradient + 3]
    assert plan.scratch_bytes <= OVERLAP * 256


@pytest.mark.parametrize("seed", range(4))
def test_a_graph_orders_the_tasks_as_their_streams_do_with_no_needless_edge(seed):
    plan = schedule(random_program(seed)[0], H100)
    before = ancestors(plan)
    implied = [set().union(*(before[each] for each in earlier)) for earlier in before]
    assert [set(node.needs) for node in graph_nodes(plan)] == list(
        map(set.__sub__, before, implied)
    )


def test_weight_gradients_have_the_lower_priority():
    nodes = graph_nodes(schedule(backward_pass(3), H100))
    assert [node.priority for node in nodes] == 3 * [-1, -2]


def test_a_chain_stays_on_one_stream_in_two_buffers():
    chain = [vector("x", persistent=True), *(vector(f"t{i}") for i in range(2000))]
    plan = schedule([add(x, x, y) for x, y in itertools.pairwise(chain)], H100)
    assert (set(plan.streams), any(plan.waits), plan.scratch_bytes) == ({0}, False, 2 * 256)


class TwoAlikeRanks:
    rank, size = 0, 2

    def sum_in_place(self, array):
        array *= 2


def test_collectives_keep_their_order_and_block_no_other_work():
    x = vector("x", persistent=True, initial=np.ones(64))
    a, b, c = Arena(vector(name) for name in "abc").parts
    sums = [Given((), (c,), [Collective(c, 64)]), Given((), (a, b), [Collective(a, 128 + 64)])]
    program = [add(x, x, c), sums[0], add(x, x, a), add(a, x, b), sums[1]]
    plan = schedule(program, H100)
    assert [i for i, stream in enumerate(plan.streams) if stream == COLLECTIVE_STREAM] == [1, 4]
    assert 1 not in ancestors(plan)[3]

    backend = cuda_backend("mma", TwoAlikeRanks())
    backend.load([program])[0]()
    assert [set(backend.read(part)().tolist()) for part in (a, b, c)] == [{6}, {10}, {6}]


def test_a_survey_counts_each_program_and_the_pool_that_they_share():
    x, small, large = vector("x", persistent=True), vector("small"), vector("large", 128)
    programs = [[add(x, x, small), add(small, x, x)], [add(x, x, large)]]
    result = survey(programs, H100)
    assert result.programs == [Cost(2, 1024, 14), Cost(1, 768, 7)]
    assert result.footprint == 256 + 512 == cuda_backend("mma").footprint(programs)


def test_a_tensor_past_32_bit_indices_is_refused():
    x = vector("x", persistent=True)
    with pytest.raises(TooLarge, match="huge has 2,147,483,648 elements"):
        survey([[add(x, x, vector("huge", 2**31))]], H100)


def test_stored_images_may_pass_32_bit_indices_and_only_a_batch_of_them_moves():
    def step(count):
        images = Tensor("images", (count, 1, 32, 32, 3), np.dtype(np.uint8), (), persistent=True)
        views = Tensor("views", (4, 1), VIEW, (), persistent=True)
        targets, y = (
            Tensor("targets", (4,), TARGET, (), persistent=True),
            Tensor("y", (4, 1, 32, 32, 3)),
        )
        return survey([[Augment(images, views, targets, y, 255.0, (0.0,) * 3, (1.0,) * 3)]], H100)

    assert step(2**22).persistent_bytes > 2**33
    assert step(2**22).programs == step(4).programs
