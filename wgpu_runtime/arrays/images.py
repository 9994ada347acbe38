"""Pictures to tensors and back. All the work on pixels is done by operators, on the device."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from wgpu_runtime.arrays.arguments import ints, is_real
from wgpu_runtime.arrays.creation import astype
from wgpu_runtime.arrays.elementwise import clip, where
from wgpu_runtime.arrays.manipulation import permuted, reshape, sliced
from wgpu_runtime.arrays.pixels import (
    CHANNELS,
    as_pillow,
    read_pixels,
    texture_channels,
    write_texture,
)
from wgpu_runtime.arrays.primitives import (
    apply,
    array_function,
    as_operand,
    device_of,
    is_tracing,
    place,
)
from wgpu_runtime.dtypes import BOOL, FLOAT32, INTEGERS, UINT8, Array, DType, storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Texture, is_texture
from wgpu_runtime.memory import Device, Tensor, device_over

__all__ = ["from_image", "to_image"]

Size: TypeAlias = int | Sequence[int] | None
PerChannel: TypeAlias = float | Sequence[float] | Array

_ORDERS = ("RGB", "BGR", "RGBA", "BGRA", "L", "LA", "RG")
_LAYOUTS = ("NCHW", "NHWC")
#: Pillow's filters, in the attributes of Resize.
_FILTERS: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "bicubic": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
}
#: ITU-R BT.601, like Pillow and OpenCV.
_LUMA = {"R": 0.299, "G": 0.587, "B": 0.114}
_WHITE = {UINT8: 255, np.dtype(np.uint16): 65535}


@array_function
def from_image(
    image: Any,
    size: Size = None,
    *,
    crop: Size = None,
    resample: str = "bilinear",
    channels: str = "RGB",
    layout: str = "NCHW",
    scale: float | None = None,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    dtype: npt.DTypeLike = np.float32,
    device: Device | None = None,
) -> Tensor:
    """A batch of `(pixel * scale - mean) / std`, by default from 0 to 1.

    `image` is a PIL image or a list of them, a wgpu texture, or an array or Tensor with its
    channels last. `size` is (height, width), or the length of the shorter side. `crop` then takes
    that much of the centre.
    """
    _check_choices(channels, layout, resample)
    if not is_real(wanted := storable(dtype)):
        raise InputError(f"dtype is {wanted}, but it must be a floating-point type")
    pixels, present = read_pixels(image, device)
    if pixels.dtype not in _WHITE and pixels.dtype != BOOL and not is_real(pixels.dtype):
        raise InputError(
            f"The image holds {pixels.dtype}, which has no usual white. Convert it to uint8, "
            "uint16 or float32 with astype."
        )
    white = _WHITE.get(pixels.dtype, 1)
    scales, means, stds = _normalization(1 / white if scale is None else scale, mean, std, channels)
    x = pixels if pixels.dtype in _WHITE else astype(pixels, FLOAT32, copy=False)
    x = _cropped(_resized(x, size, resample), crop)
    x = _with_channels(x, present, channels, white)
    factors, offsets = scales / stds, -means / stds
    if layout == "NCHW":
        x, factors, offsets = (
            permuted(x, (0, 3, 1, 2)),
            factors[:, None, None],
            offsets[:, None, None],
        )
    return astype(_affine(x, factors, offsets), wanted, copy=False)


@array_function
def to_image(
    tensor: Any,
    size: Size = None,
    *,
    into: Any = "pil",
    resample: str = "bilinear",
    channels: str | None = None,
    layout: str = "NCHW",
    scale: float | None = None,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
) -> Any:
    """The way back from `from_image` with the same options, rounded and clamped to bytes.

    `into` is "pil", "array" or "tensor" (uint8, channels last), or a wgpu texture, which is filled
    and returned. `channels` are those of the tensor, whose batch and channel axes may be missing.
    """
    texture = Texture(into, written=True) if is_texture(into) else None
    if not (texture or (isinstance(into, str) and into in ("pil", "array", "tensor"))):
        raise InputError(f'into is {into!r}, but it must be "pil", "array", "tensor" or a texture')
    _check_choices("L" if channels is None else channels, layout, resample)
    given = as_operand(tensor)
    needs_home = texture and not is_tracing() and device_of([given]) is None
    home = device_over(texture.owner, None, "The texture") if texture and needs_home else None
    x, present = _as_pixels(place(given, home), channels, layout)
    wanted = texture_channels(texture) if texture else CHANNELS[len(present)]
    wanted = "RGB" if present == "RG" and not texture else wanted
    dtype = texture.dtype if texture else UINT8
    white = _WHITE.get(dtype, 1)
    if scale is None:
        scale = (
            255 if x.dtype in INTEGERS and x.dtype not in _WHITE else _WHITE.get(x.dtype, 1)
        ) / white
    scales, means, stds = _normalization(scale, mean, std, present)
    x = _affine(x, stds / scales, means / scales)
    if texture:
        size = _size_for(texture, x, size)
    x = _as_stored(_with_channels(_resized(x, size, resample), present, wanted, white), dtype)
    if texture:
        write_texture(x, texture)
        return into
    if into == "pil":
        return as_pillow(x)
    x = reshape(x, {2: x.shape[1:3], 3: x.shape[1:], 4: x.shape}[len(given.shape)])
    return x.numpy() if into == "array" else x


def _check_choices(channels: str, layout: str, resample: str) -> None:
    for name, value, choices in [
        ("channels", channels, _ORDERS),
        ("layout", layout, _LAYOUTS),
        ("resample", resample, tuple(_FILTERS)),
    ]:
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{name} is {value!r}, but it must be one of {', '.join(choices)}")


def _normalization(scale: Any, mean: Any, std: Any, channels: str) -> list[Array]:
    """The three, each with a value for every channel."""
    found = []
    for name, value in {"scale": scale, "mean": mean, "std": std}.items():
        try:
            values = np.broadcast_to(np.asarray(value, np.float64).ravel(), len(channels))
        except (TypeError, ValueError):
            values = np.array([math.nan])
        if not np.isfinite(values).all() or (name != "mean" and not values.all()):
            raise InputError(
                f"{name} is {value!r}, but it must be a number{'' if name == 'mean' else ' but 0'}"
                f", or one for each channel of {channels}"
            )
        found.append(values)
    return found


def _affine(x: Tensor, factors: Array, offsets: Array) -> Tensor:
    """Always a new tensor."""
    x = apply("Mul", astype(x, FLOAT32, copy=False), factors.astype(FLOAT32))
    return apply("Add", x, offsets.astype(FLOAT32)) if offsets.any() else x


def _sides(size: Any, name: str) -> list[int]:
    sides = list(size) if np.iterable(size) else [size]
    if len(sides) != 1 + np.iterable(size) or not all(
        isinstance(side, int | np.integer) and side > 0 for side in sides
    ):
        raise InputError(f"{name} is {size!r}, but it must be a length or (height, width), over 0")
    return [int(side) for side in sides]


def _resized(x: Tensor, size: Size, resample: str) -> Tensor:
    if size is None:
        return x
    count, height, width, depth = x.shape
    sides = _sides(size, "size")
    if len(sides) == 1:
        # Rounded down, like torchvision and transformers.
        sides = [side * sides[0] // min(height, width) for side in (height, width)]
    if sides == [height, width]:
        return x
    if not count:
        return place(np.empty((0, *sides, depth), x.dtype), x.device)
    return apply("Resize", x, None, None, ints([count, *sides, depth]), **_FILTERS[resample])


def _cropped(x: Tensor, crop: Size) -> Tensor:
    if crop is None:
        return x
    parts = {}
    for axis, side in zip((1, 2), _sides(crop, "crop") * 2, strict=False):
        if side > x.shape[axis]:
            raise InputError(
                f"crop is {crop!r}, but the image is only {x.shape[1]} high and {x.shape[2]} wide "
                "by then; pass a larger size"
            )
        start = (x.shape[axis] - side) // 2
        parts[axis] = range(start, start + side)
    return sliced(x, parts)


def _with_channels(x: Tensor, present: str, wanted: str, white: int) -> Tensor:
    """Grey stands for each colour, a missing colour is black, and a missing alpha is opaque."""
    if "L" in wanted and "L" not in present:
        weights = np.array([_LUMA.get(name, 0) for name in present if name != "A"], FLOAT32)
        x = astype(x, FLOAT32, copy=False)
        colours = sliced(x, {3: range(len(weights))}) if "A" in present else x
        grey = apply("ReduceSum", apply("Mul", colours, weights), ints([3]))
        if "A" in present and "A" in wanted:
            x, present = apply("Concat", grey, sliced(x, {3: range(3, 4)}), axis=3), "LA"
        else:
            x, present = grey, "L"
    sources = "".join("L" if "L" in present and name != "A" else name for name in wanted)
    for name in sources:
        if name not in present:
            value = np.array(white if name == "A" else 0, x.dtype)
            x, present = apply("Pad", x, ints([0, 1]), value, ints([3])), present + name
    return (
        x if sources == present else apply("Gather", x, ints(map(present.index, sources)), axis=3)
    )


def _as_pixels(x: Tensor, channels: str | None, layout: str) -> tuple[Tensor, str]:
    shape = x.shape
    if len(shape) == 2:
        x = reshape(x, (1, *shape, 1))
    elif len(shape) in (3, 4):
        x = reshape(x, (1, *shape)[-4:])
    depth = x.shape[1 if layout == "NCHW" and len(shape) > 2 else 3] if len(x.shape) == 4 else 0
    if depth not in CHANNELS or (channels and len(channels) != depth) or 0 in shape[-3:]:
        raise InputError(
            f"The tensor has the shape {shape}, which in the layout {layout} is no picture with "
            f"{f'the channels {channels}' if channels else '1 to 4 channels'}. Check layout= and "
            "channels=."
        )
    is_planar = layout == "NCHW" and len(shape) > 2
    return permuted(x, (0, 2, 3, 1)) if is_planar else x, channels or CHANNELS[depth]


def _size_for(texture: Texture, x: Tensor, size: Size) -> tuple[int, int]:
    if size is not None:
        raise InputError("a texture has its own size, so leave size out")
    if x.shape[0] != texture.layers:
        raise InputError(
            f"the tensor has {x.shape[0]} pictures, and the texture has room for {texture.layers}"
        )
    return texture.height, texture.width


def _as_stored(x: Tensor, dtype: DType) -> Tensor:
    if dtype == UINT8:
        x = where(x > 0, apply("Round", clip(x, max=255)), 0)  # NaN is black.
    return astype(x, dtype, copy=False)
