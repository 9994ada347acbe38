"""The ONNX graph: reading, checking and holding it."""

from wgpu_runtime.graph.bodies import SUBGRAPH_ATTRIBUTES, body_input_types
from wgpu_runtime.graph.constant import Constant, Slicer
from wgpu_runtime.graph.contrib_inference import LINALG
from wgpu_runtime.graph.functions import function_body
from wgpu_runtime.graph.inference import SMALL_ELEMENTS, infer_types
from wgpu_runtime.graph.layer import (
    Dimension,
    Layer,
    TensorInfo,
    captures_of,
    format_shape,
    guess_shape,
    info_from_array,
    info_from_onnx,
    is_optional_type,
    is_tensor_type,
    node_of,
    onnx_type,
    operator_name,
    reads_of,
    renamed_info,
)
from wgpu_runtime.graph.literals import constant_value, is_constant
from wgpu_runtime.graph.loader import assemble, load, overriding, redeclared
from wgpu_runtime.graph.model import Model, ModelData, check_model, model_data, settled
from wgpu_runtime.graph.nodes import (
    body_node_name,
    body_prefix,
    named_nodes,
    nested_nodes,
    rename_shadows,
    rename_values,
    sort_layers,
    subgraphs,
    to_layers,
)
from wgpu_runtime.graph.source import HUB_PREFIX, ModelSource, Origin, download
from wgpu_runtime.graph.streaming import (
    Packing,
    concatenated,
    has_rows_of,
    interleaved,
    packed,
    pieces_of,
    rows_of,
    sliced,
    spans,
)
from wgpu_runtime.graph.weights import HostWeights, Weight, read_tensor, values_of
from wgpu_runtime.graph.writing import CHANGES_OF_MEANING, embed_weights, raise_opset
