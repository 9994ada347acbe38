"""The array API standard, as array-api-strict has it. benchmarks/array_api.py runs its suite."""

import inspect
import itertools
from pathlib import Path

import array_api_strict as strict
import numpy as np
import pytest
from array_checks import assert_equal
from processes import python

import wgpu_runtime as wr

STRICT_TYPES = strict.__array_namespace_info__().dtypes()
#: The strict library's own names.
NOT_STANDARD = ("strict_flags", "StrictFlags", "Device", "ModuleType", "__version__")


@pytest.mark.parametrize("extension", ["", "fft", "linalg"])
def test_every_name_is_there_and_takes_the_standards_keywords(extension):
    ours, theirs = (getattr(xp, extension, xp) for xp in (wr, strict))
    for name in (name for name in theirs.__all__ if not name.endswith(NOT_STANDARD)):
        mine, other = getattr(ours, name), getattr(theirs, name)
        if inspect.isfunction(other):
            wanted = inspect.signature(other).parameters.values()
            keywords = {
                x.name for x in wanted if x.kind in (x.KEYWORD_ONLY, x.POSITIONAL_OR_KEYWORD)
            }
            assert keywords <= inspect.signature(mine).parameters.keys(), name


def test_types_are_promoted_as_the_standard_says():
    compared = 0
    for a, b in itertools.product(STRICT_TYPES, repeat=2):
        try:
            expected = strict.result_type(STRICT_TYPES[a], STRICT_TYPES[b])
        except TypeError:
            continue
        assert STRICT_TYPES[wr.result_type(getattr(wr, a), getattr(wr, b)).name] == expected
        compared += 1
    assert compared == 73


def test_a_portable_program_gives_the_same():
    def program(xp):
        wave = xp.exp(2j * xp.pi * xp.linspace(0, 3, 8, endpoint=False, dtype=xp.float32))
        power = xp.abs(xp.fft.fft(wave, norm="ortho")) ** 2
        grid = xp.broadcast_to(power, xp.broadcast_shapes((2, 1), power.shape))
        return xp.argmax(power), xp.vecdot(wave, wave), xp.sum(grid, axis=0), xp.imag(xp.conj(wave))

    assert_equal(program(wr), [np.from_dlpack(x) for x in program(strict)], sums=True)


def test_versions():
    x = wr.zeros(1)
    assert wr.__array_api_version__ == strict.__array_api_version__
    assert x.__array_namespace__(api_version=wr.__array_api_version__) is wr
    assert x.__array_namespace__(api_version="2022.12") is wr
    with pytest.raises(wr.InputError, match=r"'2099\.12' is not supported.*2025\.12"):
        x.__array_namespace__(api_version="2099.12")


def test_inspection_names_what_a_device_computes_with(hardware_device, fresh_device):
    info = wr.__array_namespace_info__()
    assert info.devices()[0] is info.default_device() is wr.default_device()
    assert {hardware_device, fresh_device} <= set(info.devices())
    assert info.dtypes(device=hardware_device).keys() == STRICT_TYPES.keys() - {
        "float64",
        "complex128",
    }
    assert list(info.dtypes(device=hardware_device, kind=("bool", "real floating"))) == [
        "bool",
        "float32",
    ]
    has_float64 = {"shader-f64", "shader-int64"} <= fresh_device.wgpu_device.features
    assert ("complex128" in info.dtypes(device=fresh_device)) == has_float64
    made = wr.asarray(1.0), wr.asarray(1j), wr.asarray(1), wr.argmax([1])
    assert list(info.default_dtypes().values()) == [x.dtype for x in made]
    assert wr.zeros((1,) * info.capabilities()["max dimensions"]).size == 1
    fresh_device.dispose()
    assert fresh_device not in info.devices()


def test_an_axis_out_of_range_is_an_index_error_too():
    with pytest.raises(IndexError, match=r"In expand_dims.*axis 2 is out of range"):
        wr.expand_dims(wr.ones(3), axis=2)


def test_limits_are_python_floats():
    limits = wr.finfo(wr.complex64)
    assert type(limits.eps) is type(limits.max) is float and limits.eps == 2**-23
    assert (limits.dtype, limits.nmant, wr.finfo(wr.bfloat16).eps) == (wr.float32, 23, 2**-7)


def test_dlpack_copies_and_says_when_it_must(software_device, hardware_device):
    x = wr.tensor([1j, 2], software_device)
    assert_equal(wr.from_dlpack(strict.from_dlpack(x, copy=True)), x.numpy())
    assert wr.from_dlpack(x, copy=False) is x and wr.from_dlpack(x).data is not x.data
    assert wr.from_dlpack(x, device=hardware_device).device is hardware_device
    assert wr.astype(x, x.dtype, device=hardware_device, copy=False).device is hardware_device
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(wr.InputError, match="only as a copy"):
        wr.from_dlpack(np.ones(2), copy=False)
    with pytest.raises(wr.InputError, match="no streams"):
        x.to_device(hardware_device, stream=1)


def test_scikit_learn_scipy_and_einops_take_tensors():
    few = "PCA", "Ridge", "MinMaxScaler", "r2_score", "rfft", "logsumexp", "zscore", "rearrange"
    result = python(Path(__file__).with_name("clients.py"), *few, SCIPY_ARRAY_API="1")
    assert result.returncode == 0, result.stderr


def test_zeros_have_numpys_signs(software_device):
    x = np.array([0.0, -0.0, 0.5, -0.5, 2, -2], "f4")
    y = np.array([[2], [-2], [np.inf], [-np.inf]], "f4")
    a, b = wr.tensor(x, software_device), wr.tensor(y, software_device)
    for actual, expected in ((a // b, x // y), (a % b, x % y), (wr.sign(a), np.sign(x))):
        assert actual.numpy().tobytes() == expected.tobytes()
