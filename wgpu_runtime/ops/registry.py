"""The table of GPU operators. An operator is one function."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import onnx

from wgpu_runtime.dtypes import COMPUTABLE, FLOAT64, DType, Shape
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.graph import Layer, Packing
from wgpu_runtime.ops.view import View

#: The domain of the layers that fusion makes.
FUSED = "wgpu_runtime"
#: The domain of the layers that run users' kernels.
CUSTOM = "wgpu_runtime.custom"
#: Before this, many operators had other broadcasting rules.
OLDEST_OPSET = 7


#: Given a layer and its inputs' types (None if left out or unknown), why it cannot run, or None.
Check = Callable[[Layer, Sequence[DType | None]], str | None]
#: Given a layer and the shapes of its constant inputs by position, how to pack which.
Packer = Callable[[Layer, Mapping[int, Shape]], Mapping[int, Packing]]


def only(**allowed: Collection[Any]) -> Check:
    """A check that refuses any other value of these attributes."""

    def check(layer: Layer, types: Sequence[DType | None]) -> str | None:
        for name, value in layer.attributes.items():
            if name in allowed and value not in allowed[name]:
                return f"no shader takes {name}={value!r}"
        return None

    return check


@dataclass(frozen=True, eq=False)
class Operator:
    run: Callable[..., Any]
    types: Collection[DType]
    #: It computes with float64, and so takes that only where the device has it.
    float64: bool
    host_inputs: frozenset[int]
    #: None if it takes any.
    attributes: frozenset[str] | None
    #: The shape of a result depends on data, so it cannot be planned. See `Context.read`.
    reads_back: bool
    check: Check | None
    pack: Packer | None
    takes_epilogue: bool
    #: How many inputs come before those of the epilogue.
    arity: int
    #: It reads `ctx.title`, so layers that are otherwise alike do not share a recording.
    titled: bool = True

    def refusal(self, layer: Layer, types: Sequence[DType | None]) -> str | None:
        """Why this layer has no shader, or None if it has one."""
        if layer.domain == "" and layer.opset < OLDEST_OPSET and _has_changed_since(layer):
            return f"opset {layer.opset} is older than {OLDEST_OPSET}"
        if reason := self.refused_type(types):
            return reason
        if self.attributes is not None and (unknown := layer.attributes.keys() - self.attributes):
            return f"no shader takes the attribute {min(unknown)!r}"
        return self.check(layer, types) if self.check else None

    def __call__(self, ctx: Any, /, *inputs: Any, **attributes: Any) -> Any:
        """Run it, if it takes these types. The compiler does not know all types ahead."""
        types = [x.dtype if isinstance(x, View) else None for x in inputs]
        if reason := self.refused_type(types):
            raise UnsupportedError(reason)
        if (
            self.float64
            and not ctx.target.float64
            and any(x is not None and x == FLOAT64 for x in types)
        ):
            raise UnsupportedError('the device has no float64; use backend="cpu"')
        return self.run(ctx, *inputs, **attributes)

    def refused_type(self, types: Sequence[DType | None]) -> str | None:
        for index, dtype in enumerate(types[: self.arity] if self.takes_epilogue else types):
            if dtype is not None and index not in self.host_inputs and dtype not in self.types:
                return f"no shader takes {'string' if dtype.kind == 'O' else dtype} here"
        return None


@dataclass(frozen=True, eq=False)
class Call:
    """An operator with all that it is given but its inputs."""

    #: `function(ctx, *inputs, **attributes)`, which returns one result, a list of them or None.
    function: Callable[..., Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 0
    #: For each output, whether it must be row-major.
    dense: tuple[bool, ...] = (True,)
    #: No result may be a view of an input, or of another result.
    copies_views: bool = False
    #: False if the function reads values back, or is made for one use.
    is_cached: bool = True
    title: str = ""
    #: See `Context.is_mixed`.
    is_mixed: bool = False

    def __call__(self, ctx: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        results = self.function(ctx, *inputs, **self.attributes)
        return (
            results if isinstance(results, list | tuple) else [] if results is None else [results]
        )


def _has_changed_since(layer: Layer) -> bool:
    """Whether the operator of an old opset differs from that of the oldest supported one."""
    if not onnx.defs.has(layer.op_type, OLDEST_OPSET):
        return True
    return onnx.defs.get_schema(layer.op_type, OLDEST_OPSET).since_version > layer.opset


OPERATORS: dict[tuple[str, str], Operator] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def operator(
    *op_types: str,
    domain: str = "",
    types: Collection[DType] = COMPUTABLE,
    float64: bool = False,
    host: Collection[str] = (),
    reads_back: bool = False,
    titled: bool = False,
    check: Check | None = None,
    pack: Packer | None = None,
) -> Callable[[Function], Function]:
    """Register `function(ctx, *inputs, **attributes)`, which returns a View or a list of them.

    Inputs arrive as Views, or None if left out. Those named in `host` (shapes, axes) arrive as
    NumPy arrays, and may share a name with an attribute of an older opset. A function with a
    keyword `epilogue` can have the elementwise layers after it fused in.
    """

    def register(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        named = {p.name for p in parameters if p.kind is not p.VAR_POSITIONAL}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        entry = Operator(
            run=function,
            types={*types, FLOAT64} if float64 else types,
            float64=float64,
            host_inputs=frozenset(positional.index(name) for name in host),
            attributes=None if takes_any else frozenset(named),
            reads_back=reads_back,
            check=check,
            pack=pack,
            takes_epilogue="epilogue" in named,
            arity=len(positional),
            titled=titled,
        )
        for op_type in op_types:
            assert (domain, op_type) not in OPERATORS, op_type
            OPERATORS[domain, op_type] = entry
        return function

    return register


def find_operator(layer: Layer) -> Operator | None:
    found = OPERATORS.get((layer.domain, layer.op_type))
    if found is None and (custom := as_custom(layer)):
        return _REGISTERED.get((custom.domain, custom.op_type))
    return found


#: Users' operators, under the domains that `as_custom` gives their layers.
_REGISTERED: dict[tuple[str, str], Operator] = {}
_revision = 0
_expanding: ContextVar[frozenset[tuple[str, str]]] = ContextVar("expanding", default=frozenset())


def _custom_domain(domain: str) -> str:
    return f"{CUSTOM}.{domain or 'ai.onnx'}"


def register_custom(domain: str, op_type: str, entry: Operator) -> None:
    global _revision
    _REGISTERED[_custom_domain(domain), op_type] = entry
    _revision += 1


def revision() -> int:
    """Changes whenever a compiled program may have gone stale."""
    return _revision


@contextlib.contextmanager
def expanding(domain: str, op_type: str) -> Iterator[None]:
    """Within a user's operator, its own name means the built-in one."""
    token = _expanding.set(_expanding.get() | {(domain, op_type)})
    try:
        yield
    finally:
        _expanding.reset(token)


def as_custom(layer: Layer) -> Layer | None:
    """If a user's code runs it: the layer in a domain that no pass takes for a built-in one."""
    if layer.domain.startswith(CUSTOM):
        return layer
    if (layer.domain, layer.op_type) in _expanding.get():
        return None
    domain = _custom_domain(layer.domain)
    return replace(layer, domain=domain) if (domain, layer.op_type) in _REGISTERED else None
