"""Turns the objects of PyTorch and onnx-ir into a ModelProto, through their own exporters."""

import contextlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError, ModelError
from wgpu_runtime.memory import Tensor

if TYPE_CHECKING:
    import onnx_ir
    import torch

    Exportable: TypeAlias = (
        torch.nn.Module | torch.export.ExportedProgram | torch.onnx.ONNXProgram | onnx_ir.Model
    )


#: By the name of the exception that stopped an export.
_REMEDIES = {
    "ModuleNotFoundError": "Install what is missing. The exporter needs: pip install onnxscript",
    "GuardOnDataDependentSymNode": (
        "Python cannot branch or loop on a tensor's values in an export. Use torch.where or "
        "torch.cond there."
    ),
    "DispatchError": (
        "Write that step with other operators, or call torch.onnx.export with a "
        "custom_translation_table and load its result."
    ),
}
_USUAL_REMEDY = (
    "Check that module(*example_inputs) runs, and that dynamic_shapes has an entry for each input. "
    "torch.export.draft_export(module, example_inputs) lists what cannot be traced."
)


def exported(source: Any, examples: Any, dynamic_shapes: Any) -> tuple[Any, str | None]:
    """A ModelProto and what to call it. A source of any other kind comes back as it is."""
    title = type(source).__name__
    if _is_a(source, "torch.nn", "Module"):
        if examples is None:
            raise InputError(
                f"PyTorch exports {title} by running it, so it needs inputs. Call "
                "load(module, example_inputs=(x,))."
            )
        with _in_eval_mode(source):
            source = _export(source, *_arguments(source, examples), dynamic_shapes)
    elif examples is not None or dynamic_shapes is not None:
        raise InputError(
            f"example_inputs and dynamic_shapes are for a torch.nn.Module, not for {title}. Leave "
            "them out, or wrap a function in a module."
        )
    elif _is_a(source, "torch.export", "ExportedProgram"):
        source = _export(source, (), {}, None)
    if _is_a(source, "torch.onnx", "ONNXProgram"):
        source = source.model
    return (_serialized(source), title) if _is_a(source, "onnx_ir", "Model") else (source, None)


def _is_a(value: object, module: str, name: str) -> bool:
    """It imports nothing: whoever holds such an object has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@contextlib.contextmanager
def _in_eval_mode(module: "torch.nn.Module") -> Iterator[None]:
    modes = {inner: inner.training for inner in module.modules()}
    if module.training:
        warn(
            f"{type(module).__name__} is in training mode, but is exported as after eval(): "
            "without dropout, and with the norms' running statistics. Call its eval() first."
        )
        module.eval()
    try:
        yield
    finally:
        for inner, mode in modes.items():
            inner.training = mode


def _arguments(module: "torch.nn.Module", examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and named, with a copy of each tensor: the exporter merges inputs that are one."""
    import torch
    from torch.utils._pytree import tree_map

    def copied(x: Any) -> Any:
        if isinstance(x, np.ndarray | Tensor):
            return torch.from_numpy(np.array(x))
        return x.detach().clone() if isinstance(x, torch.Tensor) else x

    if isinstance(examples, Mapping):
        # In the order of `forward`, so that the model takes positional inputs as the module does.
        order = inspect.signature(module.forward).parameters
        kwargs = {name: examples[name] for name in order if name in examples} | dict(examples)
        return (), tree_map(copied, kwargs)
    args = tuple(examples) if isinstance(examples, tuple | list) else (examples,)
    return tree_map(copied, args), {}


def _export(
    source: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> "torch.onnx.ONNXProgram":
    import torch

    try:
        program = torch.onnx.export(
            source, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, dynamo=True, verbose=False
        )
    except Exception as error:
        # The exporter wraps the cause in pages of advice for its own developers.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        kind, summary = type(cause).__name__, str(cause).strip().partition("\n\n")[0]
        raise ModelError(
            f"PyTorch could not export {type(source).__name__}. {kind}: {summary}\n"
            + _REMEDIES.get(kind, _USUAL_REMEDY)
        ) from error
    if changed := program.exported_program.graph_signature.buffers_to_mutate.values():
        warn(
            f"{type(source).__name__} changes its buffers ({', '.join(changed)}), but each run of "
            "the model starts from their present values. Make them inputs and outputs of forward, "
            "and pass those to Worker as state."
        )
    _name_outputs(program)
    return program


def _name_outputs(program: "torch.onnx.ONNXProgram") -> None:
    """After the keys of a returned dict of tensors. The exporter names them after operators."""
    import onnx_ir

    graph, tree = program.model.graph, program.exported_program.call_spec.out_spec
    is_flat = tree.num_nodes - 1 == tree.num_leaves == len(graph.outputs)
    if is_flat and issubclass(tree.type, dict) and tree.type is not defaultdict:
        taken = onnx_ir.convenience.create_value_mapping(graph)
        for key, output in zip(tree.context, graph.outputs, strict=True):
            if isinstance(key, str) and key and key not in taken:
                output.name = key


def _serialized(model: "onnx_ir.Model") -> onnx.ModelProto:
    import onnx_ir

    try:
        proto = onnx_ir.to_proto(model)
        for tensor in proto.graph.initializer:
            if tensor.data_location == tensor.EXTERNAL:  # A ModelProto has no folder to find it in.
                values = np.asarray(model.graph.initializers[tensor.name].const_value)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    except (onnx_ir.serde.SerdeError, OSError, ValueError) as error:
        raise ModelError(
            f"The onnx_ir.Model cannot be read: {error}. Check that onnx_ir.save can write it."
        ) from error
    return proto
