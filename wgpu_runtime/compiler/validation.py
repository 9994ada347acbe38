"""Validates a layer's inputs and attributes against its operator's schema, at compile time.

ONNX's type lists grow with each opset, and files often run ahead of them. So a type is refused only
if no opset allows its kind, such as an integer for Sigmoid, or a float for an index.
"""

import functools
import inspect
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.dtypes import DType
from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.graph import Layer, node_of, onnx_type, operator_name
from wgpu_runtime.ops import OPERATORS

_REAL, _INTEGER, _BOOL = "floating-point numbers", "integers", "booleans"
_KINDS = {
    **dict.fromkeys(("float", "double", "bfloat"), _REAL),
    **dict.fromkeys(("int", "uint"), _INTEGER),
    "bool": _BOOL,
    "complex": "complex numbers",
    **dict.fromkeys(("string", "object"), "strings"),
    **dict.fromkeys(("seq", "sequence"), "a sequence"),
    "optional": "an optional",
    "map": "a map",
}
_Option, _Type = onnx.defs.OpSchema.FormalParameterOption, onnx.defs.OpSchema.AttrType
_ATTRIBUTE_TYPES = {
    _Type.INT: int,
    _Type.FLOAT: float,
    _Type.STRING: str,
    _Type.GRAPH: onnx.GraphProto,
    **dict.fromkeys((_Type.INTS, _Type.FLOATS, _Type.STRINGS), tuple),
}
_TYPE_CODES = ("to", "dtype", "output_datatype", "output_dtype")
_REDUCTIONS = ("none", "sum", "mean")
#: Boolean attributes. Runtimes disagree on what a value other than 0 and 1 means.
_FLAGS = """
align_corners allowzero antialias ceil_mode center_point_box channels_last count_include_pad
detect_negative detect_positive do_rotary exclude_outside exclusive fmod input_forget interleaved
inverse is_causal keepdims largest layout new_axis noop_with_empty_axes
onesided periodic reverse rotary_interleaved saturate select_last_index sorted storage_order
training_mode unidirectional upper
"""
#: Attributes exempt from `_MAX_SIZE`: plain values, or bounds that get clamped.
_UNBOUNDED = """
end ends ignore_index k left_window_size local_window_size pool_int64s right_window_size seed start
starts
"""
_FLAG_NAMES, _UNBOUNDED_NAMES = frozenset(_FLAGS.split()), frozenset(_UNBOUNDED.split())
#: Kernels add and multiply sizes in 32 bits, and onnx.reference loops over counts.
_MAX_SIZE = 1 << 30

#: The input types of contrib operators, a letter for each input. `r`, `i` and `b` are any real,
#: integer or boolean, and `.` is anything. Inputs marked `T` share a real type, and those marked
#: `P`, or `Q`, share an integer type.
_LETTERS = {"r": _REAL, "T": _REAL, "i": _INTEGER, "P": _INTEGER, "Q": _INTEGER, "b": _BOOL}
_CONTRIB_INPUTS = {
    "Attention": "TTTiTTi",
    "BiasGelu": "TT",
    "CausalConvWithState": "TTTT",
    "DequantizeLinear": ".r.",
    "DynamicQuantizeMatMul": "rQrQr",
    "EmbedLayerNormalization": "iiTTTTTii",
    "FastGelu": "TT",
    "GatedRMSNorm": "TTT",
    "GatherBlockQuantized": ".ir.",
    "GroupQueryAttention": "TTT..iirrirr..rr",
    "LinearAttention": "TTTrTT",
    "MatMulIntegerToFloat": "PQTTPQT",
    "MatMulNBits": "TiT.iT",
    "MoE": "TTTTTTTT",
    "MRotaryEmbedding": "TiTT",
    "MultiHeadAttention": "TTTTiTTT",
    "QGemm": "PrPQrQiri",
    "QLinearConcat": "rQ",
    "QLinearWhere": "bQrQQrQrQ",
    "QMoE": "TT..T..T..T...T",
    "QuantizeLinear": "rr.",
    "RotaryEmbedding": "TiTT",
    "SkipLayerNormalization": "TTrrr",
    "SkipSimplifiedLayerNormalization": "TTrr",
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), "QrQQrQrQ"),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), "QrQrQ"),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), "QrQrQ"),
}
#: Quantised operators that forward their attributes to a standard one.
_WRAPPERS = {
    f"QLinear{name}": name for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
}


