"""Steps through the array functions, `compile`, `kernel` and images."""

import functools
import operator

import numpy as np

import wgpu_runtime as wr
from fuzzing.tensor_steps import random_index, writing
from fuzzing.world import TYPES, Skip, step

STEPS = {}
_SCALE = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> factor: f32;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&y) { y[id.x] = x[id.x] * factor; }
}"""
#: On the world's values these round nothing, so they may follow each other.
_UNARY = ["abs", "negative", "square", "sign", "floor", "round", "isnan", "logical_not"]
_BINARY = ["add", "subtract", "multiply", "maximum", "minimum", "less", "equal", "logical_and"]
_ALONG_AXIS = ["sum", "max", "min", "any", "all", "argmax", "argmin", "count_nonzero"]
_ALONG_AXIS += ["flip", "sort", "cumulative_sum"]
_ROUNDING = ["tanh", "exp", "sin", "mean", "var"]


@functools.cache
def scale_kernel():
    return wr.kernel(_SCALE)


def _exact_move(world, x):
    """A text, and a function of a namespace and two arrays. NumPy may refuse it."""
    pick, axis = world.pick, world.random.randint(-x.ndim, max(x.ndim - 1, 0))
    unary, binary, along = pick(_UNARY), pick(_BINARY), pick(_ALONG_AXIS)
    index, dtype, number = random_index(world, x.shape), pick(TYPES), pick([2, 0.5, 0, True])
    order = world.random.sample(range(x.ndim), x.ndim)
    places = np.array([pick([0, -1, 1]) for _ in range(pick([0, 1, 3]))], np.int64)
    moves = {
        unary: lambda xp, a, b: getattr(xp, unary)(a),
        f"{binary} b": lambda xp, a, b: getattr(xp, binary)(a, b),
        f"{binary} {number}": lambda xp, a, b: getattr(xp, binary)(a, number),
        f"{along} {axis}": lambda xp, a, b: getattr(xp, along)(a, axis=axis),
        f"index {index}": lambda xp, a, b: xp.asarray(a[index]),
        f"astype {dtype}": lambda xp, a, b: xp.astype(xp.abs(a), dtype),
        f"permute_dims {order}": lambda xp, a, b: xp.permute_dims(a, order),
        "reshape": lambda xp, a, b: xp.reshape(a, (-1,)),
        f"concat {axis}": lambda xp, a, b: xp.concat([a, b], axis=axis),
        f"stack {axis}": lambda xp, a, b: xp.stack([a, a], axis=axis),
        f"roll {axis}": lambda xp, a, b: xp.roll(a, 1, axis=axis),
        f"repeat {axis}": lambda xp, a, b: xp.repeat(a, 2, axis=axis),
        f"take {places} {axis}": lambda xp, a, b: xp.take(a, places, axis=axis),
        "broadcast_to": lambda xp, a, b: xp.broadcast_to(a, (2, *a.shape)),
        "where": lambda xp, a, b: xp.where(a > 0, a, b),
        "clip": lambda xp, a, b: xp.clip(a, 0, 1),
        "tril": lambda xp, a, b: xp.tril(xp.matrix_transpose(a)),
        "matmul": lambda xp, a, b: a @ xp.matrix_transpose(b),
    }
    text, move = pick(list(moves.items()))
    # NumPy lets a scalar have an axis, and rounds booleans to float16. The array API does neither.
    has_axis = text.split()[0] in (*_ALONG_AXIS, "take", "repeat", "roll")
    is_odd = (has_axis and not x.ndim) or (text == "round" and x.dtype == bool)
    return ("reshape", moves["reshape"]) if is_odd else (text, move)


def _in_numpy(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(function(np, *arguments))
    except (ValueError, TypeError, IndexError):
        raise Skip from None
    if result.size > 3000 or not np.abs(result.astype(np.float64)).max(initial=0) < 250:
        raise Skip
    return result


def _operand(world, like=None):
    def suits(held):
        is_alike = like is None or held.shape[-1:] in (like.shape[-1:], (), (1,))
        return held.store.is_known and is_alike and _is_on_grid(held.values)

    held = world.held(suits)
    if like is not None and held.values.dtype != like.values.dtype and world.chance(0.7):
        return like
    return held


def _is_on_grid(values):
    values = values.astype(np.float64) * 16
    return bool(np.all(values == np.round(values)) and np.abs(values).max(initial=0) < 400)


def _settle(world, result, expected):
    """Python numbers and integers give float32 where NumPy gives float64."""
    if expected.dtype == np.float64 and result.dtype == np.float32:
        expected = expected.astype(np.float32)
    values = world.call(result.numpy)
    world.expect(values, expected, "a function's result")
    world.hold(result, values)


def _apart(result, operand):
    """A reshape shares its operand's data, and a function may return its argument."""
    return result.deep_copy() if result.data is operand.tensor.data else result


