"""Pow, Erf and Gelu in float64."""

import math

import numpy as np
import pytest
from float64 import run_float64
from graphs import ints, single

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TINY = 1000 * np.finfo(np.float64).tiny


@pytest.fixture
def apply(software_device):
    return lambda op_type, *arrays: run_float64(
        *single(op_type, *map(np.asarray, arrays)), software_device
    )[0]


def test_pow_is_accurate_over_the_whole_range(apply):
    random = np.random.default_rng(0)
    logarithms = random.choice([-1, 1], 20_000) * np.exp(random.uniform(-30, 6.5, 20_000))
    x, y = np.exp(logarithms), random.uniform(-700, 709, 20_000) / logarithms
    y[::4] = random.integers(-40, 40, 5000)
    np.testing.assert_allclose(apply("Pow", x, y), x**y, rtol=1e-14, atol=TINY)


def test_pow_at_the_edges(apply):
    sizes = np.array([0, 1e-300, 0.3, 0.5, 1, 2, 3, 7.25, 33, 1e20, 1e300, np.inf, np.nan])
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    actual, expected = apply("Pow", x, y), x**y
    np.testing.assert_allclose(actual, expected, rtol=1e-14, atol=TINY)
    is_number = ~np.isnan(expected)
    assert (np.signbit(actual) == np.signbit(expected))[is_number].all()


def test_pow_is_exact_where_it_can_be(apply):
    y = apply("Pow", [10.0, 10, 2, 2, 9, -3], [22.0, -2, 1023, -1000, 0.5, 5])
    assert y.tolist() == [1e22, 0.01, 2.0**1023, 2.0**-1000, 3, -243]


def test_pow_of_mixed_types(apply):
    assert apply("Pow", [-1.0, -1, -2], ints(2**60 + 1, 2**60, -3)).tolist() == [-1, 1, -0.125]
    assert apply("Pow", ints(3, 10, 2), [39.0, 15.5, -1]).tolist() == [3**39, 3162277660168379, 0]
    y = apply("Pow", np.float32([1e30]), [1 + 2.0**-25])
    assert y.tolist() == [np.float32(float(np.float32(1e30)) ** (1 + 2.0**-25))]


def test_erf_and_gelu(device):
    """One of the devices has no float64, so this holds the host to it too."""

    def apply(op_type, x):
        return run_float64(*single(op_type, x), device)[0]

    sizes = np.concatenate([np.linspace(0, 9, 5000), np.geomspace(1e-200, 1e200, 500), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]])
    np.testing.assert_allclose(apply("Erf", x), np.vectorize(math.erf)(x), rtol=2e-15)
    gelu = x * (np.vectorize(math.erfc)(-x * 0.5**0.5) / 2)
    np.testing.assert_allclose(apply("Gelu", x), gelu, rtol=1e-13, atol=TINY)
