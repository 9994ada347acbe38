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