def _on_one_device(world):
    """A host tensor goes to the default device, which a case with a device of its own lacks."""
    return (wr.InputError,) * (world.device is not wr.default_device())


@step(STEPS, 14)
def function(world):
    a = _operand(world)
    b = _operand(world, a)
    text, move = _exact_move(world, a.values)
    if a.values.dtype.kind == "f" and a.values.size and world.chance(0.15):
        text = world.pick(_ROUNDING)
        move = lambda xp, a, b: getattr(xp, text)(a)  # noqa: E731
    world.note(f"  {text} of {a.tensor!r}, {b.tensor!r}")
    expected = _in_numpy(move, a.values, b.values)

    def apply():
        _ = a.tensor.data, b.tensor.data
        return _apart(move(wr, a.tensor, b.tensor), a)

    _settle(world, world.call(apply, a, b, may_raise=_on_one_device(world)), expected)


@step(STEPS, 2)
def compiled(world):
    a = _operand(world)
    b, moves, value = _operand(world, a), [], a.values
    for _ in range(world.random.randint(1, 6)):
        text, move = _exact_move(world, value)
        try:
            result = _in_numpy(move, value, b.values)
        except Skip:
            continue
        if _is_on_grid(result) and result.dtype != np.float64:
            world.note(f"  {text}")
            moves, value = [*moves, move], result
    world.note(f"  of {a.tensor!r}, {b.tensor!r}")
    chain = wr.compile(lambda a, b: functools.reduce(lambda x, move: move(wr, x, b), moves, a))
    errors = _on_one_device(world)
    for _ in range(2):
        result = world.call(lambda: _apart(chain(a.tensor, b.tensor), a), a, b, may_raise=errors)
        _settle(world, result, value)


@step(STEPS, 3)
def update(world):
    a = _operand(world)
    b = _operand(world, a)
    change = world.pick([operator.iadd, operator.imul, operator.isub])
    expected = _in_numpy(lambda xp, a, b: change(a.copy(), b), a.values, b.values)
    if a.is_borrowed or world.device is not wr.default_device():
        raise Skip
    world.note(f"  {change.__name__} of {a.tensor!r}, {b.tensor!r}")
    writing(world, a, lambda: change(a.tensor, b.tensor), b)
    a.values[...] = expected


@step(STEPS, 3)
def kernel(world):
    y = world.held(lambda x: x.values.dtype == "f4" and x.values.size and not x.is_borrowed)
    x = world.held(lambda x: x.values.dtype == "f4" and x.shape == y.shape and x.store.is_known)
    expected = 2 * x.values
    if not world.call(lambda: y.tensor.data.on_gpu, y):
        raise Skip
    world.note(f"  {y.tensor!r} from {x.tensor!r}")
    call = functools.partial(scale_kernel(), factor=2.0, threads=expected.size)
    writing(world, y, lambda: call(x=x.tensor, y=y.tensor), x)
    y.values[...] = expected


@step(STEPS, 1)
def image(world):
    shape = world.pick([1, 2, 5]), world.pick([1, 3, 4]), 3
    pixels, layout = world.array(shape, "u1") * 28, world.pick(["NCHW", "NHWC"])
    options = {"layout": layout, **world.pick([{}, {"mean": 0.5, "std": [0.25, 0.5, 1]}])}
    expected = ((pixels / 255 - options.get("mean", 0)) / options.get("std", 1))[None]
    batch = world.call(lambda: wr.from_image(pixels, device=world.device, **options))
    world.expect(
        world.call(lambda: wr.to_image(batch, into="array", **options)).reshape(shape),
        pixels,
        "a picture",
    )
    _settle(world, batch, expected.transpose(0, 3, 1, 2) if layout == "NCHW" else expected)
