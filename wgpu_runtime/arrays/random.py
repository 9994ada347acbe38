"""`default_rng`: random numbers on the device, from SplitMix64.

That generator is counter-based: its nth number is a hash of `state + n * _GAMMA`, so each thread
makes its own. The hash is ten of ONNX's integer operators, which fuse into one formula with the
distribution, save as plain ONNX, and give the same bits everywhere.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from wgpu_runtime.arrays import namespace as xp
from wgpu_runtime.arrays.arguments import as_axis, as_integer, ints, is_number, is_real
from wgpu_runtime.arrays.creation import DTypeLike
from wgpu_runtime.arrays.expressions import (
    Element,
    PreparedFormula,
    compute,
    evaluate_now,
    formula_of,
    prepare_formula,
)
from wgpu_runtime.arrays.out import stored
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply,
    apply_many,
    array_function,
    as_operand,
    assign,
    current_builder,
    is_tracing,
    place,
)
from wgpu_runtime.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    DType,
    Shape,
    stand_in,
    storable,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Device, Tensor, allocation_of, as_shape, device_or_default
from wgpu_runtime.ops import broadcast_shapes

__all__ = ["Generator", "default_rng"]

Size = int | Sequence[int] | None
Rule = Callable[..., Element]

_GAMMA = 0x9E3779B97F4A7C15
_LOW_WORD = 0xFFFFFFFF
#: Held from reading a stream's state to replacing it, so that no two threads get the same numbers.
STREAMS = threading.RLock()


class Stream:
    """A generator's state: one uint64. To a compiled function, it is an argument that it writes to.

    It is on the host, unless such a function made it.
    """

    def __init__(self, state: Operand) -> None:
        self.state = state

    def advance(self, count: int, device: Device | None) -> Operand:
        """The state from which to make `count` numbers."""
        step = count * _GAMMA % (1 << 64)
        if builder := current_builder():
            state = builder.state(self, "rng_state", UINT64)
            before = state.deep_copy()
            assign(state, before + step)
            return before
        with STREAMS, np.errstate(over="ignore"):
            now = self.on(device_or_default(device))
            self.state = as_operand(now + np.uint64(step))
        return now

    def on(self, device: Device) -> Operand:
        return self.state.to_device(device) if isinstance(self.state, Tensor) else self.state

    def resume(self, state: Tensor) -> None:
        """Go on from a compiled call's result. A fault of that call does not spoil later draws."""
        self.state = state
        if memory := allocation_of(state):
            memory.faults = None

    def __getstate__(self) -> dict[str, Any]:
        if is_tracing():
            raise InputError("A compiled function cannot copy a generator. Copy it outside.")
        return {"state": np.asarray(self.state)}


def _right(x: Element, count: int) -> Element:
    return x.op("BitShift", count, direction="RIGHT")


def _bits(state: Element, number: Element) -> Element:
    z = state + number * _GAMMA
    z = z.op("BitwiseXor", _right(z, 30)) * 0xBF58476D1CE4E5B9
    z = z.op("BitwiseXor", _right(z, 27)) * 0x94D049BB133111EB
    return z.op("BitwiseXor", _right(z, 31))


def _fraction(dtype: DType, bits: Element) -> Element:
    """Uniform in [0, 1), with as many digits as the type holds, so that nothing rounds."""
    digits = ml_dtypes.finfo(dtype).nmant + 1
    top = _right(bits, 64 - digits)
    return ((top.to(FLOAT64) if digits > 32 else top.to(INT32).to(FLOAT32)) * 0.5**digits).to(dtype)


def _normal(dtype: DType, first: Element, second: Element | None = None) -> Element:
    """By the Box-Muller transform. For float32, the halves of one number serve as two."""
    if second is None:
        u = (_right(first, 32).to(UINT32).to(FLOAT32) + 0.5) * 0.5**32
        angle = first.to(UINT32).to(FLOAT32) * (math.tau * 0.5**32)
    else:
        u, angle = 1 - _fraction(dtype, first), _fraction(dtype, second) * math.tau
    return ((u.op("Log") * -2).op("Sqrt") * angle.op("Cos")).to(dtype)


def _high_product(a: Element, b: Element) -> Element:
    """The upper 64 bits of the 128 of `a * b`."""
    (a0, a1), (b0, b1) = ((x.op("BitwiseAnd", _LOW_WORD), _right(x, 32)) for x in (a, b))
    middle = a1 * b0 + _right(a0 * b0, 32)
    return a1 * b1 + _right(middle, 32) + _right(middle.op("BitwiseAnd", _LOW_WORD) + a0 * b1, 32)


