"""`quantize`: the same model with smaller weights."""

from dataclasses import replace
from typing import Literal

from wgpu_runtime.compiler.quantization.compression import WeightCompressor, names_read
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Model, check_model, embed_weights, load, model_data, raise_opset


def quantize(model: Model, dtype: Literal["float16", "int8", "int4"]) -> Model:
    """A new model whose MatMul, Gemm, Conv and embedding weights are stored as `dtype`.

    Inputs, outputs and arithmetic keep their types, and no sample data is needed. The result is
    plain ONNX, and its weights stay narrow on the device.
    """
    check_model(model)
    data = model_data(model)
    if not isinstance(dtype, str) or dtype not in ("float16", "int8", "int4"):
        raise InputError(
            f'Weights cannot be quantised to {dtype!r}. Pass "float16", "int8" or "int4".'
        )
    proto, compressor = data.without_weights(), WeightCompressor(data, dtype)
    compressor.rewrite(proto.graph)
    read = {*data.outputs, *names_read(proto.graph.node)}
    weights = {name: data.weights.array(name) for name in data.weights.specs if name in read}
    weights.update(compressor.weights)
    proto = raise_opset(proto, weights, compressor.opset)
    embed_weights(proto, weights)
    return Model(replace(model_data(load(proto)), name=f"{data.name} as {dtype}"))
