"""The oracle moves element numbers, which stand for elements of any type."""

import numpy as np
import pytest
from graphs import assert_same, build, ints, node, noise, oracle, run_op, single
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, axes_of, run_strided, shapes, small_device

import wgpu_runtime as wr
from wgpu_runtime.dtypes import STORABLE

SHAPES = shapes() | shapes(5, 8, largest=2) | shapes(smallest=0)
WIDTHS = st.sampled_from(["?", "f2", "f4", "i8"])


def elements(count, dtype):
    """The first is zero."""
    dtype = np.dtype(dtype)
    bits = noise(count + 1, dtype=f"u{dtype.itemsize}")
    is_tiny = dtype.kind == "b" or any(name in dtype.name for name in ("int4", "int2", "float4"))
    bits = bits % 2 if is_tiny else bits
    bits[0] = 0
    return bits.view(dtype)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def check_moves(device, layout, dtype, op_type, shape, *others, moves=None, **options):
    """`moves` is a NumPy function that stands in for ONNX Runtime."""
    numbers = np.arange(1, np.prod(shape) + 1, dtype="f4").reshape(shape)
    expected = [moves(numbers)] if moves else oracle(*single(op_type, numbers, *others, **options))
    values = elements(numbers.size, dtype)
    results = run_strided(device, layout, op_type, values[1:].reshape(shape), *others, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, values[wanted.astype(int)])


@given(SHAPES, WIDTHS, LAYOUTS, st.data())
def test_transpose(hardware_device, shape, dtype, layout, data):
    perm = data.draw(st.permutations(range(len(shape))))
    check_moves(hardware_device, layout, dtype, "Transpose", shape, perm=perm)


@given(SHAPES, WIDTHS, LAYOUTS, st.data())
def test_slice(hardware_device, shape, dtype, layout, data):
    axes = data.draw(st.lists(axes_of(shape), min_size=1, unique_by=lambda a: a % len(shape)))
    bounds = st.sampled_from([*range(-6, 7), 2**40, -(2**63)])
    steps = st.sampled_from([1, 1, -1, 2, -2, 3, 2**40])
    starts, ends, steps = (ints(*(data.draw(s) for _ in axes)) for s in (bounds, bounds, steps))
    check_moves(hardware_device, layout, dtype, "Slice", shape, starts, ends, ints(*axes), steps)


@given(SHAPES, WIDTHS, LAYOUTS, st.data())
def test_split(hardware_device, shape, dtype, layout, data):
    axis = data.draw(axes_of(shape))
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[axis]), max_size=3)))
    sizes = np.diff([0, *cuts, shape[axis]])
    check_moves(
        hardware_device, layout, dtype, "Split", shape, sizes, axis=axis, outputs=len(sizes)
    )


@given(SHAPES, st.lists(st.integers(0, 5), max_size=3), WIDTHS, LAYOUTS, st.data())
def test_concat(hardware_device, shape, lengths, dtype, layout, data):
    axis = data.draw(axes_of(shape))
    before, after = shape[:axis], shape[axis:][1:]
    parts = [
        noise(*before, n, *after, dtype=dtype, seed=i)
        for i, n in enumerate([shape[axis], *lengths])
    ]
    (actual,) = run_strided(hardware_device, layout, "Concat", *parts, axis=axis)
    assert_same_bits(actual, np.concatenate(parts, axis))


@given(SHAPES, shapes(0, 2), WIDTHS, LAYOUTS, st.data())
def test_expand(hardware_device, shape, added, dtype, layout, data):
    source, wanted = ([data.draw(st.sampled_from([1, dim])) for dim in shape] for _ in range(2))
    target = ints(*added, *wanted)

    def moves(x):
        return x * np.ones(target)

    check_moves(hardware_device, layout, dtype, "Expand", source, target, moves=moves)


@given(SHAPES, WIDTHS, LAYOUTS, st.data())
def test_tile(hardware_device, shape, dtype, layout, data):
    repeats = ints(*(data.draw(st.sampled_from([1, 1, 1, 2, 2, 3, 0])) for _ in shape))
    check_moves(hardware_device, layout, dtype, "Tile", shape, repeats)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@given(shapes() | shapes(5, 8, largest=2), WIDTHS, LAYOUTS, st.data())
def test_pad(hardware_device, mode, shape, dtype, layout, data):
    axes = data.draw(
        st.lists(axes_of(shape), min_size=1, max_size=3, unique_by=lambda a: a % len(shape))
    )
    pads = np.zeros((len(shape), 2), int)
    for axis in axes:
        low = data.draw(st.integers(1 - shape[axis], 12))
        pads[axis] = low, data.draw(st.integers(1 - shape[axis] - min(low, 0), 12))

    def moves(x):
        kept = (
            slice(-low, dim + high)
            for dim, (low, high) in zip(shape, pads.clip(max=0), strict=True)
        )
        return np.pad(x[tuple(kept)], pads.clip(0), mode)

    others = pads[axes].T.ravel(), None, ints(*axes)
    check_moves(hardware_device, layout, dtype, "Pad", shape, *others, mode=mode, moves=moves)