def _integer(
    dtype: DType, low: Element, count: Element, first: Element, second: Element | None = None
) -> Element:
    """One of `count` from `low` on, where 0 stands for 2⁶⁴: the numbers as a fraction, times it.

    A count above 2³² takes two numbers, so the bias is always under one part in 2³².
    """
    if second is None:
        carry = _right(first.op("BitwiseAnd", _LOW_WORD) * count, 32)
        return (low + _right(_right(first, 32) * count + carry, 32)).to(dtype)
    rest = first * count
    carry = (rest + _high_product(second, count) < rest).to(UINT64)
    return (low + count.equals(0).choose(first, _high_product(first, count) + carry)).to(dtype)


def _key(dtype: DType, bits: Element) -> Element:
    return bits.to(dtype)


@functools.cache
def _formula(rule: Rule, dtype: DType, words: int, *types: DType) -> PreparedFormula:
    def element(state: Element, number: Element, *given: Element) -> Element:
        numbers = (_bits(state, number + at if at else number) for at in range(words))
        return rule(dtype, *given, *numbers)

    operands = [stand_in((), each) for each in types]
    return prepare_formula(formula_of(element, operands, [UINT64] * len(types)))


def _real_type(dtype: DTypeLike, *parameters: Any) -> DType:
    found = xp.result_type(*parameters, 0.0) if dtype is None else storable(dtype)
    if not is_real(found):
        raise InputError(f"it draws real floats, not {found}")
    return found


def _shape(size: Size, *parameters: Any) -> Shape:
    shapes = [x.shape for x in parameters if not is_number(x)]
    shape = broadcast_shapes(*shapes) if size is None else as_shape(size)
    if broadcast_shapes(shape, *shapes) != shape:
        raise InputError(f"its parameters do not broadcast to the size {shape}")
    return shape


