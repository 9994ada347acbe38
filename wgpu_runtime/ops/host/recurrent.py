"""RNN, GRU and LSTM on the host. `onnx.reference` ignores clip and most activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.attention.recurrent import _ACTIVATIONS, _CELLS, _DIRECTIONS, check_cell
from wgpu_runtime.ops.host.evaluator import replaces_reference, widened

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Affine": lambda alpha, beta, x: alpha * x + beta,
    "LeakyRelu": lambda alpha, x: np.where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda alpha, x: np.where(x > alpha, x, 0),
    "ScaledTanh": lambda alpha, beta, x: alpha * np.tanh(beta * x),
    "HardSigmoid": lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1),
    "Elu": lambda alpha, x: np.where(x < 0, alpha * np.expm1(x), x),
}


def _activations(layer: Layer, defaults: Sequence[str]) -> list[Callable[[Array], Array]]:
    given = [iter(layer.attributes.get(f"activation_{each}", ())) for each in ("alpha", "beta")]
    functions: list[Callable[[Array], Array]] = []
    for name in layer.attributes.get("activations") or defaults:
        op_type, parameters = _ACTIVATIONS[name.lower()]
        values = [next(rest, default) for rest, default in zip(given, parameters, strict=False)]
        functions.append(functools.partial(_FUNCTIONS[op_type], *values))
    return functions


@replaces_reference("RNN", "GRU", "LSTM")
def recur(layer: Layer, x: Array, w: Array, r: Array, *optional: Any) -> list[Array]:
    bias, lengths, *initial, peepholes = (*optional, *[None] * 5)[:5]
    cell = next(each for each in _CELLS if each.name == layer.op_type)
    get, direction = layer.attributes.get, layer.attributes.get("direction", "forward")
    shapes = [None if each is None else each.shape for each in (x, w, r, *optional)]
    check_cell(cell, shapes, direction, get("layout", 0), get("hidden_size"), get("clip"))
    ways, layout = _DIRECTIONS[direction], _layout(layer)
    functions, count = _activations(layer, cell.activations * len(ways)), len(cell.activations)
    inputs = layout(widened(x))
    (steps, batch, _), hidden = inputs.shape, r.shape[2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if ((lengths < 0) | (lengths > steps)).any():
        raise InputError(f"a sequence length is not from 0 to {steps}")
    zeros = functools.partial(np.zeros, dtype=inputs.dtype)
    y: Array = zeros((steps, len(ways), batch, hidden))
    states: Array = zeros((2, len(ways), batch, hidden))
    for state, given in zip(states, initial, strict=True):
        state[:] = 0 if given is None else layout(given)
    biases = zeros((len(ways), 2 * w.shape[1])) if bias is None else widened(bias)
    peeps = zeros((len(ways), 3 * hidden)) if peepholes is None else widened(peepholes)
    for way, backwards in enumerate(ways):
        input_bias, own_bias = np.split(biases[way], 2)
        projected = inputs @ widened(w[way]).T + input_bias
        own = widened(r[way]).T, own_bias, peeps[way], functions[way * count :][:count]
        for step in range(steps):
            rows = np.flatnonzero(step < lengths)
            times = lengths[rows] - 1 - step if backwards else step
            h, c = _step(layer, projected[times, rows], *states[:, way, rows], *own)
            y[times, way, rows], states[0, way, rows], states[1, way, rows] = h, h, c
    states[:, :, lengths == 0] = 0
    y = y.transpose(2, 0, 1, 3) if layer.attributes.get("layout") else y
    return [each.astype(x.dtype) for each in (y, *map(layout, states))]


def _layout(layer: Layer) -> Callable[[Array], Array]:
    return lambda array: array.swapaxes(0, 1) if layer.attributes.get("layout") else array


def _step(layer: Layer, given: Array, h: Array, c: Array, *own: Any) -> tuple[Array, Array]:
    r, bias, peepholes, functions = own
    limit, hidden = layer.attributes.get("clip", np.inf), h.shape[1]

    def gate(which: int, total: Array) -> Array:
        return functions[which](total.clip(-limit, limit))

    recurrent = h @ r + bias
    totals = np.split(given + recurrent, given.shape[1] // hidden, 1)
    if layer.op_type == "RNN":
        return gate(0, totals[0]), c
    if layer.op_type == "GRU":
        keep, reset, last = gate(0, totals[0]), gate(0, totals[1]), slice(2 * hidden, None)
        if layer.attributes.get("linear_before_reset"):
            candidate = given[:, last] + reset * recurrent[:, last]
        else:
            candidate = given[:, last] + (reset * h) @ r[:, last] + bias[last]
        return (1 - keep) * gate(1, candidate) + keep * h, c
    peeps = np.split(peepholes, 3)
    admit = gate(0, totals[0] + peeps[0] * c)
    keep = 1 - admit if layer.attributes.get("input_forget") else gate(0, totals[2] + peeps[2] * c)
    c = keep * c + admit * gate(1, totals[3])
    return gate(0, totals[1] + peeps[1] * c) * functions[2](c), c
