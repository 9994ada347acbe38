"""Pack and Unpack: small codes, laid end to end in words."""

import math
from typing import NamedTuple

from wgpu_runtime.dtypes import UINT8, UINT32, Array, DType
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import THREADS, reshape
from wgpu_runtime.ops.quantization.linear import named_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis
from wgpu_runtime.sizes import ceil_div


class _Digits(NamedTuple):
    """A packing: every `group` codes are the digits of one number in base `radix`."""

    radix: int
    group: int

    @classmethod
    def of(cls, bits: int | None, radix: int | None, group: int | None) -> "_Digits":
        if bits is not None and radix is None and group is None and 1 <= bits <= 8:
            return cls(1 << bits, 1)
        is_grouped = bits is None and radix and group and 2 <= radix <= 256 and 0 < group < 64
        if radix and group and is_grouped and radix**group < 1 << 63:
            return cls(radix, group)
        raise InputError("it needs bits from 1 to 8, or a radix and group_size that fit 63 bits")

    @property
    def width(self) -> int:
        return int(self.radix**self.group - 1).bit_length()

    def words(self, count: int, dtype: DType) -> int:
        bits = ceil_div(count, self.group) * self.width
        if bits >= 1 << 31:
            raise UnsupportedError("a row of 256 MiB or more is too long; pack shorter rows")
        return ceil_div(bits, 8 * dtype.itemsize)


@operator("Pack", types={UINT8})
def pack(
    ctx: Context,
    x: View,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 0,
) -> View:
    digits, dtype = _Digits.of(bits, radix, group_size), named_type(output_type, UINT8)
    if dtype not in (UINT8, UINT32):
        raise InputError(f"its output_type must be uint8 or uint32, and is {dtype}")
    axis = normalize_axis(axis, x.ndim)
    return _recode(ctx, x, axis, digits.words(x.shape[axis], dtype), dtype, digits, packs=True)


@operator("Unpack", types={UINT8, UINT32}, host=["count"])
def unpack(
    ctx: Context,
    x: View,
    count: Array | int,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> View:
    digits, axis = _Digits.of(bits, radix, group_size), normalize_axis(axis, x.ndim)
    length = count if isinstance(count, int) else int(count.item()) if count.size == 1 else -1
    if length < 0 or digits.words(length, x.dtype) != x.shape[axis]:
        raise InputError(f"{x.shape[axis]} words do not hold exactly {count} codes")
    return _recode(ctx, x, axis, length, UINT8, digits, packs=False)


def _recode(
    ctx: Context, x: View, axis: int, length: int, dtype: DType, digits: _Digits, packs: bool
) -> View:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    out = ctx.empty((*before, length, *after), dtype)
    if not out.size:
        return out
    source, target = (
        reshape(ctx, view, (math.prod(before), view.shape[axis], math.prod(after)))
        for view in (x, out)
    )
    mask = (1 << digits.width) - 1
    params: dict[str, Param] = {
        "count": out.size,
        "shape": target.shape,
        "length": x.shape[axis],
        "x_strides": source.strides,
        "y_strides": target.strides,
        "width": digits.width,
        "mask": (mask, mask >> 32),
        **digits._asdict(),
    }
    groups = ceil_div(out.size, THREADS)
    ctx.dispatch("quantization/pack", groups, {"x": source}, {"y": target}, params, packs=packs)
    return out
