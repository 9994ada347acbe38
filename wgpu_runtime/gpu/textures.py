"""Copies between users' textures and buffers. As for their buffers, each is submitted at once."""

from typing import Any

import numpy as np
import wgpu

from wgpu_runtime.errors import DeviceError, InputError, TensorDisposedError
from wgpu_runtime.gpu.buffer import Range
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.lifetime import hold_lock_during
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.sizes import round_up

_ROW_BYTES = 256
#: The element type and the channels, in their order in memory.
_FORMATS = {
    **{
        f"{channels.lower()}{suffix}": (dtype, channels)
        for channels in ("R", "RG", "RGBA")
        for suffix, dtype in (("8unorm", "u1"), ("16float", "f2"), ("32float", "f4"))
    },
    "rgba8unorm-srgb": ("u1", "RGBA"),
    "bgra8unorm": ("u1", "BGRA"),
    "bgra8unorm-srgb": ("u1", "BGRA"),
}


def is_texture(value: object) -> bool:
    return isinstance(value, wgpu.GPUTexture)


class Texture:
    """The first mip level of a 2D texture, whose layers are a batch."""

    def __init__(self, handle: Any, written: bool) -> None:
        if handle.format not in _FORMATS:
            raise InputError(
                f"The texture has the format {handle.format}. Use one of {', '.join(_FORMATS)}."
            )
        if handle.dimension != "2d" or handle.sample_count != 1:
            raise InputError(
                f"The texture is {handle.dimension} with a sample count of {handle.sample_count}. "
                "Use a 2d texture with one sample, such as the resolve target of a render pass."
            )
        usage = "COPY_DST" if written else "COPY_SRC"
        if not handle.usage & wgpu.TextureUsage[usage]:
            raise InputError(f"The texture lacks the usage {usage}. Create it with that too.")
        self._handle = handle
        self._written = written
        self.owner = handle._device
        element, self.channels = _FORMATS[handle.format]
        self.dtype = np.dtype(element)
        self.width, self.height, self.layers = handle.size
        pixel_bytes = len(self.channels) * self.dtype.itemsize
        self._row_bytes = round_up(self.width * pixel_bytes, _ROW_BYTES)
        #: In a buffer, its rows are padded.
        self.shape = self.layers, self.height, self._row_bytes // pixel_bytes, len(self.channels)

    def copy(self, gpu: Gpu, place: Range) -> None:
        """To or from pixels of `shape`, in a buffer of ours."""
        handle = self._handle
        rows = {"bytes_per_row": self._row_bytes, "rows_per_image": self.height}
        pixels = {"buffer": place.buffer.handle, "offset": place.offset, **rows}
        with LOCK:
            hold_lock_during(handle, "destroy")
            gpu.flush()
            try:
                handle.create_view()  # A copy from a destroyed texture would fail only at submit.
            except wgpu.GPUError as error:
                gpu.check_alive()
                raise TensorDisposedError("The texture was destroyed. Make a new one.") from error
            try:
                encoder = gpu.handle.create_command_encoder()
                if self._written:
                    encoder.copy_buffer_to_texture(pixels, {"texture": handle}, handle.size)
                else:
                    encoder.copy_texture_to_buffer({"texture": handle}, pixels, handle.size)
                encoded = encoder.finish()
            except wgpu.GPUError as error:
                gpu.check_alive()
                raise DeviceError(f"The device refused to copy the texture: {error}") from error
            gpu.handle.queue.submit([encoded])
