import array_api_strict
import numpy as np
import pytest
from array_checks import arrays, assert_equal, check, values
from hypothesis import given, settings

import wgpu_runtime as wr


def sorted_unique(x):
    """As the standard defines it: each NaN counts, and the first of the signed zeros stays."""
    flat = x.reshape(-1)
    order = np.lexsort([flat.imag, flat.real])
    is_start = np.append(True, flat[order][1:] != flat[order][:-1])[: x.size]
    inverse = (np.cumsum(is_start) - 1)[np.argsort(order)]
    return flat[order[is_start]], order[is_start], inverse.reshape(x.shape), np.bincount(inverse)


@settings(max_examples=12)
@given(arrays(["f4", "i8", "?", "c8"]))
def test_distinct_values_with_their_places_and_counts(software_device, x):
    expected = sorted_unique(x)
    assert len(expected[0]) == len(np.unique_values(x))
    for function in (wr.unique_all, wr.compile(wr.unique_all)):
        assert_equal(function(wr.tensor(x, software_device)), expected)


@pytest.mark.parametrize("name", ["unique_all", "unique_counts", "unique_inverse"])
def test_results_are_those_of_the_strict_library(software_device, name):
    x = np.array([[2, np.nan, -0.0], [0, np.nan, 2]], "f4")
    expected = getattr(array_api_strict, name)(array_api_strict.asarray(x))
    actual = getattr(wr, name)(wr.tensor(x, software_device))
    assert actual._fields == expected._fields
    assert_equal(actual, [np.from_dlpack(each) for each in expected])


def test_many_values(hardware_device):
    x = np.random.default_rng(0).integers(-20_000, 20_000, 100_000)
    assert_equal(wr.unique_values(wr.tensor(x, hardware_device)), np.unique(x))


def test_membership(software_device):
    def function(xp, x, members):
        inverted = xp.isin(x, members, invert=True), xp.isin(x, members[:0], invert=True)
        return *inverted, xp.isin(x, members), xp.isin(x, 3), xp.isin(members[1, 1], x)

    check(software_device, function, values((4, 5), "i8"), values((2, 3), "i8"))
    nans = wr.tensor([np.nan, 0], software_device)
    assert wr.isin(nans, [np.nan, -0.0]).tolist() == [False, True]
