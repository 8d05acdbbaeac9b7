"""The comparison that all kernel tests rest on fails when it should."""

import dataclasses

import numpy as np
import pytest

from cudacnn.kernels.cuda.launch import Launch
from cudacnn.kernels.cuda.runtime import tasks
from cudacnn.kernels.ops import Merge
from cudacnn.kernels.tensor import Tensor, constant
from tests.kernels.harness import WrongResult, compare


@pytest.mark.parametrize("fault, symptom", [
    ("", None),
    ("if (t == 3) value *= 1.01f;", "wrong in 1 of 5"),
    ("if (t == 3) return;", "it is nan"),
    ("if (t == 6) return;", "padding"),
    ("if (t == 6) value = 1;", "padding"),
    ("if (t == 0) value = runs[0]++ * 1e-9f;", "second run"),
])  # fmt: skip
def test_a_fault_is_caught(fault, symptom, tmp_path, monkeypatch):
    (tmp_path / "k.cu").write_text(f"""#include "common/numbers.cuh"
        extern "C" __global__ void k(const bf16* x, bf16* y, int* runs) {{
          const int t = threadIdx.x; float value = 3 * load(x + t); {fault} store(y + t, value);
        }}""")
    x = Tensor("x", (1, 1, 1, 1, 5))
    y, runs = dataclasses.replace(x, name="y"), constant("runs", np.zeros(1, np.int32))
    launch = Launch(str(tmp_path / "k.cu"), "k", {}, (1,), (8,), (x, y, runs))
    monkeypatch.setattr(tasks, "calls", lambda op, target: [launch])
    program, values = [Merge(x, None, y, weights=(3, 0))], np.reshape([0, 1.1, 99, 0.3, 7], x.shape)
    if symptom:
        with pytest.raises(WrongResult, match=symptom):
            compare(program, {x: values})
    else:
        np.testing.assert_allclose(compare(program, {x: values})[y], 3 * values, rtol=2**-7)
    assert not x.persistent and not y.persistent
