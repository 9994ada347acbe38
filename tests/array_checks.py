"""Checks a function of tensors against NumPy: eagerly, compiled, and as saved ONNX."""

import contextlib

import ml_dtypes
import numpy as np
import onnx
from hypothesis import strategies as st

import wgpu_runtime as wr
from wgpu_runtime.graph.model import model_data
from wgpu_runtime.graph.writing import embed_weights

REALS = ["f4", "f2", "f8"]
INTEGERS = ["i4", "i8", "u1", "i1", "i2", "u2", "u4", "u8"]
TYPES = [*REALS, *INTEGERS, "?"]
COMPLEX = ["c8", "c16"]

#: Of each result.
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1.2e-5, "float64": 1e-13}

_AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, 3.0, 1e-4, 300.0, np.inf, -np.inf, np.nan]


def shapes(min_rank=0, max_rank=3, min_side=0):
    sides = st.sampled_from([3, 2, 5, 4, 1, 8, int(min_side)])
    return st.lists(sides, min_size=min_rank, max_size=max_rank).map(tuple)


def values(shape, dtype, seed=0, awkward=True):
    """Mostly small numbers, some at the ends of the type's range."""
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "c":
        pairs = values((*shape, 2), np.finfo(dtype).dtype, seed, awkward)
        return pairs.view(dtype).reshape(shape)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        plain = random.integers(max(limits.min, -9), 10, shape, dtype)
        special = np.array([limits.min, limits.max, limits.max // 3, 0], dtype)
    else:
        plain, special = 2 * random.standard_normal(shape), np.array(_AWKWARD)
    is_special = random.random(shape) < 0.4 * awkward
    return np.asarray(np.where(is_special, random.choice(special, shape), plain)).astype(dtype)


@st.composite
def arrays(draw, types=TYPES, shape=None, awkward=True, **ranks):
    shape = draw(shapes(**ranks)) if shape is None else shape
    return values(shape, draw(st.sampled_from(types)), draw(st.integers(0, 99)), awkward)


def assert_equal(actual, expected, sums=False):
    """Where terms may cancel, `sums` is their size, or True for that of the largest result."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair, sums)
        return
    if not isinstance(actual, np.generic):
        assert isinstance(actual, wr.Tensor) and actual.data.on_gpu
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    if expected.dtype.kind == "c":
        assert_close_complex(actual, expected, sums)
        return
    tolerance = TOLERANCES[expected.dtype.name]
    # An adapter may take what is below float32's normal range for zero.
    floor = max(float(ml_dtypes.finfo(expected.dtype).smallest_subnormal), 1.2e-38)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    floor = tolerance * (largest if sums is True else sums) if sums else floor
    np.testing.assert_allclose(actual, expected, tolerance, floor)


def assert_close_complex(actual, expected, sums=False):
    """Each part is held to a share of the larger one. Infinities and NaN must be the same."""
    tolerance = TOLERANCES[expected.real.dtype.name]
    actual, expected = (np.stack([x.real, x.imag]).astype(np.float64) for x in (actual, expected))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    sizes = np.abs(np.where(is_finite, expected, 0)).max(0)
    sizes = np.maximum(sizes, sizes.max(initial=1) if sums is True else sums)
    errors = np.abs(np.where(is_finite, actual, 0) - np.where(is_finite, expected, 0))
    is_close = errors <= tolerance * sizes + 1.2e-38
    assert is_close.all(), (actual[~is_close], expected[~is_close])


def as_onnx(model):
    proto = model_data(model).without_weights()
    embed_weights(
        proto,
        {name: model_data(model).weights.array(name) for name in model_data(model).weights.specs},
    )
    return proto


def check(device, function, *operands, sums=False, compiles=True):
    """`function(xp, *operands)` must give the same with `xp` as NumPy and as this package."""

    def uploaded(change=lambda x: x):
        return [wr.tensor(change(x), device) if isinstance(x, np.ndarray) else x for x in operands]

    # After two calls on other values, the one that counts takes any shortcut that there is.
    for _ in range(2):
        with contextlib.suppress(wr.Error):
            function(wr, *uploaded(lambda x: np.roll(x, 1)))

    with np.errstate(all="ignore"):
        expected = function(np, *(np.copy(x) if isinstance(x, np.ndarray) else x for x in operands))
    assert_equal(function(wr, *uploaded()), expected, sums)
    if compiles:
        compiled = wr.compile(lambda *given: function(wr, *given))
        assert_equal(compiled(*uploaded()), expected, sums)
        onnx.checker.check_model(as_onnx(compiled), full_check=True)