def test_pad_with_a_value(hardware_device):
    big = np.int64(2**40 + 1)
    assert run_op(hardware_device, "Pad", ints(1, 2), ints(1, -1), big).tolist() == [big, 1]
    assert run_op(hardware_device, "Pad", ints(1, 2), ints(-3, 3), big).tolist() == [big, big]
    assert run_op(hardware_device, "Pad", ints(), ints(1, 0), big).tolist() == [big]
    old = run_op(hardware_device, "Pad", np.ones(1, "f2"), pads=[0, 1], value=2.5, opset=10)
    assert old.tolist() == [1, 2.5]


@given(shapes(4, 4), st.integers(1, 3), st.sampled_from(["DCR", "CRD"]), WIDTHS, LAYOUTS)
def test_depth_and_space(hardware_device, shape, size, mode, dtype, layout):
    deep, options = (shape[0], shape[1] * size**2, *shape[2:]), {"blocksize": size, "mode": mode}
    check_moves(hardware_device, layout, dtype, "DepthToSpace", deep, **options)
    x = noise(*deep, dtype=dtype)
    wide = run_op(hardware_device, "DepthToSpace", x, **options)
    (back,) = run_strided(hardware_device, layout, "SpaceToDepth", wide, opset=28, **options)
    assert_same_bits(back, x)


@given(shapes(), WIDTHS, LAYOUTS, st.data())
def test_center_crop_pad(hardware_device, shape, dtype, layout, data):
    axes = data.draw(st.lists(axes_of(shape), min_size=1, unique_by=lambda a: a % len(shape)))
    dims = ints(*(data.draw(st.integers(1, 8)) for _ in axes))
    check_moves(hardware_device, layout, dtype, "CenterCropPad", shape, dims, axes=axes)


@pytest.mark.parametrize("dtype", sorted(STORABLE, key=str), ids=str)
def test_every_type_moves_bit_for_bit(hardware_device, dtype):
    def check(op_type, *others, **options):
        check_moves(
            hardware_device, "backwards", dtype, op_type, (3, 5), *others, opset=25, **options
        )

    check("Transpose")
    check("Tile", ints(2, 3))
    check("Expand", ints(2, 3, 5))
    check("Split", ints(2, 3), axis=1, outputs=2)
    check("Pad", ints(1, 2, 0, 1), mode="reflect")
    check("Gather", ints(-1, 0, 3), axis=1)
    check("GatherElements", ints(-1, 0, 2)[None])


def test_more_inputs_than_bindings(hardware_device):
    parts = [noise(2, 1 + index % 3, dtype="i1", seed=index) for index in range(64)]
    assert_same(run_op(hardware_device, "Concat", *parts, axis=1), np.hstack(parts))


def test_one_worker_expands_to_two_shapes(hardware_device):
    proto, inputs = single("Expand", ints(7), ints(2, 3))
    with wr.Worker(wr.load(proto), device=hardware_device) as worker:
        for shape in [(2, 3), (3, 2)]:
            assert_same(worker.run({**inputs, "x1": ints(*shape)})["y0"], np.full(shape, 7))


def test_a_new_shape_for_dense_data_dispatches_nothing(hardware_device):
    nodes = [
        node("Neg", "x", "a"),
        node("Reshape", "a shape", "b"),
        node("Unsqueeze", "b axes", "c"),
        node("Identity", "c", "d"),
        node("Squeeze", "d axes", "e"),
        node("Flatten", "e", "y", axis=2),
    ]
    inputs = {"x": noise(4, 6)}
    proto = build(nodes, inputs, constants={"shape": ints(2, 3, -1), "axes": ints(1)})
    with wr.Worker(wr.load(proto), device=hardware_device, optimize=False) as worker:
        assert_same(worker.run(inputs)["y"], -inputs["x"].reshape(6, 4), 0)
        assert worker.stats.dispatches == 1


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_tensors_larger_than_a_binding(dtype):
    device, shape = small_device(), (2, 8, 30, 21)
    check_moves(device, "dense", dtype, "Transpose", shape, perm=[3, 1, 0, 2])
    check_moves(
        device, "channels_last", dtype, "Pad", shape, ints(0, 1, 3, 2, 0, 1, 2, 3), mode="reflect"
    )
    check_moves(device, "backwards", dtype, "Tile", shape, ints(1, 1, 2, 1))
    check_moves(device, "channels_last", dtype, "DepthToSpace", shape, blocksize=2)
