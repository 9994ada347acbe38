"""For operators that compute in float32 or in float64, as their inputs ask.

Their templates import shaders/common/real.wgsl.
"""

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.ops.context import Context

REALS = FLOATS | {FLOAT64}
#: The refusal that does not apply on a device with float64. A `check` returns it if its operator
#: moves float64 on any device, but computes with it for some attributes.
NO_FLOAT64 = "the device has no float64"


def real_type(*dtypes: DType) -> DType:
    """The type in which values of these types are computed."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def require_float64(ctx: Context, *dtypes: DType) -> None:
    """The run-time form of `NO_FLOAT64`, for types that were unknown at compile time."""
    if FLOAT64 in dtypes and not ctx.target.float64:
        raise UnsupportedError(f'{NO_FLOAT64}; use backend="cpu"')
