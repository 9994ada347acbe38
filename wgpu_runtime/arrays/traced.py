"""What a function gets in place of tensors while `compile` traces it, and the graph that grows."""

import contextlib
import functools
import hashlib
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from wgpu_runtime.dtypes import INT64, REAL_OF, Array, DType, Shape, as_bytes, as_pairs
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.graph import TensorInfo, Weight, info_from_onnx, onnx_type
from wgpu_runtime.memory import Device, Tensor, Watch, note_use, reshaped

#: Array functions are written in this version of ONNX's operators.
OPSET = 21

#: The host keeps one copy of a constant for all the traces that use it.
_constants: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Subgraph:
    """The body of an If, Loop or Scan, while it is traced."""

    outer: "Subgraph | None"
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    #: The tensors from around it that it uses: each with its name there, and its first name here.
    borrowed: list[tuple["Traced", str, str]] = field(default_factory=list)


@dataclass(eq=False)
class Cell:
    """Stands for a tensor's data: the value of the graph that it holds now. Reshapes share it."""

    name: str
    shape: Shape | None
    #: Where the name is defined. None is the main graph.
    graph: Subgraph | None
    #: It belongs to a tensor from outside the function.
    is_captured: bool = False


class Traced(Tensor):
    """A shape and a type, with no values. The shape is unknown where it depends on data."""

    def __init__(self, builder: "Builder", cell: Cell, dtype: DType, shape: Shape | None) -> None:
        self._builder = builder
        self._cell = cell
        self._dtype = dtype
        self._known_shape = shape
        self._name = ""

    @property
    def _shape(self) -> Shape:  # type: ignore[override]
        if self._known_shape is None:
            raise UnsupportedError(
                "The shape of this tensor depends on data, so it is not known while a function is "
                "compiled. Return the tensor, and go on with it outside the function."
            )
        return self._known_shape

    @property
    def _size(self) -> int:  # type: ignore[override]
        return math.prod(self._shape)

    @property
    def data(self) -> NoReturn:
        self._builder.check(self)
        raise InputError(
            "A tensor has no values while its function is compiled, so Python and NumPy cannot "
            "read them. Use array functions, such as where() for a branch, or move this part "
            "outside the function. A size or a slice's end must be a Python int."
        )

    @property
    def device(self) -> Device | None:
        return self._builder.device

    def shallow_reshape(self, shape: int | Iterable[int]) -> Self:
        return type(self)(self._builder, self._cell, self._dtype, reshaped(self, shape))

    def deep_copy(self) -> Self:
        cell = Cell(self._builder.name_of(self), self._known_shape, self._builder.graph)
        return type(self)(self._builder, cell, self._dtype, self._known_shape)

    def __repr__(self) -> str:
        shape = "[...]" if self._known_shape is None else list(self._known_shape)
        return f"Tensor({self._dtype}{shape}, traced)"

    __str__ = __repr__

    def _repr_html_(self) -> None:  # type: ignore[override]
        return None

    def _release(self, reason: str) -> None:
        """The plan frees it."""

    def _lives_on(self, device: Device) -> bool:
        return False


def cell_of(tensor: Traced) -> Cell:
    return tensor._cell