class _Formal(NamedTuple):
    """The constraints on one input of an operator."""

    is_required: bool
    #: The allowed kinds of type, or None for any.
    kinds: frozenset[str] | None
    #: The inputs of one group have one type.
    group: str | None


class _OpSignature(NamedTuple):
    inputs: tuple[_Formal, ...]
    #: The last input repeats.
    is_variadic: bool
    attributes: Mapping[str, Any]
    required_attributes: frozenset[str]
    #: Whether an unlisted attribute is an error. If not, it sends the layer to the host.
    is_closed: bool = False


def check_layer(graph: Graph, layer: Layer) -> None:
    signature = _signature(layer.domain, layer.op_type, layer.opset)
    if signature is None:
        return
    for problem in (*_of_attributes(signature, layer), *_of_inputs(signature, graph, layer)):
        raise ModelError(
            f"The node {layer.name!r} ({operator_name(layer)}) is not valid ONNX: {problem}. "
            "Export the model again."
        )
    if layer.domain != "ai.onnx.ml":
        _check_sizes(layer)


def _check_sizes(layer: Layer) -> None:
    for name in layer.attributes.keys() - _UNBOUNDED_NAMES:
        value = layer.attributes[name]
        for number in value if isinstance(value, tuple) else (value,):
            if isinstance(number, int) and abs(number) > _MAX_SIZE:
                raise UnsupportedError(
                    f"The attribute {name!r} of the node {layer.name!r} ({operator_name(layer)}) "
                    f"holds {number:,}, and the limit is {_MAX_SIZE:,}. Use a smaller value."
                )


def _of_attributes(signature: _OpSignature, layer: Layer) -> Iterator[str]:
    for name in sorted(signature.required_attributes - layer.attributes.keys()):
        yield f"it lacks the attribute {name!r}"
    for name, value in layer.attributes.items():
        wanted = signature.attributes.get(name)
        if wanted is None and signature.is_closed:
            yield f"it has the unknown attribute {name!r}"
        elif wanted and not isinstance(value, wanted):
            yield f"its attribute {name!r} must be of the type {wanted.__name__}"
        elif wanted is int and name in _TYPE_CODES and not _is_type_code(name, value):
            yield f"its attribute {name!r} is {value}, which is no element type"
        elif wanted is int and name in _FLAG_NAMES and value not in (0, 1):
            yield f"its attribute {name!r} is {value}, and must be 0 or 1"
        elif name == "reduction" and layer.op_type.endswith("Loss") and value not in _REDUCTIONS:
            yield f"its attribute {name!r} is {value!r}, and must be one of {_REDUCTIONS}"
        elif name == "num_outputs" and (node := node_of(layer)) and value != len(node.output):
            yield f"its attribute {name!r} is {value}, and it has {len(node.output)}"


def _is_type_code(name: str, code: int) -> bool:
    return code in onnx.helper.get_all_tensor_dtypes() or (name, code) == ("output_dtype", 0)


def _of_inputs(signature: _OpSignature, graph: Graph, layer: Layer) -> Iterator[str]:
    formals, count = signature.inputs, len(layer.inputs)
    if count > len(formals) and not signature.is_variadic:
        yield f"it has {count} inputs, and takes at most {len(formals)}"
    formals += formals[-1:] * (count - len(formals))
    groups: dict[str, tuple[str, DType]] = {}
    for index, formal in enumerate(formals):
        name = layer.inputs[index] if index < count else ""
        if not name:
            if formal.is_required:
                yield f"its input {index} is missing"
            continue
        dtype = graph.dtype(name)
        if dtype is not None:
            kind = _kind(dtype.name)
        else:
            kind = None if graph.is_tensor(name) else _kind(str(_container(graph, name)))
        if kind and formal.kinds is not None and kind not in formal.kinds:
            wanted = " or ".join(sorted(formal.kinds))
            yield f"its input {name!r} is {kind if dtype is None else dtype}, and it takes {wanted}"
        if dtype is not None and formal.group:
            other, like = groups.setdefault(formal.group, (name, dtype))
            if like != dtype:
                yield f"its inputs {other!r} and {name!r} differ in type: {like} and {dtype}"


