import numpy as np
import pytest
from array_checks import INTEGERS, REALS, TYPES, arrays, check, shapes, values
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import wgpu_runtime as wr
from wgpu_runtime.arrays import creation, manipulation, products, searching, statistics

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Array functions run on")

CASES = {}


def case(*names):
    """`function(draw, name)` gives the arguments and the options of one call."""
    return lambda function: CASES.update(dict.fromkeys(names, function))


def an_axis(x):
    return st.integers(-x.ndim, x.ndim - 1)


def some_axes(x):
    return st.none() | npst.valid_tuple_axes(x.ndim) | (an_axis(x) if x.ndim else st.none())


dtypes = st.sampled_from(TYPES).map(np.dtype)


@case("zeros", "ones", "full")
def _(draw, name):
    return [draw(shapes()), *[3] * (name == "full")], {"dtype": draw(dtypes)}


@case("zeros_like", "ones_like", "full_like")
def _(draw, name):
    return [draw(arrays()), *[3] * (name == "full_like")], {"dtype": draw(st.none() | dtypes)}


@case("arange")
def _(draw, name):
    ends = draw(st.lists(st.integers(-9, 9), min_size=2, max_size=2))
    step = draw(st.sampled_from([1, -2, 3, 0.25]))
    return [*ends, step], {"dtype": draw(st.sampled_from(REALS + ["i8"] * (step != 0.25)))}


@case("linspace")
def _(draw, name):
    options = {"endpoint": draw(st.booleans()), "dtype": draw(st.sampled_from([*REALS, "i4"]))}
    return [draw(st.integers(-9, 9)), 2.5, draw(st.integers(0, 9))], options


@case("eye")
def _(draw, name):
    options = {"k": draw(st.integers(-9, 9)), "dtype": draw(dtypes)}
    return list(draw(shapes(1, 2))), options


@case("tril", "triu")
def _(draw, name):
    return [draw(arrays(min_rank=2))], {"k": draw(st.integers(-9, 9))}


@case("asarray", "astype")
def _(draw, name):
    x = draw(arrays(awkward=False))
    return [np.asarray(abs(x)), draw(dtypes)], {}


@case("from_dlpack", "matrix_transpose")
def _(draw, name):
    return [draw(arrays(min_rank=2))], {}


@case("reshape")
def _(draw, name):
    x = draw(arrays())
    return [x, draw(st.sampled_from([x.shape[::-1], (1, x.size), -1]))], {}


@case("expand_dims")
def _(draw, name):
    x = draw(arrays())
    return [x], {"axis": draw(st.integers(-x.ndim - 1, x.ndim) | st.just((0, -1)))}


@case("squeeze")
def _(draw, name):
    return [draw(arrays())[None, ..., None]], {"axis": draw(st.sampled_from([None, 0, (0, -1)]))}


@case("permute_dims")
def _(draw, name):
    x = draw(arrays(max_rank=4))
    return [x, tuple(draw(st.permutations(range(x.ndim))))], {}


@case("moveaxis")
def _(draw, name):
    x = draw(arrays(min_rank=1, max_rank=4))
    count = draw(st.integers(1, x.ndim))
    return [x, *(tuple(draw(st.permutations(range(x.ndim)))[:count]) for _ in range(2))], {}


@case("broadcast_to", "broadcast_arrays")
def _(draw, name):
    found = draw(npst.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=4))
    a, b = (draw(arrays(shape=shape)) for shape in found.input_shapes)
    return [a, found.result_shape if name == "broadcast_to" else b], {}


@case("meshgrid")
def _(draw, name):
    vectors = draw(st.lists(arrays(min_rank=1, max_rank=1), min_size=1, max_size=3))
    return vectors, {"indexing": draw(st.sampled_from(["xy", "ij"]))}


@case("concat", "stack")
def _(draw, name):
    x = draw(arrays(min_rank=1))
    axis, shape = draw(an_axis(x)), list(x.shape)
    shape[axis] += draw(st.integers(0, 2)) * (name == "concat")
    others = draw(st.lists(arrays(shape=tuple(shape)), max_size=2))
    return [[x, *others]], {"axis": None if name == "concat" and len(others) == 2 else axis}


@case("unstack", "sort")
def _(draw, name):
    x = draw(arrays(min_rank=1, min_side=name == "unstack"))
    return [x], {"axis": draw(an_axis(x))}


@case("argsort")
def _(draw, name):
    x = draw(arrays(min_rank=1))
    return [x], {"axis": draw(an_axis(x)), "stable": True}


@case("flip")
def _(draw, name):
    x = draw(arrays())
    return [x], {"axis": draw(some_axes(x))}