class Builder:
    """The nodes and weights of one trace."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        #: Of the subgraph that is being traced, if any, or else of the main graph.
        self.nodes: list[onnx.NodeProto] = []
        self.graph: Subgraph | None = None
        #: Of each random stream: the name of its input, or "" if it has none, and its state.
        self.states: dict[Any, tuple[str, Traced]] = {}
        #: The generators that were seeded in this trace, for as long as anything keeps them.
        self.seeded: weakref.WeakSet[Any] = weakref.WeakSet()
        self.weights: dict[str, Weight] = {}
        #: The weights' names, by keys under which all traces and models share their uploads.
        self.weight_names: dict[Hashable, str] = {}
        #: Of every value, since ONNX's inference knows nothing of users' operators.
        self.types: dict[str, TensorInfo] = {}
        #: The real and imaginary parts that pairs were made from, so that formulas fuse past them.
        self.parts: dict[str, tuple[str, str]] = {}
        self.opsets = {"": OPSET}
        self.captures: list[Watch] = []
        self._is_open = True
        self._taken: dict[str, int] = {}
        self._watched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._captured: dict[Tensor, Traced] = {}

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._taken[hint] += 1
            name = f"{hint}_{self._taken[hint]}"
        self._taken[name] = 0
        return name

    def value(self, name: str, dtype: DType, shape: Shape | None) -> Traced:
        if shape is not None or name not in self.types:  # Inference may know the rank.
            self.types[name] = _declaration(name, dtype, shape)
        return Traced(self, Cell(name, shape, self.graph), dtype, shape)

    def state(self, owner: Hashable, hint: str, dtype: DType) -> Traced:
        """A scalar that `owner` keeps from call to call. Its first use adds an input."""
        if owner not in self.states:
            scalar = self.value(name := self.fresh_name(hint), dtype, ())
            scalar._cell.graph, self.states[owner] = None, (name, scalar)
        return self.states[owner][1]

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[Subgraph]:
        """Nodes go into a new subgraph. Afterwards, all tensors are as they were before it."""
        graph, nodes = Subgraph(self.graph), self.nodes
        self.graph, self.nodes = graph, graph.nodes
        try:
            yield graph
        finally:
            self.graph, self.nodes = graph.outer, nodes
            for tensor, name, _ in graph.borrowed:
                cell = tensor._cell
                cell.name, cell.shape, cell.graph = name, tensor._known_shape, graph.outer

    def _borrow(self, cell: Cell, dtype: DType, graph: Subgraph | None) -> None:
        """Give it a name of its own in each subgraph down to this one, so that writes show."""
        if cell.graph is graph or cell.is_captured:
            return
        if graph is None:
            raise InputError(
                "This tensor was made in a branch or a loop's body, and exists only there. Return "
                "it from that function instead of keeping it."
            )
        self._borrow(cell, dtype, graph.outer)
        alias = self.fresh_name("outer")
        self.types[alias] = info_from_onnx(alias, onnx_type(self.types[cell.name]))
        graph.borrowed.append((Traced(self, cell, dtype, cell.shape), cell.name, alias))
        cell.name, cell.graph = alias, graph

    def constant(self, array: Array) -> Traced:
        key = array.dtype, array.shape, hashlib.sha256(as_bytes(array).data).digest()
        if key not in self.weight_names:
            name = self.weight_names[key] = self.fresh_name("constant")
            values = as_pairs(array) if array.dtype in REAL_OF else array
            frozen = self.weights[name] = _constants.setdefault(key, np.array(values, order="C"))
            frozen.flags.writeable = False
        return self.value(self.weight_names[key], array.dtype, array.shape)

    def traced(self, operand: Tensor | Array) -> Traced:
        if isinstance(operand, Traced):
            self.check(operand)
            return operand
        if not isinstance(operand, Tensor):
            return self.constant(operand)
        if operand not in self._captured:
            self.device = self.device or operand.device
            made = self._captured[operand] = self.constant(operand.numpy())
            made._cell.is_captured = True
        return self._captured[operand]

    def watch(self, tensor: Tensor) -> None:
        """The trace depends on the values that this tensor has now."""
        if id(tensor) not in self._watched:
            self.captures.append(Watch(tensor))
            self._watched[id(tensor)] = tensor

    def close(self) -> None:
        self._is_open = False
        self._captured.clear()
        # Those that are gone already were the function's own.
        self.captures = [capture for capture in self.captures if capture.tensor() is not None]

    def check(self, tensor: Traced) -> None:
        note_use(tensor)
        if tensor._builder is not self or not self._is_open:
            raise InputError(
                "This tensor was made while a function was compiled, and exists only there. "
                "Return it from that function instead of keeping it."
            )
        self._borrow(tensor._cell, tensor._dtype, self.graph)

    def name_of(self, operand: Tensor | Array) -> str:
        tensor = self.traced(operand)
        cell, shape = tensor._cell, tensor._known_shape
        if cell.shape == shape:
            return cell.name
        target = self.name_of(np.array(_in_graph(tensor.dtype, shape)[1], INT64))
        (name,) = self.add_node("Reshape", [cell.name, target], 1, "", {"allowzero": 1})
        return self.value(name, tensor.dtype, shape)._cell.name

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: int,
        domain: str,
        attributes: Mapping[str, Any],
    ) -> list[str]:
        names = [self.fresh_name(op_type.lower()) for _ in range(outputs)]
        self.nodes.append(make_node(op_type, inputs, names, domain, attributes))
        self.require(domain, opset_of(op_type, domain))
        return names

    def require(self, domain: str, version: int) -> None:
        self.opsets[domain] = max(self.opsets.get(domain, 0), version)


def _in_graph(dtype: DType, shape: Shape | None) -> tuple[DType, Shape | None]:
    """A graph holds complex numbers as pairs. See pairs.py."""
    if dtype not in REAL_OF:
        return dtype, shape
    return REAL_OF[dtype], None if shape is None else (*shape, 2)


def _declaration(name: str, dtype: DType, shape: Shape | None) -> TensorInfo:
    dtype, shape = _in_graph(dtype, shape)
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return info_from_onnx(name, helper.make_tensor_type_proto(element, shape))


def make_node(
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    domain: str,
    attributes: Mapping[str, Any],
) -> onnx.NodeProto:
    node = onnx.NodeProto(
        op_type=op_type, input=inputs, output=outputs, name=outputs[0], domain=domain
    )
    for name, value in attributes.items():
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        is_empty = isinstance(value, list | tuple) and not value
        kind = onnx.AttributeProto.INTS if is_empty else None
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return node


@functools.cache
def opset_of(op_type: str, domain: str) -> int:
    """The version in which scripts use an operator: `OPSET`, or the first that has it."""
    oldest = 1 if domain else OPSET
    if not onnx.defs.has(op_type, domain):
        return oldest
    versions = range(oldest, max(oldest, onnx.defs.onnx_opset_version()) + 1)
    return next(version for version in versions if onnx.defs.has(op_type, version, domain))
