"""What only the optimiser needs, and the update of a very large weight, hold up nothing else."""

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.runtime.schedule import graph_nodes, schedule
from cudacnn.kernels.cuda.runtime.survey import H100, survey
from tests.engines import step_of


def updates_in(program):
    return [index for index, op in enumerate(program) if isinstance(op, ops.Update)]


def test_a_large_weight_is_updated_beside_the_earlier_layers_gradients(monkeypatch):
    step = step_of("nin")
    early, _ = updates_in(step)
    assert step[early - 1].d_weights.name == "fc1.weight:gradient"
    nodes = graph_nodes(schedule(step, H100))
    lowest, last = (index for index, node in enumerate(nodes) if node.priority == 0)
    assert [index for index, node in enumerate(nodes) if lowest in node.needs] == [last]

    moved = survey([step], H100).programs[0].bytes_moved
    monkeypatch.setattr("cudacnn.layers.plan.updates.LARGE", 2**31)
    assert 0 <= moved - survey([step_of("nin")], H100).programs[0].bytes_moved < 100


def test_small_weights_and_clipped_ones_wait_for_every_gradient():
    small, clipped = step_of("mnist"), step_of("nin", "train.clip=1")
    assert updates_in(small) == [len(small) - 1]
    assert updates_in(clipped) == [len(clipped) - 2, len(clipped) - 1]


def test_no_input_gradient_waits_for_a_fused_kernels_wgrad_reduce():
    plan = schedule(step_of("nin"), H100)
    calls = [(task.op, call.kernel) for task in plan.tasks for call in task.calls]
    nodes = graph_nodes(plan)
    fused = [index for index, (_, kernel) in enumerate(calls) if kernel == "gradients_pooled"]
    assert len(fused) == 2
    for index in fused:
        assert calls[index + 1] == (calls[index][0], "wgrad_reduce")
        assert [node.needs.count(index) for node in nodes[index + 1 : index + 3]] == [1, 1]
        assert (nodes[index].priority, nodes[index + 1].priority) == (-2, -1)
