"""Where pixels come from and go to: Pillow, arrays and textures. Pixels are always NHWC."""

import math
import sys
from typing import Any

import numpy as np

from wgpu_runtime.arrays.arguments import ints
from wgpu_runtime.arrays.manipulation import reshape, sliced
from wgpu_runtime.arrays.primitives import apply, as_operand, is_tracing, place
from wgpu_runtime.dtypes import FLOAT32, UINT8, Array
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import Texture, is_texture
from wgpu_runtime.memory import (
    Device,
    Tensor,
    allocate,
    allocation_of,
    device_over,
    gpu_of,
    pool_of,
    tensor_over,
)

#: What so many channels mean, where nothing else says. L is grey.
CHANNELS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read_pixels(image: Any, device: Device | None) -> tuple[Tensor, str]:
    """A batch on the device, for reading only, and its channels."""
    if is_texture(image):
        texture = Texture(image, written=False)
        return _from_texture(texture, device), texture_channels(texture)
    if isinstance(image, list | tuple) and image and all(map(_is_pillow, image)):
        image = _stacked(image)
    pixels = as_operand(_as_array(image) if _is_pillow(image) else _not_a_path(image))
    shape = pixels.shape
    batched = {2: (1, *shape, 1), 3: (1, *shape), 4: shape}.get(len(shape))
    if batched is None or batched[3] not in CHANNELS or not math.prod(batched[1:]):
        raise InputError(
            f"The image has the shape {shape}, but it must be (height, width), or (height, width, "
            "channels) with 1 to 4 channels, or a batch of those. Put the channels last."
        )
    if isinstance(pixels, np.ndarray) and pixels.dtype == np.float64:
        pixels = pixels.astype(FLOAT32)
    return reshape(place(pixels, device), batched), CHANNELS[batched[3]]


def _not_a_path(image: Any) -> Any:
    if isinstance(image, str | bytes) or hasattr(image, "__fspath__"):
        raise InputError("An image is needed, not a file. Open it with PIL.Image.open(path).")
    return image


def _is_pillow(image: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(image, module.Image)


def _as_array(image: Any) -> Array:
    """Other modes are decoded by Pillow, which knows their palettes and colour spaces."""
    try:
        if image.mode == "I":  # Older Pillows open 16-bit files so.
            values = np.asarray(image)
            if not np.array_equal(values, narrow := values.astype(np.uint16)):
                raise ValueError("it has values that 16 bits do not hold")
            return narrow
        if image.mode.startswith("I;16") or image.mode == "F":
            return np.asarray(image)
        is_grey = image.mode in ("1", "L", "LA", "La")
        mode = ("L" if is_grey else "RGB") + "A" * image.has_transparency_data
        return np.asarray(image if image.mode == mode else image.convert(mode))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Pillow cannot read this {image.mode} image: {error}. Check the file, or convert it."
        ) from error


def _stacked(images: Any) -> Array:
    arrays = [np.atleast_3d(_as_array(image)) for image in images]
    if len({(array.shape, array.dtype) for array in arrays}) > 1:
        raise InputError(
            "The images of a list must have one size and mode. Call from_image on each, and "
            "concat the results."
        )
    return np.stack(arrays)


def texture_channels(texture: Texture) -> str:
    return "L" if texture.channels == "R" else texture.channels


def _device_of(texture: Texture, device: Device | None) -> Device:
    if is_tracing():
        raise UnsupportedError(
            "A compiled function cannot read or write a texture. Do that outside it, and pass or "
            "return the tensor."
        )
    return device_over(texture.owner, device, "The texture")


def _from_texture(texture: Texture, device: Device | None) -> Tensor:
    device = _device_of(texture, device)
    nbytes = math.prod(texture.shape) * texture.dtype.itemsize
    memory = allocate(pool_of(device), nbytes, "A texture's copy")
    texture.copy(gpu_of(device), memory.range)
    rows = tensor_over(memory, texture.dtype, texture.shape)
    return rows if texture.width == texture.shape[2] else sliced(rows, {2: range(texture.width)})


def write_texture(pixels: Tensor, texture: Texture) -> None:
    device = _device_of(texture, None if is_tracing() else pixels.device)
    rows = apply("Pad", pixels, ints([0, texture.shape[2] - texture.width]), None, ints([2]))
    memory = allocation_of(rows)
    assert memory is not None
    texture.copy(gpu_of(device), memory.range)


def as_pillow(pixels: Tensor) -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError(
            'A PIL image needs Pillow: install "wgpu-runtime[images]", or pass into="array".'
        ) from error
    count, _, _, channels = pixels.shape
    assert pixels.dtype == UINT8
    if count != 1:
        raise InputError(
            f"A PIL image holds one picture, and the tensor has {count}. Pass tensor[i], or "
            'into="array".'
        )
    array = pixels.numpy()[0]
    return Image.fromarray(array[..., 0] if channels == 1 else array)
