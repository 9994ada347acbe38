"""Einsum and GroupedMatMul."""

import numpy as np
import pytest
from graphs import assert_same, check_op, noise, run_op
from hypothesis import given, settings
from hypothesis import strategies as st

import wgpu_runtime as wr

LENGTHS = {"a": 2, "b": 4, "C": 5, "d": 1, "e": 8}


@st.composite
def equations(draw):
    terms = draw(st.lists(st.text("abCde", max_size=3), min_size=1, max_size=3))
    batches = [draw(st.sampled_from([None, None, (), (3,), (2, 1)])) for _ in terms]
    shapes = [(*(b or ()), *map(LENGTHS.get, t)) for b, t in zip(batches, terms, strict=True)]
    left = ",".join("..." * (b is not None) + t for b, t in zip(batches, terms, strict=True))
    labels = draw(st.permutations(sorted(set("".join(terms)))))
    right = "".join(labels[: draw(st.integers(0, len(labels)))]) + "..." * ("..." in left)
    return draw(st.sampled_from([left, f"{left} -> {right}"])), shapes


@settings(max_examples=20)
@given(case=equations(), dtype=st.sampled_from([np.float32, np.float32, np.int64]))
def test_random_equations_agree_with_numpy(device, case, dtype):
    equation, shapes = case
    arrays = [abs(noise(*shape, dtype=dtype, seed=seed)) for seed, shape in enumerate(shapes)]
    expected = np.asarray(np.einsum(equation, *arrays))
    assert_same(run_op(device, "Einsum", *arrays, equation=equation), expected)


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 17, 8), (2, 3, 9, 8)], np.float32),
        ("bqhd,hdm->bqm", [(2, 5, 3, 4), (3, 4, 6)], np.float16),
        ("ij,kl,jk->il", [(3, 4), (5, 6), (4, 5)], np.float32),
        ("ij,jk->ik", [(3, 1), (4, 5)], np.float32),
        ("ij,jk->ik", [(3, 0), (0, 5)], np.float32),
    ],
)
def test_usual_equations_agree_with_onnx_runtime(device, equation, shapes, dtype):
    arrays = [noise(*shape, dtype=dtype) for shape in shapes]
    tolerance = 1e-5 if dtype == np.float32 else 2e-3
    check_op(device, "Einsum", *arrays, equation=equation, tolerance=tolerance)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,kl->ii", "ijk,kl", "ij,kl->m", "ii,kl"])
def test_an_equation_that_does_not_fit_is_refused(software_device, equation):
    with pytest.raises(wr.Error, match=r"equation|label|not valid"):
        run_op(software_device, "Einsum", noise(2, 3), noise(4, 5), equation=equation)


@settings(max_examples=6)
@given(depth=st.sampled_from([1, 7, 8, 1500]), transposed=st.booleans(), has_bias=st.booleans())
def test_grouped_products(device, depth, transposed, has_bias):
    x, weights, bias = noise(3, depth), noise(4, depth, 5), noise(4, 5)
    choices = noise(3, 2, dtype=np.int64) % 4
    expected = np.einsum("mk,mskn->msn", x, weights[choices]) + bias[choices] * has_bias
    arrays = x, weights.swapaxes(1, 2) if transposed else weights, choices, *[bias] * has_bias
    actual = run_op(device, "GroupedMatMul", *arrays, opset=29, transB=int(transposed))
    assert_same(actual, expected)


def test_groups_larger_than_one_binding(hardware_device):
    weights = np.zeros((3, 4096, 3072), np.float32)
    weights[:, -1] = noise(3, 3072)
    x, choices = np.ones((1, 4096), np.float32), np.array([[2, 0]])
    actual = run_op(hardware_device, "GroupedMatMul", x, weights, choices, opset=29)
    assert_same(actual, weights[choices, -1])


def test_a_group_that_does_not_exist_is_an_error(software_device):
    arrays = noise(1, 2), noise(3, 2, 2), np.array([[-1]])
    with pytest.raises(wr.InputError, match="group index is not from 0 to 2"):
        run_op(software_device, "GroupedMatMul", *arrays, opset=29)
