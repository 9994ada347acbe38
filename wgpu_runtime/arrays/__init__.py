"""The array functions, and pictures as tensors."""

from wgpu_runtime.arrays.arguments import as_integer, is_number
from wgpu_runtime.arrays.creation import astype
from wgpu_runtime.arrays.indexing import read_part, write_part
from wgpu_runtime.arrays.manipulation import sliced
from wgpu_runtime.arrays.namespace import *
from wgpu_runtime.arrays.numpy_names import refuse_name
from wgpu_runtime.arrays.operations import update
from wgpu_runtime.arrays.pairs import apply_to_parts, from_pairs, pairs_of, place_complex
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply_many,
    array_function,
    as_operand,
    assign,
    current_builder,
    device_of,
    is_tracing,
    place,
    replayer_for,
    value_of,
)
from wgpu_runtime.arrays.random import STREAMS, Stream
from wgpu_runtime.arrays.shape_inference import layout_of
from wgpu_runtime.arrays.subscripts import getitem, setitem
from wgpu_runtime.arrays.traced import OPSET, Builder, Cell, Traced, cell_of, make_node
