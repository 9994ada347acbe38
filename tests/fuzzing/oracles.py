"""The other runtimes. They run in a child of their own, since a malformed model can crash them."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from ml_dtypes import float8_e4m3fn
from onnx.reference import ReferenceEvaluator

onnxruntime.set_default_logger_severity(4)
_MAX_RESULT_BYTES = 64 << 20
#: What ONNX Runtime says when the gap is its own, and the model may be valid.
_GAPS = (
    "NOT_IMPLEMENTED",
    "is under development",
    "only *guarantees* support",
    "Unsupported model IR version",
    "does not support double",
    ":FlexAttention(-1) is not a registered",
    "training:",
    "Numpy_type",
    "No corresponding Numpy type",
    "can't be converted to MLDataType",
)
_TOO_LARGE = ("bad_alloc", "Failed to allocate", "MemoryError", "SafeInt", "overflow")


class NoAnswer(NamedTuple):
    #: "invalid", "gap", "too large" or "crash".
    why: str
    message: str


def runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        pairs = zip(session.run(None, feed), session.get_outputs(), strict=True)
        # It hands this type to Python as bytes.
        return _bounded(
            [x.view(float8_e4m3fn) if y.type == "tensor(float8e4m3fn)" else x for x, y in pairs]
        )
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        if any(sign in message for sign in _TOO_LARGE):
            return NoAnswer("too large", message)
        return NoAnswer("gap" if any(sign in message for sign in _GAPS) else "invalid", message)


def reference(model, feed):
    """It checks little itself, so it gets only what ONNX's own checks pass."""
    try:
        proto = onnx.ModelProto.FromString(model)
        inferred = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            results = ReferenceEvaluator(inferred).run(None, feed)
            return _bounded(list(map(_as_declared, results, inferred.graph.output)))
    except MemoryError as error:
        return NoAnswer("too large", str(error))
    except Exception as error:
        return NoAnswer("invalid", f"{type(error).__name__}: {error}")


def _as_declared(result, declared):
    """The reference lets NumPy promote some results."""
    element = declared.type.tensor_type.elem_type
    if not element:
        return np.asarray(result) if isinstance(result, np.generic) else result
    return np.asarray(result).astype(onnx.helper.tensor_dtype_to_np_dtype(element))


def _bounded(results):
    if sum(getattr(result, "nbytes", 0) for result in results) > _MAX_RESULT_BYTES:
        return NoAnswer("too large", "its results")
    return results