class Generator:
    """As `numpy.random.Generator`, with tensors for results. Floats are float32 by default."""

    def __init__(self, seed: Any = None, *, device: Device | None = None) -> None:
        try:
            is_sequence = isinstance(seed, np.random.SeedSequence)
            words = (seed if is_sequence else np.random.SeedSequence(seed)).generate_state(
                1, UINT64
            )
        except (TypeError, ValueError):
            raise InputError(
                f"The seed is {seed!r}. Pass None, an integer of 0 or more, or a list of them."
            ) from None
        self._stream, self._device = Stream(state := words.reshape(())), device
        if seed is not None and (builder := current_builder()):
            # It starts anew in each call of the compiled function that makes it.
            builder.states[self._stream] = "", builder.constant(state)
            builder.seeded.add(self)

    def __repr__(self) -> str:
        return "Generator(SplitMix64)"

    def _draw(
        self, rule: Rule, dtype: DType, shape: Shape, *parameters: Operand, words: int = 1
    ) -> Tensor:
        """`rule(dtype, *parameters, *numbers)` for each element, with `words` random numbers."""
        count = math.prod(shape) * words
        ends = ints([1, count + 1, words]).astype(INT32 if count + 2 < 1 << 31 else INT64)
        numbers = apply("Range", *map(np.asarray, ends), device=self._device).reshape(shape)
        operands = [self._stream.advance(count, self._device), numbers, *parameters]
        return evaluate_now(
            _formula(rule, dtype, words, *(x.dtype for x in operands)), operands, None
        )

    @array_function
    def random(self, size: Size = None, dtype: DTypeLike = None) -> Tensor:
        """Uniform in [0, 1)."""
        return self._draw(_fraction, _real_type(dtype), _shape(size))

    @array_function
    def standard_normal(self, size: Size = None, dtype: DTypeLike = None) -> Tensor:
        element = _real_type(dtype)
        return self._draw(_normal, element, _shape(size), words=2 if element == FLOAT64 else 1)

    @array_function
    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Size = None, *, dtype: DTypeLike = None
    ) -> Tensor:
        low, high = (x if is_number(x) else as_operand(x) for x in (low, high))
        x = self.random(_shape(size, low, high), element := _real_type(dtype, low, high))
        return compute(lambda x, low, high: low + (high - low) * x, [x, low, high], [element] * 3)

    @array_function
    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, *, dtype: DTypeLike = None
    ) -> Tensor:
        loc, scale = (x if is_number(x) else as_operand(x) for x in (loc, scale))
        if not isinstance(scale, Tensor) and np.any(np.real(scale) < 0):
            raise InputError("scale must be 0 or more")
        x = self.standard_normal(_shape(size, loc, scale), element := _real_type(dtype, loc, scale))
        return compute(lambda x, loc, scale: loc + scale * x, [x, loc, scale], [element] * 3)

    @array_function
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Size = None,
        dtype: npt.DTypeLike = INT64,
        endpoint: bool = False,
    ) -> Tensor:
        """From `low` up to `high`, or from 0 up to `low`. Bounds that are tensors are read back."""
        element, bounds = storable(dtype), (0, low) if high is None else (low, high)
        if element.kind not in "biu":
            raise InputError(f"it draws integers or bools, not {element}")
        exact = np.frompyfunc(lambda x: as_integer(x, "a bound"), 1, 1)
        first, end = (np.asarray(exact(np.asarray(x, object)), object) for x in bounds)
        shape, count = _shape(size, first, end), np.asarray(end + bool(endpoint) - first, object)
        least, most = (
            (0, 1) if element.kind == "b" else (np.iinfo(element).min, np.iinfo(element).max)
        )
        if np.any(count < 1) or np.any(first < least) or np.any(first + count - 1 > most):
            raise InputError(f"the range must have one number or more, all of which fit {element}")
        wrapped = (np.asarray(x % (1 << 64), UINT64) for x in (first, count))
        words = 2 if np.any(count > 1 << 32) else 1
        return self._draw(_integer, element, shape, *wrapped, words=words)

    def _population(self, x: Any, axis: int) -> tuple[Tensor | None, int]:
        """None for an integer, which stands for the numbers below it. Also how many there are."""
        if isinstance(x, int | np.integer):
            return None, as_shape(int(x))[0]
        items = place(as_operand(x), self._device)
        return items, items.shape[as_axis(axis, items.ndim)]

    def _without_replacement(self, total: int, count: int, p: Tensor | None = None) -> Tensor:
        """The positions of the largest random keys, as by Efraimidis and Spirakis if weighted."""
        if p is None:
            keys = self._draw(_key, INT64, (total,))
        else:
            keys = xp.where(p > 0, p / xp.abs(xp.log1p(-self.random(total, p.dtype))), -1)
        if not count:  # ONNX's TopK takes one at least.
            return xp.zeros(0, INT64, device=self._device)
        return apply_many("TopK", [keys, ints([count])], outputs=2)[1]

    @array_function
    def permutation(self, x: Any, axis: int = 0) -> Tensor:
        """A copy in a random order along the axis. An integer stands for `arange(x)`."""
        items, total = self._population(x, axis)
        order = self._without_replacement(total, total)
        return order if items is None else xp.take(items, order, axis)

    @array_function
    def shuffle(self, x: Tensor, axis: int = 0) -> None:
        """`permutation`, in place."""
        if not isinstance(x, Tensor):
            raise InputError("it changes a tensor in place; use permutation for other values")
        stored(self.permutation(x, axis), x)

    @array_function
    def choice(
        self, a: Any, size: Size = None, replace: bool = True, p: Any = None, axis: int = 0
    ) -> Tensor:
        """Entries of `a` along the axis, or numbers below it, with equal chances or by `p`."""
        (items, total), shape = self._population(a, axis), _shape(size)
        count = math.prod(shape)
        needed = min(count, 1) if replace else count
        if needed > total:
            raise InputError(f"it cannot take {count} of {total} entries")
        p = None if p is None else self._chances(p, total, needed)
        if not replace or not count:
            chosen = self._without_replacement(total, count, p).reshape(shape)
        elif p is None:
            chosen = self.integers(total, size=shape)
        else:
            # Sums of integers are exact, so no entry is skipped or chosen through rounding.
            weights = xp.maximum(p, 0) / xp.max(p) * 2.0 ** (62 - total.bit_length())
            edges = xp.cumulative_sum(xp.astype(weights, INT64))
            points = self._draw(_integer, INT64, shape, ints([0]), edges[-1:], words=2)
            chosen = xp.searchsorted(edges, points.reshape(shape), side="right")
        return chosen if items is None else xp.take(items, chosen, axis)

    def _chances(self, p: Any, total: int, needed: int) -> Tensor:
        """Checked where they can be: a trace has no values."""
        given = as_operand(p)
        if given.shape != (total,):
            raise InputError(f"p must have {total} entries")
        if not (is_tracing() and isinstance(given, Tensor)):
            values = np.asarray(given, FLOAT64)
            is_valid = (values >= 0).all() and abs(values.sum() - 1) < 1e-3
            if not is_valid or np.count_nonzero(values) < needed:
                raise InputError(f"p must sum to 1, with none below 0 and {needed} or more above")
        placed = place(given, self._device)
        return xp.astype(placed, FLOAT64 if placed.dtype == FLOAT64 else FLOAT32, copy=False)


def default_rng(seed: Any = None, *, device: Device | None = None) -> Generator:
    """A generator whose numbers depend only on the seed. None takes one from the system."""
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)
