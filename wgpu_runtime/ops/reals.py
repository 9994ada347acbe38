"""For operators that compute in float32 or in float64, as their inputs ask.

Their templates import shaders/common/real.wgsl.
"""

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.ops.context import Context

REALS = FLOATS | {FLOAT64}
#: The one refusal that a device with float64 overrules. It is for the `check` of an operator that
#: moves float64 on any device, and computes with it only for some attributes.
NO_FLOAT64 = "the device has no float64"


def real_type(*dtypes: DType) -> DType:
    """The type in which values of these types are computed."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def require_float64(ctx: Context, *dtypes: DType) -> None:
    """For where a check gives `NO_FLOAT64`, since types can be unknown when it is asked."""
    if FLOAT64 in dtypes and not ctx.target.float64:
        raise UnsupportedError(f'{NO_FLOAT64}; use backend="cpu"')
