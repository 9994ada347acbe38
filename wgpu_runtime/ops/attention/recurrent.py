"""RNN, GRU and LSTM: one product for all the inputs, then one dispatch for each step in time."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wgpu_runtime.dtypes import FLOAT32, FLOATS, INT32, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Constant, Layer, Packing, Slicer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import Epilogue
from wgpu_runtime.ops.elementwise.expression import (
    Expression,
    as_epilogue,
    cast,
    compute,
    compute_into,
    to_formula,
)
from wgpu_runtime.ops.elementwise.formula import CompiledFormula, Input, Scalar, compile_formula
from wgpu_runtime.ops.elementwise.kernel import dense, fill, reshape
from wgpu_runtime.ops.linalg.matmul import product, source_shape
from wgpu_runtime.ops.linalg.panels import Panels
from wgpu_runtime.ops.reals import real_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.teams import choose_team
from wgpu_runtime.ops.view import Packed, View
from wgpu_runtime.sizes import ceil_div


class _CellType(NamedTuple):
    name: str
    gates: int
    #: The default activations.
    activations: tuple[str, ...]
    #: How many tensors it carries from step to step.
    states: int


_CELLS = (
    _CellType("RNN", 1, ("Tanh",), 1),
    _CellType("GRU", 3, ("Sigmoid", "Tanh"), 1),
    _CellType("LSTM", 4, ("Sigmoid", "Tanh", "Tanh"), 2),
)
#: For each `direction`, whether each of its passes runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
#: Each activation by its lower-case name: its operator, and its default alpha and beta.
_ACTIVATIONS = {
    name.lower(): (name, defaults)
    for name, defaults in {
        "Relu": (),
        "Tanh": (),
        "Sigmoid": (),
        "Softsign": (),
        "Softplus": (),
        "Affine": (1.0, 0.0),
        "LeakyRelu": (0.01,),
        "ThresholdedRelu": (1.0,),
        "ScaledTanh": (1.0, 1.0),
        "HardSigmoid": (0.2, 0.5),
        "Elu": (1.0,),
    }.items()
}


@dataclass(frozen=True)
class _InputPanels(Panels):
    """The input weights of all gates and directions as one matrix."""

    def matrices(self, source: Shape) -> Shape:
        return source[2], source[0] * source[1]

    def columns(self, source: Constant) -> Slicer:
        rows = source.array().reshape(-1, source.shape[2])
        return lambda span: rows[span.start : span.stop]


def _pack_weight(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    shape = constants.get(1, ())
    return {1: _InputPanels()} if len(shape) == 3 and 0 not in shape else {}


def _recur(
    cell: _CellType,
    ctx: Context,
    x: View,
    w: View,
    r: View,
    bias: View | None = None,
    lengths: View | None = None,
    initial_h: View | None = None,
    initial_c: View | None = None,
    peepholes: View | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[View]:
    given = x, w, r, bias, lengths, initial_h, initial_c, peepholes
    shapes = [None if view is None else source_shape(view) for view in given]
    check_cell(cell, shapes, direction, layout, hidden_size, clip)
    ways, hidden = len(_DIRECTIONS[direction]), hidden_size or r.shape[2]
    swap = (1, 0, 2) if layout else (0, 1, 2)
    x = x.permuted(swap)
    steps, batch, _ = x.shape
    state_shape = ways, batch, hidden
    # Double-buffered. Each copy holds h, then an LSTM's cell or a GRU's state after reset.
    state = ctx.empty((2, 2, *state_shape), real_type(x.dtype))
    fill(ctx, state, 0)
    for part, initial in enumerate((initial_h, initial_c)):
        if initial is not None and steps:  # An empty sequence ends in zeros: see `_final`.
            compute_into(ctx, ("Sum", initial.permuted(swap)), _part(state, 0, part))
    y = ctx.empty((steps, *state_shape), x.dtype, (2, 0, 1, 3) if layout else None)
    if y.size:
        optional = {"bias": bias, "integers": lengths, "peepholes": peepholes}
        reads = {"projected": _project(ctx, x, w), "r": dense(ctx, r)}
        reads |= {name: dense(ctx, view) for name, view in optional.items() if view}
        functions = _functions(
            cell, ways, activations, activation_alpha, activation_beta, state.dtype
        )
        resets_first = cell.name == "GRU" and not linear_before_reset
        _run_steps(
            ctx,
            reads,
            state,
            y,
            functions,
            clip,
            phases=("reset", "GRU after reset") if resets_first else (cell.name,),
            gates=cell.gates,
            backwards=_DIRECTIONS[direction],
            input_forget=bool(input_forget),
        )
    finals = [_part(state, steps % 2, part) for part in range(cell.states)]
    ends = [_final(ctx, final, lengths, x.dtype) for final in finals[: ctx.output_count - 1]]
    return [y.permuted((2, 0, 1, 3)) if layout else y, *(end.permuted(swap) for end in ends)]


def _part(state: View, copy: int, part: int) -> View:
    return state.sliced(0, copy, 1).sliced(1, part, 1).permuted((2, 3, 4))


def _final(ctx: Context, state: View, lengths: View | None, dtype: DType) -> View:
    """The final state. That of an empty sequence is zeros, as in ONNX Runtime."""
    if lengths is None:
        return compute(ctx, cast(state, dtype))
    is_empty = "Equal", lengths.unsqueezed(1), Scalar.of(0, lengths.dtype)
    return compute(ctx, cast(("Where", is_empty, Scalar.of(0, state.dtype), state), dtype))


def _project(ctx: Context, x: View, w: View) -> View:
    """The input projection, [steps, batch, directions * gates * hidden], in float32 or float64."""
    ways, width, features = source_shape(w)
    if not isinstance(w, Packed):
        w = reshape(ctx, w, (ways * width, features)).permuted((1, 0))
    widen = Epilogue() if x.dtype == real_type(x.dtype) else as_epilogue(cast(Input(0), FLOAT32))
    return product(ctx, x, w, (features, ways * width), widen, Epilogue())


def check_cell(
    cell: _CellType,
    shapes: Sequence[Shape | None],
    direction: str,
    layout: int,
    hidden_size: int | None,
    clip: float | None,
) -> None:
    """Validate the inputs' `shapes`, given in order. The host needs this too: NumPy broadcasts."""
    x, r = shapes[0] or (), shapes[2] or ()
    if direction not in _DIRECTIONS or len(x) != 3 or len(r) != 3:
        raise InputError(f"X and R must have rank 3, and the direction be one of {[*_DIRECTIONS]}")
    ways, hidden, batch = len(_DIRECTIONS[direction]), hidden_size or r[2], x[0 if layout else 1]
    width, state = cell.gates * hidden, (batch, ways, hidden) if layout else (ways, batch, hidden)
    expected = {
        "W": (ways, width, x[2]),
        "R": (ways, width, hidden),
        "B": (ways, 2 * width),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (ways, 3 * hidden),
    }
    for (name, wanted), shape in zip(expected.items(), shapes[1:], strict=False):
        if shape not in (None, wanted):
            raise InputError(f"its input {name} must have the shape {wanted}")
    if clip is not None and not clip > 0:
        raise InputError(f"its clip must be above 0, and is {clip}")


