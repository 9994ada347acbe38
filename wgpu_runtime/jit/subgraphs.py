"""Adds If, Loop and Scan to a trace.

A body may write to tensors from around it, and draw random numbers, which is such a write too.
ONNX's values never change, so each of those tensors becomes one more result of the node.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from wgpu_runtime.arrays import Builder, Cell, assign, cell_of, current_builder, make_node
from wgpu_runtime.dtypes import BOOL, INT64, DType, Shape
from wgpu_runtime.graph import onnx_type
from wgpu_runtime.memory import Tensor

Tensors = list[Tensor]
#: One round of a scan: from the state and a row of each input, to the same and of each result.
Round = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
_Spec = tuple[DType, Shape]
#: What a Loop's body takes first: the round's number, and its condition.
_COUNTERS: list[_Spec] = [(INT64, ()), (BOOL, ())]


class _Write(NamedTuple):
    tensor: Tensor
    #: Its names in the body: at the start, and at the end.
    first: str
    last: str


class _Body(NamedTuple):
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]
    specs: list[_Spec]
    writes: dict[Cell, _Write]


def _builder() -> Builder:
    builder = current_builder()
    assert builder is not None
    return builder


def _specs(tensors: Iterable[Tensor]) -> list[_Spec]:
    return [(x.dtype, x.shape) for x in tensors]


def _trace(function: Callable[[Tensors], Tensors], specs: list[_Spec], *, loops: bool) -> _Body:
    """If it `loops`, its caller makes an input of each outer tensor that it writes to."""
    builder = _builder()
    with builder.subgraph() as graph:
        inputs = [builder.fresh_name("given") for _ in specs]
        results = function([builder.value(x, *spec) for x, spec in zip(inputs, specs, strict=True)])
        outputs, writes = list(map(builder.name_of, results)), {}
        for tensor, outer, alias in graph.borrowed:
            if cell_of(tensor).name != alias:
                writes[cell_of(tensor)] = _Write(tensor, alias, builder.name_of(tensor))
            if not (loops and cell_of(tensor) in writes):
                graph.nodes.insert(0, make_node("Identity", [outer], [alias], "", {}))
    return _Body(graph.nodes, inputs, outputs, _specs(results), writes)


def _graph(nodes: list[onnx.NodeProto], inputs: list[str], outputs: list[str]) -> onnx.GraphProto:
    builder = _builder()
    graph = onnx.GraphProto(name=builder.fresh_name("body"), node=nodes)
    for name in inputs:
        graph.input.add(name=name, type=onnx_type(builder.types[name]))
    for name in outputs:  # ONNX wants each result made in the body, under a name of its own.
        graph.node.append(
            make_node("Identity", [name], [own := builder.fresh_name("result")], "", {})
        )
        graph.output.add(name=own, type=onnx_type(builder.types[name]))
    return graph


def _add(
    op_type: str, inputs: list[str], written: Tensors, specs: list[_Spec], **attributes: Any
) -> Tensors:
    """The node's first results are the new values of the `written`. Gives the others."""
    builder, specs = _builder(), _specs(written) + specs
    names = builder.add_node(op_type, inputs, len(specs), "", attributes) if specs else []
    results: Tensors = [builder.value(x, *spec) for x, spec in zip(names, specs, strict=True)]
    for tensor in written:
        assign(tensor, results.pop(0))
    return results


def add_if(condition: Tensor, branches: Sequence[Callable[[], Tensors]]) -> Tensors:
    name_of = _builder().name_of
    given = name_of(condition)  # Before a branch can write to it.
    bodies = [_trace(lambda _, run=run: run(), [], loops=False) for run in branches]  # type: ignore[misc]
    written = {cell: x.tensor for body in bodies for cell, x in body.writes.items()}
    graphs = {}
    for attribute, body in zip(("then_branch", "else_branch"), bodies, strict=True):
        ends = [body.writes[c].last if c in body.writes else name_of(x) for c, x in written.items()]
        graphs[attribute] = _graph(body.nodes, [], ends + body.outputs)
    return _add("If", [given], list(written.values()), bodies[0].specs, **graphs)


def _add_loop(
    op_type: str, body: _Body, counters: list[str], given: Tensors, rounds: int, **attributes: Any
) -> Tensors:
    """`counters` are a Loop's first inputs. The body gives `given`'s state, then rows to stack."""
    written = [x.tensor for x in body.writes.values()]
    taken, made = len(counters), len(counters) // 2
    inputs, outputs = body.inputs.copy(), body.outputs.copy()
    inputs[taken:taken] = [x.first for x in body.writes.values()]
    outputs[made:made] = [x.last for x in body.writes.values()]
    kept = len(given) - attributes.get("num_scan_inputs", 0)
    stacked = [(dtype, (rounds, *shape)) for dtype, shape in body.specs[made + kept :]]
    names = [*counters, *map(_builder().name_of, written + given)]
    graph = _graph(body.nodes, inputs, outputs)
    return _add(op_type, names, written, _specs(given[:kept]) + stacked, body=graph, **attributes)


def add_while(
    holds: Callable[[Tensors], Tensor], advance: Callable[[Tensors], Tensors], state: Tensors
) -> Tensors:
    def run(given: Tensors) -> Tensors:
        after = advance(given[2:])
        return [holds(after), *after]

    counters = ["", _builder().name_of(holds(state))]
    return _add_loop("Loop", _trace(run, _COUNTERS + _specs(state), loops=True), counters, state, 0)


def add_scan(advance: Round, count: int, state: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
    """ONNX's Scan needs an input to scan. Without one, it is a Loop that hands its condition on."""
    kept, skipped = len(state), 0 if xs else 2

    def run(given: Tensors) -> Tensors:
        after, row = advance(given[skipped : skipped + kept], given[skipped + kept :])
        return given[1:skipped] + after + row

    rows = [(x.dtype, x.shape[1:]) for x in xs]
    body = _trace(run, _COUNTERS[:skipped] + _specs(state) + rows, loops=True)
    if xs:
        results = _add_loop("Scan", body, [], state + xs, count, num_scan_inputs=len(xs))
    else:
        counters = [_builder().name_of(x) for x in (np.array(count, INT64), np.array(True))]
        results = _add_loop("Loop", body, counters, state, count)
    return results[:kept], results[kept:]
