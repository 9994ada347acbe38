"""Reads the arrays of other libraries."""

from typing import Any

import numpy as np

from wgpu_runtime.dtypes import BFLOAT16
from wgpu_runtime.errors import Error, InputError


def from_other_library(value: Any) -> Any:
    """An array, if `value` offers `__array__` or `__dlpack__`; anything else as it is."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic) or not (
        hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    ):
        return value
    try:
        if any(base.__module__ == "torch" for base in kind.__mro__):
            # PyTorch exports neither a tensor that tracks gradients nor bfloat16.
            value = value.detach()
            if str(value.dtype) == "torch.bfloat16":
                return np.asarray(value.float()).astype(BFLOAT16)
        return np.asarray(value) if hasattr(kind, "__array__") else np.from_dlpack(value)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(
            f"The {kind.__name__} cannot be read ({error}). Move it to the CPU, and give it a type "
            "that NumPy has."
        ) from error
