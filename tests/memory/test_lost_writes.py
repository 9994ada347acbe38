"""A write to a slice, which is a copy, is warned of if nothing reads it."""

import warnings

import numpy as np
import pytest

import wgpu_runtime as wr

LOST = [
    "t[0][1] = 5",
    "t[1:][:, 0] = t[:1, 1]",
    "t[0][1] += 5",
    "t[0].flat[1] = 5",
    "t[[1, 0]][0] = 5",
    "row = t[0]; row *= 2",
    "row = t[0]; row[0] = 1; row[1] = 2",
]
KEPT = [
    "t[0, 1] = 5",
    "t[0] += 5",
    "row = t[0]; row[1] = 5; t[0] = row",
    "row = t[0]; row *= 2; t = t + row",
    "row = t[0]; column = row.reshape(2, 1); row[1] = 5; t = t + column",
    "row = t[0]; row[1] = 5; t = row",
]


def warnings_of(statement, way, device):
    scope = {}
    exec(compile(f"def f(t):\n    {statement}\n    return t", "script.py", "exec"), scope)
    values = np.ones((2, 2), np.float32)
    on_host = wr.Tensor(wr.ArrayTensorData(values), (2, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function = wr.compile(scope["f"]) if way == "compiled" else scope["f"]
        function(on_host if way == "host" else wr.tensor(values, device)).numpy()
    return [(x.filename, x.lineno) for x in caught if "t[0, 1] = 5" in str(x.message)]


@pytest.mark.parametrize("way", ["device", "host", "compiled"])
@pytest.mark.parametrize("statement", LOST + KEPT)
def test_only_a_lost_write_is_warned_of(software_device, statement, way):
    if way == "compiled" and ".flat" in statement:
        with pytest.raises(wr.InputError, match="no values"):
            warnings_of(statement, way, software_device)
    else:
        assert warnings_of(statement, way, software_device) == [("script.py", 2)] * (
            statement in LOST
        )
