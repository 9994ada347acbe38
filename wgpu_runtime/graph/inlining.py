"""Replaces each call of a model's local functions by the function's nodes.

The inliners of onnx and onnx-ir set no bound on their result, which can be exponential in the size
of the file.
"""

import graphlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx

from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.graph.functions import resolve_attributes
from wgpu_runtime.graph.nodes import (
    defined_names,
    nested_nodes,
    rename_shadows,
    rename_values,
    subgraphs,
)
from wgpu_runtime.graph.validation import check_nesting, check_node_count
from wgpu_runtime.limits import MAX_CALL_DEPTH, MAX_PROTO_BYTES

_Key = tuple[str, str, str]


class _Cost(NamedTuple):
    """The size of some nodes once their calls are inlined."""

    nodes: int
    nbytes: int
    call_depth: int


def inline_functions(
    model: onnx.ModelProto, functions: Sequence[onnx.FunctionProto], name: str
) -> None:
    """Inline `functions` into `model` in place, and add the opsets that only they import."""
    inliner = _Inliner(model, functions, f"{name}, once its functions are inlined,")
    inliner.check_cost()
    inliner.inline(model.graph, 0)


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _callee(node: onnx.NodeProto) -> _Key:
    return _domain(node.domain), node.op_type, node.overload


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    return (inner for outer in nodes for inner in nested_nodes(outer))


class _Inliner:
    def __init__(
        self, model: onnx.ModelProto, functions: Sequence[onnx.FunctionProto], label: str
    ) -> None:
        self._model = model
        self._label = label
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        graphs = [g for node in _all_nodes(model.graph.node) for g in subgraphs(node)]
        self._taken = {name for graph in (model.graph, *graphs) for name in defined_names(graph)}
        self._taken.update(name for node in _all_nodes(model.graph.node) for name in node.input)
        self._serials = itertools.count(1)
        self._nodes = self._nbytes = 0

    def check_cost(self) -> None:
        """Check the inlined size without inlining: a small file can expand beyond any memory."""
        calls: dict[_Key, list[_Key]] = {}
        pending = self._calls(self._model.graph.node)
        while pending:
            if (key := pending.pop()) not in calls:
                calls[key] = self._calls(self._functions[key].node)
                pending += calls[key]
        try:
            order = list(graphlib.TopologicalSorter(calls).static_order())
        except graphlib.CycleError as error:
            raise ModelError(
                f"The function {error.args[1][0][1]!r} calls itself, directly or through others, "
                "which ONNX forbids. Export the model again."
            ) from None
        costs: dict[_Key, _Cost] = {}
        for key in order:
            costs[key] = self._cost(self._functions[key].node, costs)
            self._import_opsets(self._functions[key])
        self._check(self._cost(self._model.graph.node, costs))

    def _calls(self, nodes: Iterable[onnx.NodeProto]) -> list[_Key]:
        return [key for key in map(_callee, _all_nodes(nodes)) if key in self._functions]

    def _cost(self, nodes: Sequence[onnx.NodeProto], known: dict[_Key, _Cost]) -> _Cost:
        called = [known[key] for key in self._calls(nodes)]
        return _Cost(
            sum(1 for _ in _all_nodes(nodes)) + sum(each.nodes for each in called),
            sum(node.ByteSize() for node in nodes) + sum(each.nbytes for each in called),
            max((each.call_depth + 1 for each in called), default=0),
        )

    def _check(self, cost: _Cost) -> None:
        check_node_count(cost.nodes, self._label)
        if cost.call_depth > MAX_CALL_DEPTH:
            raise UnsupportedError(
                f"{self._label} has gone through {cost.call_depth:,} nested calls, and the limit "
                f"is {MAX_CALL_DEPTH}. Export it with fewer levels of functions."
            )
        if cost.nbytes > MAX_PROTO_BYTES:
            raise UnsupportedError(
                f"{self._label} has {cost.nbytes:,} bytes of nodes, and the limit is "
                f"{MAX_PROTO_BYTES:,}. Pass large constants to the functions as inputs."
            )

    def _import_opsets(self, function: onnx.FunctionProto) -> None:
        own = {_domain(entry.domain): entry.version for entry in function.opset_import}
        for domain in sorted(own.keys() - self._opsets.keys()):
            self._opsets[domain] = own[domain]
            self._model.opset_import.add(domain=domain, version=own[domain])
        for domain, op_type, _ in set(map(_callee, _all_nodes(function.node))):
            versions = [own[domain], self._opsets[domain]] if domain in own else []
            if len({_since_version(op_type, version, domain) for version in versions}) > 1:
                raise UnsupportedError(
                    f"The function {function.name!r} uses opset {versions[0]} and its model "
                    f"{versions[1]}, between which {op_type} changed. Export both with one opset."
                )

    def inline(self, graph: onnx.GraphProto, nesting: int) -> None:
        check_nesting(nesting, self._label)
        stack = [(node, 0) for node in reversed(onnx.GraphProto(node=graph.node).node)]
        del graph.node[:]
        while stack:
            node, call_depth = stack.pop()
            if function := self._functions.get(_callee(node)):
                body = self._body(node, function)
                # A forwarded subgraph attribute can be copied many times, and `check_cost` saw it
                # once.
                self._nodes += sum(1 for _ in _all_nodes(body))
                self._nbytes += sum(each.ByteSize() for each in body)
                self._check(_Cost(self._nodes, self._nbytes, call_depth + 1))
                stack += [(each, call_depth + 1) for each in reversed(body)]
            else:
                for inner in subgraphs(node):
                    self.inline(inner, nesting + 1)
                graph.node.add().CopyFrom(node)

    def _body(self, call: onnx.NodeProto, function: onnx.FunctionProto) -> list[onnx.NodeProto]:
        """The function's nodes for this call, with fresh names and the call's attributes."""
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(
                f"The node {call.name!r} has more inputs or outputs than the function "
                f"{function.name!r} that it calls. Export the model again."
            )
        check_nesting(_nesting(call), self._label)
        serial = next(self._serials)
        names = dict(itertools.zip_longest(function.input, call.input, fillvalue=""))
        repeated = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in names:
                repeated.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual

        def rename(name: str) -> str:
            if name not in names:
                names[name] = f"{name}__{serial}"
                while names[name] in self._taken:
                    names[name] += "'"
            return names[name]

        attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
        nodes, formals = list(onnx.GraphProto(node=function.node).node), set(function.input)
        for node in nodes:
            node.name = node.name and f"{node.name}__{serial}"
            rename_shadows(node, formals)
            rename_values(node, rename)
            resolve_attributes(node, attributes)
        return nodes + repeated


def _nesting(node: onnx.NodeProto) -> int:
    depth, graphs = 0, list(subgraphs(node))
    while graphs:
        depth += 1
        graphs = [inner for graph in graphs for each in graph.node for inner in subgraphs(each)]
    return depth


def _since_version(op_type: str, opset: int, domain: str) -> int | None:
    is_known = 0 < opset < 1 << 31 and onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain).since_version if is_known else None
