"""Users' own ONNX operators."""

import functools
import inspect
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import numpy as np
from cachetools import LRUCache

from wgpu_runtime.callers import place
from wgpu_runtime.compiler import Options, compile_program, run_inline
from wgpu_runtime.dtypes import STORABLE, stand_in
from wgpu_runtime.errors import Error, InputError, ModelError
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.graph import Model
from wgpu_runtime.jit import compile
from wgpu_runtime.memory import Tensor
from wgpu_runtime.ops import CONTROLS, Context, View, registry
from wgpu_runtime.pytrees import key_of

__all__ = ["register_op"]

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_TRACES = 64
#: The loader and the planner handle these themselves, so they cannot be replaced.
_FIXED = frozenset({*CONTROLS, "Constant", "Identity", "Shape", "Size"})


@overload
def register_op(
    op_type: str,
    function: Function,
    *,
    domain: str = "",
    host: Collection[str] = (),
    replace_builtin: bool = False,
) -> Function: ...


@overload
def register_op(
    op_type: str, *, domain: str = "", host: Collection[str] = (), replace_builtin: bool = False
) -> Callable[[Function], Function]: ...


def register_op(
    op_type: str,
    function: Any = None,
    *,
    domain: str = "",
    host: Collection[str] = (),
    replace_builtin: bool = False,
) -> Any:
    """Run a model's `op_type` nodes as `function(*inputs, **attributes)`. Also a decorator.

    The function is written with array functions and kernels, returns a tensor or a tuple of them,
    and is traced as by `compile`. The inputs named in `host` arrive as NumPy arrays. Registering
    again replaces it, for the workers that are made from then on.
    """
    if not isinstance(op_type, str) or not op_type or not isinstance(domain, str):
        raise InputError(
            'register_op takes the names first: @register_op("Swish", domain="com.example").'
        )
    domain = "" if domain == "ai.onnx" else domain
    name = f"{domain}.{op_type}".lstrip(".")
    if domain.startswith(registry.FUSED) or name in _FIXED:
        raise InputError(f"{name} belongs to the runtime. Choose another name or domain.")
    if (domain, op_type) in registry.OPERATORS and not replace_builtin:
        raise InputError(f"{name} is built in. To use your own, pass replace_builtin=True.")

    def register(function: Function) -> Function:
        traced = _TracedOperator((domain, op_type), function)
        entry = registry.Operator(
            run=traced.run,
            types=STORABLE,
            float64=False,
            host_inputs=traced.positions_of([host] if isinstance(host, str) else host),
            attributes=None,
            reads_back=False,
            check=None,
            pack=None,
            takes_epilogue=False,
            arity=0,
        )
        with LOCK:
            registry.register_custom(domain, op_type, entry)
        return function

    return register if function is None else register(function)


class _TracedOperator:
    def __init__(self, key: tuple[str, str], function: Callable[..., Any]) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(
                f"register_op takes a Python function, not {type(function).__name__}."
            ) from None
        self._key = key
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._models: LRUCache[Hashable, Model] = LRUCache(_MAX_TRACES)

    def positions_of(self, names: Collection[str]) -> frozenset[int]:
        parameters = self._signature.parameters.values()
        inputs = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for name in names:
            if name not in inputs:
                raise InputError(
                    f"host names {name!r}, but the inputs of {self._name} are {inputs}. Name some "
                    "of those."
                )
        return frozenset(map(inputs.index, names))

    def run(self, ctx: Context, /, *inputs: Any, **attributes: Any) -> list[View]:
        key = key_of((inputs, attributes, ctx.output_count), _spec)
        with self._explained(ctx, inputs), registry.expanding(*self._key):
            with LOCK:
                model = self._models.get(key)
            if model is None:
                model = self._trace(inputs, attributes, ctx.output_count)
                with LOCK:
                    self._models[key] = model
            options = Options(True, False, True, "float32", ctx.target.float64)
            outputs = [output.name for output in model.outputs[: ctx.output_count]]
            views = (x for x in inputs if isinstance(x, View))
            given = {info.name: view for info, view in zip(model.inputs, views, strict=True)}
            return run_inline(ctx, compile_program(model, outputs, options), given)

    def _trace(self, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int) -> Model:
        try:
            self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ModelError(
                f"The node has {len(inputs)} inputs and the attributes {list(attributes)}, which "
                f"do not fit {self._name}{self._signature}: {error}."
            ) from None

        def body(function: Callable[..., Any], *tensors: Tensor) -> Sequence[Tensor]:
            rest = iter(tensors)
            arguments = (next(rest) if isinstance(x, View) else _copied(x) for x in inputs)
            result = function(*arguments, **attributes)
            results = result if isinstance(result, list | tuple) else (result,)
            if len(results) < count or not all(map(_is_array, results[:count])):
                kinds = ", ".join(type(x).__name__ for x in results)
                raise InputError(
                    f"It returned ({kinds}). Return one tensor for each of the node's {count} "
                    "outputs."
                )
            return tuple(results[:count])

        shapes = [stand_in(x.shape, x.dtype) for x in inputs if isinstance(x, View)]
        # Bound in this way, the function is in sight of the search for side effects.
        bound: Any = functools.partial(body, self._function)
        bound.__name__ = self._name
        model = compile(bound).model_for(*shapes)
        if len(model.inputs) > len(shapes):
            raise InputError('It draws from a generator. Use op("RandomUniformLike", x) instead.')
        return model

    @contextmanager
    def _explained(self, ctx: Context, inputs: Sequence[Any]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code is code]
            where = f" at {place(code.co_filename, lines[-1])}" if code and lines else ""
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs if x is not None)
            is_ours = isinstance(error, Error)
            cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
            raise (type(error) if is_ours else Error)(
                f"In {ctx.title}, with inputs {given}, the function {self._name} failed{where}.\n"
                + cause
            ) from error


def _copied(value: Any) -> Any:
    """The function may change what it is given, and the array may be a model's weight."""
    return None if value is None else np.array(value)


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic)


def _spec(value: object) -> Hashable | None:
    """A trace depends on a device input's type and shape alone."""
    return (value.dtype, value.shape) if isinstance(value, View) else None