@case("roll")
def _(draw, name):
    x = draw(arrays(min_rank=1))
    axis = draw(st.none() | an_axis(x) | st.tuples(an_axis(x), an_axis(x)))
    return [x, draw(st.integers(-9, 9) | st.just((1, -3)))], {"axis": axis}


@case("tile")
def _(draw, name):
    return [draw(arrays()), tuple(draw(st.lists(st.integers(0, 3), max_size=3)))], {}


@case("repeat")
def _(draw, name):
    x = draw(arrays(min_rank=1))
    axis = draw(st.none() | an_axis(x))
    length = x.size if axis is None else x.shape[axis]
    return [x, draw(st.integers(0, 3) | st.just([i % 3 for i in range(length)]))], {"axis": axis}


@case("take", "take_along_axis")
def _(draw, name):
    x = draw(arrays(min_rank=1, min_side=1))
    axis = draw(an_axis(x))
    shape = [draw(st.sampled_from([dim, 1])) for dim in x.shape]
    shape[axis] = draw(st.integers(0, 4))
    indices = values(shape if name != "take" else draw(shapes(max_rank=2)), "i8", awkward=False)
    indices = np.asarray(indices % (2 * x.shape[axis]) - x.shape[axis])
    return [x, indices.astype(draw(st.sampled_from(["i8", "i4", "i1"])))], {"axis": axis}


@case("sum", "prod", "mean", "std", "var", "all", "any", "count_nonzero", "max", "min")
def _(draw, name):
    is_exact = name in ("all", "any", "count_nonzero", "max", "min")
    # NumPy rounds a float16 product at each step.
    types = [dtype for dtype in TYPES if dtype != "f2" or name != "prod"]
    x = draw(arrays(types, awkward=is_exact, min_side=name in ("max", "min")))
    options = {"axis": draw(some_axes(x)), "keepdims": draw(st.booleans())}
    if name in ("std", "var"):
        options["correction"] = draw(st.sampled_from([0, 1]))
    return [x], options


@case("argmax", "argmin")
def _(draw, name):
    x = draw(arrays(min_rank=1, min_side=1))
    return [x], {"axis": draw(st.none() | an_axis(x)), "keepdims": draw(st.booleans())}


@case("cumulative_sum", "cumulative_prod")
def _(draw, name):
    x = draw(arrays(["f4", "f8", "?", *INTEGERS], min_rank=1, awkward=False))
    return [x], {"axis": draw(an_axis(x)), "include_initial": draw(st.booleans())}


@case("diff")
def _(draw, name):
    x = draw(arrays(min_rank=1, awkward=False))
    ends = draw(st.sampled_from([{}, {"prepend": 1}, {"append": x}]))
    return [x], {"n": draw(st.integers(0, 3)), "axis": draw(an_axis(x)), **ends}


@case("nonzero")
def _(draw, name):
    return [draw(arrays(min_rank=1))], {}


@case("searchsorted")
def _(draw, name):
    table = np.sort(draw(arrays(min_rank=1, max_rank=1)))
    return [table, draw(arrays([table.dtype]))], {"side": draw(st.sampled_from(["left", "right"]))}


@case("matmul", "vecdot")
def _(draw, name):
    signature = getattr(np, name).signature
    found = draw(npst.mutually_broadcastable_shapes(signature=signature, min_side=0, max_side=5))
    types = [draw(dtypes), draw(dtypes)]
    return [draw(arrays(types, shape, awkward=False)) for shape in found.input_shapes], {}


@case("tensordot")
def _(draw, name):
    rows, inner, columns = (draw(shapes(max_rank=2)) for _ in range(3))
    a, b = (draw(arrays(["f4", "i8"], x, False)) for x in (rows + inner, inner + columns))
    listed = list(range(a.ndim - 1, len(rows) - 1, -1)), list(range(len(inner)))[::-1]
    return [a, b], {"axes": draw(st.sampled_from([len(inner), listed]))}


MAKERS = ("zeros", "ones", "full", "arange", "linspace", "eye")


@pytest.mark.parametrize("name", CASES)
@given(data=st.data())
def test_a_function_is_numpys(software_device, name, data):
    arguments, options = CASES[name](data.draw, name)
    is_listed = name in ("concat", "stack")

    def call(xp, *given):
        where = {"device": software_device} if xp is wr and name in MAKERS else {}
        return getattr(xp, name)(*([given] if is_listed else given), **options, **where)

    sums = name in statistics.__all__ + products.__all__
    check(software_device, call, *(arguments[0] if is_listed else arguments), sums=sums)


def test_every_function_has_a_case():
    modules = creation, manipulation, products, searching, statistics
    names = {name for module in modules for name in module.__all__}
    assert names - CASES.keys() == {"broadcast_shapes", "empty", "empty_like"}
