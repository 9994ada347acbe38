"""The standard `onnx.backend` interface: pass this module to `onnx.backend.test.BackendTest`.

The device "CPU" says where the arrays are, not where the work is done: models run on the default
device. Keyword arguments go to `Worker`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

import wgpu_runtime.custom  # noqa: F401 (a saved model may have Kernel nodes)
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.graph import Model, load
from wgpu_runtime.memory import Device
from wgpu_runtime.runtime import Worker

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

#: The test runner passes a case's tolerances to `prepare` too.
_NOT_OPTIONS = ("rtol", "atol")


class _Prepared(base.BackendRep):
    def __init__(self, model: Model, worker: Worker) -> None:
        self._model = model
        self.worker = worker

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict or one array. Outputs also index by name."""
        names = self._model.inputs
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InputError(
                    f"{len(values)} inputs were given, but the model takes {len(names)}: "
                    f"{', '.join(names)}. Pass them in that order, or as a dict."
                )
            inputs = dict(zip(names, values, strict=True))
        results = self.worker.run({name: _plain(value) for name, value in inputs.items()})
        outputs = [info.name for info in self._model.outputs]
        return base.namedtupledict("Outputs", outputs)(*(results[name] for name in outputs))


def _plain(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str | Device = "CPU", **kwargs: Any) -> _Prepared:
    """Compile a model. `device` may also be a `wgpu_runtime.Device`."""
    options = {name: value for name, value in kwargs.items() if name not in _NOT_OPTIONS}
    if isinstance(device, Device):
        options["device"] = device
    elif not supports_device(device):
        raise UnsupportedError(
            f'There is no device {device!r}. Pass "CPU", which runs on the default WebGPU device, '
            "or a wgpu_runtime.Device."
        )
    loaded = load(model)
    return _Prepared(loaded, Worker(loaded, **options))


def is_compatible(model: onnx.ModelProto, device: str | Device = "CPU", **kwargs: Any) -> bool:
    try:
        prepare(model, device, **kwargs).worker.dispose()
    except UnsupportedError:
        return False
    return True


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str | Device = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    prepared = prepare(model, device, **kwargs)
    with prepared.worker:
        return prepared.run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str | Device = "CPU",
    outputs_info: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, in the opset `opset_version` or else the newest."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(names, inputs, strict=False)) if len(inputs) == len(names) else {}
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"The node takes {', '.join(missing)}. Pass one value for each input.")
    values = {name: _plain(inputs[name]) for name in names}
    declared = [helper.make_value_info(name, _type_of(value)) for name, value in values.items()]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    versions = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
    if node.domain == onnx.defs.ONNX_ML_DOMAIN:
        versions[node.domain] = onnx.defs.onnx_ml_opset_version()
    versions[node.domain] = kwargs.pop("opset_version", versions[node.domain])
    model = helper.make_model(
        helper.make_graph([node], "node", declared, results),
        opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
    )
    return run_model(model, values, device, **kwargs)


def _type_of(value: Any) -> onnx.TypeProto:
    """A list is a sequence, and None an empty optional."""
    if value is None:
        return helper.make_optional_type_proto(onnx.TypeProto())
    if isinstance(value, list):
        element = _type_of(value[0]) if value else onnx.TypeProto()
        element.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(element)
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