def _container(graph: Graph, name: str) -> str | None:
    return onnx_type(graph.types[name]).WhichOneof("value")


@functools.cache
def _kind(type_name: str) -> str | None:
    """The kind of a type, such as "integers", from NumPy's or ONNX's name for it."""
    bare = type_name.removeprefix("tensor(")
    return next((kind for start, kind in _KINDS.items() if bare.startswith(start)), None)


@functools.lru_cache(maxsize=4096)
def _signature(domain: str, op_type: str, opset: int) -> _OpSignature | None:
    versions = _schemas().get((domain, op_type))
    if versions:
        # In an opset older than the operator, its first schema applies.
        earlier = [schema for schema in versions if schema.since_version <= opset]
        found = _from_schema(earlier[-1] if earlier else versions[0], versions)
        return found._replace(is_closed=not earlier)
    is_contrib = domain in ("", "com.microsoft") and (domain, op_type) in OPERATORS
    return _from_function(op_type, OPERATORS[domain, op_type].run) if is_contrib else None


@functools.cache
def _schemas() -> dict[tuple[str, str], list[onnx.defs.OpSchema]]:
    found: dict[tuple[str, str], list[onnx.defs.OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def _from_schema(schema: onnx.defs.OpSchema, versions: list[onnx.defs.OpSchema]) -> _OpSignature:
    formals = []
    for index, formal in enumerate(schema.inputs):
        namesakes = [x for each in versions for x in each.inputs if x.name == formal.name]
        kinds = frozenset(filter(None, (_kind(name) for x in namesakes for name in x.types)))
        is_required = formal.option == _Option.Single or (
            formal.option == _Option.Variadic and index < schema.min_input and formal.is_homogeneous
        )
        formals.append(
            _Formal(is_required, kinds, formal.type_str if formal.is_homogeneous else None)
        )
    attributes = schema.attributes
    return _OpSignature(
        tuple(formals),
        schema.max_input > len(formals),
        {name: _ATTRIBUTE_TYPES.get(x.type, object) for name, x in attributes.items()},
        frozenset(name for name, x in attributes.items() if x.required),
    )


def _from_function(op_type: str, function: Any) -> _OpSignature:
    """The signature of an operator that has no schema, read from its Python function."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    required = [_is_required(p) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    letters = _CONTRIB_INPUTS.get(op_type, "").ljust(len(required), ".")
    formals = [
        _Formal(
            is_required,
            frozenset({_LETTERS[letter]}) if letter in _LETTERS else None,
            letter if letter.isupper() else None,
        )
        for is_required, letter in zip(required, letters, strict=False)
    ]
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    attributes = {p.name: _attribute_type(p.annotation) for p in keywords}
    needed = frozenset(p.name for p in keywords if p.default is p.empty)
    if op_type in _WRAPPERS:
        inner = _signature("", _WRAPPERS[op_type], onnx.defs.onnx_opset_version())
        assert inner is not None
        attributes, needed = {**inner.attributes, **attributes}, inner.required_attributes
    variadic = [p for p in parameters if p.kind is p.VAR_POSITIONAL]
    formals += [_Formal(_is_required(p), None, None) for p in variadic]
    return _OpSignature(tuple(formals), bool(variadic), attributes, needed, op_type in _WRAPPERS)


def _is_required(parameter: inspect.Parameter) -> bool:
    takes_none = type(None) in typing.get_args(parameter.annotation)
    return parameter.default is parameter.empty and not takes_none


def _attribute_type(annotation: Any) -> Any:
    """The type that a file may give. NoneType for attributes that only the passes may set."""
    options = (annotation, *typing.get_args(annotation))
    if typing.get_origin(annotation) is Sequence:
        return tuple
    return next((kind for kind in (int, float, str) if kind in options), type(None))
