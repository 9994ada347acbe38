"""`cond`, `while_loop` and `scan`. They run as Python's `if` and `for`, except in a trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from wgpu_runtime import arrays as xp
from wgpu_runtime.arrays import (
    array_function,
    as_integer,
    as_operand,
    device_of,
    is_number,
    is_tracing,
    place,
    sliced,
)
from wgpu_runtime.dtypes import BOOL
from wgpu_runtime.errors import InputError
from wgpu_runtime.jit.compiling import compile
from wgpu_runtime.jit.subgraphs import Round, Tensors, add_if, add_scan, add_while
from wgpu_runtime.memory import Device, Tensor
from wgpu_runtime.pytrees import Flat, flatten, unflatten

__all__ = ["cond", "scan", "while_loop"]


def _flatten(tree: Any) -> Flat:
    return flatten(tree, lambda leaf: leaf is not None)


class _Structure:
    """The containers, shapes and types of the first tree that it takes. Later ones must match."""

    def __init__(self, what: str, device: Device | None = None) -> None:
        self._what, self._device = what, device
        self._first: Flat | None = None

    def tree(self, leaves: Sequence[Tensor]) -> Any:
        assert self._first is not None
        return unflatten(self._first.treedef, leaves)

    def take(self, tree: Any) -> Tensors:
        """Copies of its leaves: as in a graph, a write to one must change nothing else."""
        flat = _flatten(tree)
        if self._first is None:
            self._device = device_of(flat.leaves) or self._device
            leaves = [xp.asarray(x, device=self._device, copy=True) for x in flat.leaves]
            self._first = flat._replace(leaves=[(x.dtype, x.shape) for x in leaves])
            return leaves
        by_path = dict(zip(flat.paths, flat.leaves, strict=True))
        if by_path.keys() != set(self._first.paths):
            first, now = (", ".join(map(_where, x.paths)) or "none" for x in (self._first, flat))
            raise InputError(f"{self._what} differ in structure: tensors at {first}, and at {now}")
        leaves = []
        for path, (dtype, shape) in zip(self._first.paths, self._first.leaves, strict=True):
            leaf = by_path[path]
            is_weak = is_number(leaf) and xp.result_type(dtype, leaf) == dtype
            x = xp.asarray(leaf, dtype if is_weak else None, device=self._device, copy=True)
            if (x.dtype, x.shape) != (dtype, shape):
                raise InputError(
                    f"{self._what} differ at {_where(path)}: {dtype}{list(shape)} and "
                    f"{x.dtype}{list(x.shape)}. Make them alike with astype or broadcast_to"
                )
            leaves.append(x)
        return leaves


def _where(path: Sequence[object]) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the root"


def _condition(value: Any) -> Tensor | bool:
    """A tensor only in a trace. Outside one, it is read back."""
    x = as_operand(value)
    if x.size != 1:
        raise InputError(f"the condition has the shape {x.shape}; reduce it with any or all")
    if isinstance(x, Tensor) and is_tracing():
        return xp.reshape(xp.astype(x, BOOL, copy=False), ())
    return bool(x)


@array_function
def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. The two results must be alike."""
    condition, result = _condition(pred), _Structure("the branches' results", device_of([pred]))
    branches = [lambda f=f: result.take(f(*operands)) for f in (true_fun, false_fun)]
    if isinstance(condition, bool):
        return result.tree(branches[not condition]())
    return result.tree(add_if(condition, branches))


@array_function
def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Replaces the value by `body_fun(value)` for as long as `cond_fun(value)` holds."""
    carry = _Structure("init_val and the body's result")
    state = carry.take(init_val)

    def holds(state: Tensors) -> Tensor | bool:
        return _condition(cond_fun(carry.tree(state)))

    def advance(state: Tensors) -> Tensors:
        return carry.take(body_fun(carry.tree(state)))

    if is_tracing():
        return carry.tree(add_while(lambda state: xp.asarray(holds(state)), advance, state))
    while holds(state):
        state = advance(state)
    return carry.tree(state)


@array_function
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each `x` along the first axis of `xs`, or `length` times.

    Gives the last carry, and the `y` stacked. In a trace, the loop's body has `unroll` rounds.
    """
    flat = _flatten(xs)
    device = device_of([*_flatten(init).leaves, *flat.leaves])
    inputs = [place(as_operand(x), device) for x in flat.leaves]
    lengths = {x.shape[0] if x.ndim else -1 for x in inputs}
    lengths.update([] if length is None else [as_integer(length, "length")])
    if len(lengths) != 1 or (count := min(lengths)) < 0:
        raise InputError("it needs one number of rounds, from length or the first axis of all xs")
    width = count if unroll is True else as_integer(unroll, "unroll")
    if width < 0:
        raise InputError(f"unroll is {unroll}, but it must be a count or a bool")
    carry, y = _Structure("init and f's carry", device), _Structure("the rounds' results", device)

    def advance(state: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        pair = f(carry.tree(state), unflatten(flat.treedef, row))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError("f must return a pair: the carry, and a result or None")
        return carry.take(pair[0]), y.take(pair[1])

    def directed(tensors: Tensors) -> Tensors:
        return [xp.flip(x, 0) for x in tensors] if reverse else tensors

    loop = functools.partial(_traced, width) if is_tracing() or not count else _one_by_one
    # Only a trace can tell the shapes of the results of no rounds.
    run = loop if count else compile(loop)
    state, ys = run(advance, count, carry.take(init), directed(inputs))
    return carry.tree(state), y.tree(directed(ys))


def _one_by_one(advance: Round, count: int, state: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
    rows = []
    for at in range(count):
        state, row = advance(state, [xp.squeeze(sliced(x, {0: range(at, at + 1)}), 0) for x in xs])
        rows.append(row)
    return state, [xp.stack(column) for column in zip(*rows, strict=True)]


def _traced(
    width: int, advance: Round, count: int, state: Tensors, xs: Tensors
) -> tuple[Tensors, Tensors]:
    """A loop whose body has `width` rounds, and then the rounds that are left."""
    if width < 2 or not count:
        return add_scan(advance, count, state, xs)
    if count < 2 * width:
        return _one_by_one(advance, count, state, xs)
    blocks, cut = count // width, count - count % width
    heads = [x[:cut].reshape(blocks, width, *x.shape[1:]) for x in xs]
    state, ys = add_scan(functools.partial(_one_by_one, advance, width), blocks, state, heads)
    ys = [y.reshape(cut, *y.shape[2:]) for y in ys]
    state, tails = _one_by_one(advance, count - cut, state, [x[cut:] for x in xs])
    return state, [xp.concat(pair) for pair in zip(ys, tails, strict=True)] if tails else ys
