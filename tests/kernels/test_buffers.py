"""The pool of scratch memory, against a plain search over its bytes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cudacnn.kernels.buffers import ALIGNMENT, plan_buffers
from cudacnn.kernels.tensor import Tensor

LIVES = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(1, 5)), max_size=14)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(LIVES)
def test_each_tensor_takes_the_lowest_free_bytes_and_knows_who_held_them(lives):
    """Each of the `lives` is a first step, a number of further steps, and a size in units."""
    steps = {Tensor("t", (size,)): {first, first + more} for first, more, size in lives}
    users = [[tensor for tensor in steps if step in steps[tensor]] for step in range(13)]
    plan = plan_buffers(users, lambda tensor: tensor.size * ALIGNMENT - 1)

    holders = {}  # by step and unit
    for tensor in sorted(plan.offsets, key=lambda tensor: -tensor.size):
        life = range(min(steps[tensor]), max(steps[tensor]) + 1)
        places = (
            [(step, at + unit) for step in life for unit in range(tensor.size)] for at in range(99)
        )
        free = next(place for place in places if holders.keys().isdisjoint(place))
        assert plan.offsets[tensor] == free[0][1] * ALIGNMENT
        holders |= dict.fromkeys(free, tensor)
    assert plan.pool_bytes == ALIGNMENT * max((unit + 1 for _, unit in holders), default=0)

    for tensor, found in plan.previous_occupants().items():
        first = plan.offsets[tensor] // ALIGNMENT
        latest = {u: t for (step, u), t in sorted(holders.items()) if step < min(steps[tensor])}
        assert set(found) == {latest[u] for u in range(first, first + tensor.size) if u in latest}
