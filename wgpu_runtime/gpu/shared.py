"""Buffers that a user holds too, and may destroy or map at any time.

wgpu finds that out only at submit, where it aborts. So work on them is checked and submitted
within one hold of the lock, and never waits in a batch.
"""

from collections.abc import Iterable
from typing import Any

import wgpu

from wgpu_runtime.errors import InputError, TensorDisposedError
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.lifetime import hold_lock_during
from wgpu_runtime.gpu.queue import Command

_NEEDED_USAGE = ("STORAGE", "COPY_SRC", "COPY_DST")
#: Of a buffer that we hand to a renderer.
RENDER_USAGE = "|".join([*_NEEDED_USAGE, "VERTEX", "INDEX", "UNIFORM", "INDIRECT"])
_MAP_USAGE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.MAP_WRITE


def owner_of_buffer(handle: Any) -> Any:
    """The wgpu device of a buffer that can hold tensors."""
    if not isinstance(handle, wgpu.GPUBuffer):
        raise InputError(
            f"A wgpu.GPUBuffer is needed, not {type(handle).__name__}. To upload values, call "
            "wgpu_runtime.tensor(array)."
        )
    if missing := [name for name in _NEEDED_USAGE if not handle.usage & wgpu.BufferUsage[name]]:
        raise InputError(
            f"The buffer lacks the usage {' and '.join(missing)}. Create it with at least "
            f'usage="{"|".join(_NEEDED_USAGE)}".'
        )
    return handle._device


class SharedBuffer(Buffer):
    __slots__ = ("_layout", "ranges")

    def __init__(self, handle: Any, layout: Any) -> None:
        super().__init__(handle, handle.size // 4 * 4, mappable=False)
        self._layout = layout
        #: How many tensor data are in it.
        self.ranges = 0

    def check(self) -> None:
        """Call it under the lock."""
        handle = self.handle
        title = f"The wgpu buffer {handle.label!r}" if handle.label else "The wgpu buffer"
        # A refused request to map leaves the state pending for good.
        if handle.map_state == "mapped" or (
            handle.map_state == "pending" and handle.usage & _MAP_USAGE
        ):
            raise InputError(f"{title} is mapped, so the device cannot use it. Unmap it first.")
        # Only a new bind group tells. Cached ones and copies are encoded without complaint.
        entry = {"binding": 0, "resource": {"buffer": handle, "offset": 0, "size": 4}}
        try:
            handle._device.create_bind_group(layout=self._layout, entries=[entry])
        except wgpu.GPUError as error:
            raise TensorDisposedError(
                f"{title} was destroyed, and the tensors in it with it. To keep values beyond "
                "that, deep_copy() the tensor first."
            ) from error


class SharedBuffers:
    """One `Buffer` for each wgpu buffer, however many tensors are in it. Call under the lock."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._layout: Any = None
        self.in_use: dict[int, SharedBuffer] = {}

    def enter(self, handle: Any) -> SharedBuffer:
        if self._layout is None:
            entry = {"binding": 0, "visibility": "COMPUTE", "buffer": {"type": "storage"}}
            self._layout = self._device.create_bind_group_layout(entries=[entry])
        hold_lock_during(handle, "destroy", "map_async")
        buffer = self.in_use.get(id(handle)) or SharedBuffer(handle, self._layout)
        buffer.check()
        buffer.ranges += 1
        self.in_use[id(handle)] = buffer
        return buffer

    def leave(self, buffer: SharedBuffer) -> bool:
        """Whether that was the last of its tensors."""
        buffer.ranges -= 1
        if not buffer.ranges:
            del self.in_use[id(buffer.handle)]
        return not buffer.ranges

    def among(self, commands: Iterable[Command]) -> set[SharedBuffer]:
        buffers = (buffer for command in commands for buffer in command.buffers)
        return {buffer for buffer in buffers if isinstance(buffer, SharedBuffer)}