def _functions(
    cell: _CellType,
    ways: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    real: DType,
) -> list[CompiledFormula]:
    """Compile each direction's activations. Each consumes the next alpha or beta if it has one."""
    count = ways * len(cell.activations)
    names = (names or cell.activations * ways)[:count]
    if len(names) < count or not _ACTIVATIONS.keys() >= {name.lower() for name in names}:
        raise InputError(f"it needs {count} activations that ONNX defines, and has {list(names)}")
    given, functions = (iter(alphas), iter(betas)), []
    for index, name in enumerate(names):
        op_type, defaults = _ACTIVATIONS[name.lower()]
        values = [next(rest, default) for rest, default in zip(given, defaults, strict=False)]
        formula, _ = to_formula(_activation(op_type, values, real), supplied=1)
        functions.append(compile_formula(formula, (real,), f"activation{index}_"))
    return functions


def _activation(op_type: str, values: Sequence[float], real: DType) -> Expression:
    factors = [Scalar.of(value, real) for value in values]
    if op_type == "Affine":
        return "Add", ("Mul", Input(0), factors[0]), factors[1]
    if op_type == "ScaledTanh":
        return "Mul", ("Tanh", ("Mul", Input(0), factors[1])), factors[0]
    return op_type, Input(0), dict(zip(("alpha", "beta"), values, strict=False))


def _run_steps(
    ctx: Context,
    reads: Mapping[str, View],
    state: View,
    y: View,
    functions: Sequence[CompiledFormula],
    clip: float | None,
    phases: Sequence[str],
    **constants: Hashable,
) -> None:
    steps, ways, batch, hidden = y.shape
    lanes = 4 if hidden % 4 == 0 and state.dtype == FLOAT32 else 1
    team = choose_team(ctx.target, hidden // lanes)
    ctx.check_rounds(ceil_div(hidden // lanes, team.size))
    params: dict[str, Param] = {
        "rows": ways * batch * hidden,
        "shape": (ways, batch, hidden),
        "steps": steps,
        "y_strides": y.strides,
        "clip": math.inf if clip is None else float(clip),
    }
    for function in functions:
        params |= function.params
    fault = f"a sequence length is not from 0 to {steps}. Check sequence_lens against the input."
    for step in range(steps):
        for phase in phases:
            ctx.dispatch(
                "attention/recurrent",
                team.groups(ways * batch * hidden),
                reads,
                {"state": state, "y": y},
                {**params, "step": step},
                vectors=["r"] * (lanes == 4),
                fault=fault if "integers" in reads else None,
                flops=2 * batch * reads["r"].size // len(phases),
                team=team,
                phase=phase,
                activations=tuple(function.code for function in functions),
                **constants,
            )


for _cell in _CELLS:
    operator(_cell.name, types=FLOATS | {INT32}, float64=True, pack=_pack_weight)(
        functools.partial(_recur, _cell)
    )
