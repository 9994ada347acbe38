"""The arithmetic that dispatches count, and the device's measured rates."""

import math

import pytest
from graphs import noise, single

import wgpu_runtime as wr
from wgpu_runtime.profiling import measure_rates, planned_launches

HEADS = [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)]
CONV = {"constant": [1], "pads": [1] * 4}


@pytest.mark.parametrize(
    ("op_type", "shapes", "options", "flops"),
    [
        ("MatMul", [(3, 5, 8), (8, 12)], {}, 2 * 15 * 12 * 8),
        # The software kernels take this one by Winograd's way, which the count ignores.
        ("Conv", [(1, 32, 13, 13), (32, 32, 3, 3)], CONV, 2 * 169 * 32 * 32 * 9),
        ("Attention", HEADS, {"opset": 23}, 2 * 6 * 5 * 7 * (8 + 4)),
        ("Relu", [(5, 8)], {}, 40),
        ("Transpose", [(5, 8)], {}, 0),
    ],
)
def test_a_layer_counts_the_textbooks_arithmetic(device, op_type, shapes, options, flops):
    proto, inputs = single(op_type, *(noise(*shape) for shape in shapes), **options)
    with wr.Worker(wr.load(proto), backend="gpu", device=device) as worker:
        worker.run(inputs)
        assert sum(x.flops for _, each in planned_launches(worker) for x, _ in each) == flops


def test_rates_are_measured_once_and_leave_the_statistics_alone(fresh_device):
    before = fresh_device.stats
    rates = measure_rates(fresh_device)
    assert all(0 < rate < math.inf for rate in rates)
    assert measure_rates(fresh_device) is rates
    assert fresh_device.stats == before
