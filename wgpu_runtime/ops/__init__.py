"""Operators, a folder for each family. Importing a module registers its operators."""

import importlib
import pkgutil

from wgpu_runtime.ops import registry
from wgpu_runtime.ops.context import FAULT_WORD, RUN_COUNTER, Context, Part
from wgpu_runtime.ops.control.runner import CONTROLS, Body, Control, Runner
from wgpu_runtime.ops.conv.convolution import is_depthwise
from wgpu_runtime.ops.cutting.demand import (
    CUT_RULES,
    Box,
    Demand,
    cropped,
    hull,
    shape_of,
    slices,
    within,
)
from wgpu_runtime.ops.cutting.lookups import is_lookup, on_picked_rows
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, MAX_EPILOGUE_OPERANDS
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    Argument,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Parameter,
    Scalar,
    compile_formula,
)
from wgpu_runtime.ops.elementwise.kernel import (
    COPY_INTO,
    MAX_FORMULA_INPUTS,
    THREADS,
    copy,
    copy_into,
    dense,
    evaluate,
    evaluate_into,
    fill,
)
from wgpu_runtime.ops.elementwise.operators import FUSIBLE
from wgpu_runtime.ops.epilogues import WITH_EPILOGUE
from wgpu_runtime.ops.host.evaluator import HostOperator
from wgpu_runtime.ops.index.addresses import out_of_range
from wgpu_runtime.ops.index.movement import distinct_axes
from wgpu_runtime.ops.linalg.gemm import multiply_by_weights
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.quantization.encoding import Encoding
from wgpu_runtime.ops.quantization.linear import named_type
from wgpu_runtime.ops.quantization.quantized_weight import QuantizedWeight
from wgpu_runtime.ops.quantization.rules import CODE_BITS, code_range
from wgpu_runtime.ops.reals import NO_FLOAT64, REALS, real_type
from wgpu_runtime.ops.refusals import refusal
from wgpu_runtime.ops.registry import (
    CUSTOM,
    FUSED,
    OPERATORS,
    Call,
    as_custom,
    find_operator,
    operator,
    revision,
)
from wgpu_runtime.ops.siblings import MAX_SIBLINGS, SIBLINGS
from wgpu_runtime.ops.value import Value
from wgpu_runtime.ops.view import (
    Memory,
    Packed,
    TensorSpec,
    View,
    broadcast_shapes,
    dense_spec,
    dense_strides,
    normalize_axis,
)

#: It imports all of onnx.reference, which waits until a layer needs the host.
_LAZY = {f"{__name__}.host.corrections"}

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if _module.name not in _LAZY:
        importlib.import_module(_module.name)
