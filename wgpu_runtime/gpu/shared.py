"""Buffers that a user holds too, and may destroy or map at any time.

wgpu finds that out only at submit, where it aborts. So work on them is checked and submitted
within one hold of the lock, and never waits in a batch.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import wgpu

from wgpu_runtime.errors import InputError, TensorDisposedError
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.launch import Launch, Place
from wgpu_runtime.gpu.lifetime import hold_lock_during
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.queue import Command, Copy, _buffers_of
from wgpu_runtime.gpu.target import VECTOR_BYTES
from wgpu_runtime.sizes import round_up

if TYPE_CHECKING:
    from wgpu_runtime.gpu.gpu import Gpu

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


class SharedRange:
    """The claim of some tensor data on a part of a shared buffer. The rest is not ours to touch."""

    label: object = None

    def __init__(self, gpu: "Gpu", handle: Any, offset: int, nbytes: int) -> None:
        self._gpu = gpu
        self.offset = offset
        self.nbytes = nbytes
        with LOCK:
            gpu.check_alive()
            self.buffer = gpu.shared.enter(handle)

    def give_back(self, keep: bool = True) -> None:
        with LOCK:
            if self._gpu.shared.leave(self.buffer) and not self._gpu.lifetime.disposed:
                self._gpu.pipelines.forget(self.buffer)

    def overlaps(self, other: "SharedRange") -> bool:
        start, end = other.offset, other.offset + other.nbytes
        meets = start < self.offset + self.nbytes and self.offset < end
        return other is not self and other.buffer is self.buffer and meets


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
        buffers = (buffer for command in commands for buffer in _buffers_of(command))
        return {buffer for buffer in buffers if isinstance(buffer, SharedBuffer)}


class _StandIn(NamedTuple):
    buffer: Buffer
    offset: int = 0


@contextlib.contextmanager
def stand_ins(gpu: "Gpu", launch: Launch) -> Iterator[Launch]:
    """The launch, with copies in place of the ranges that a kernel cannot work on directly.

    Kernels read and write whole, aligned vectors, and take two operands to be the same or apart.
    """
    ranges = {span.place for span in launch.spans if isinstance(span.place, SharedRange)}
    operands = zip(launch.kernel.operands, launch.spans, strict=False)
    written = {span.place for operand, span in operands if operand.written}
    copies: dict[Place, _StandIn] = {}
    try:
        for part in ranges:
            gpu.check_alive()
            part.buffer.check()
            is_ragged = part.offset % VECTOR_BYTES or part.nbytes % VECTOR_BYTES or not part.nbytes
            if is_ragged or (part in written and any(map(part.overlaps, ranges))):
                padded = round_up(max(part.nbytes, 1), VECTOR_BYTES)
                copy = copies[part] = _StandIn(gpu.create_buffer(padded, mappable=False))
                gpu.push([Copy(part.buffer, part.offset, copy.buffer, 0, part.nbytes)])
        spans = (span._replace(place=copies.get(span.place, span.place)) for span in launch.spans)
        yield launch._replace(spans=tuple(spans))
        for part in ranges & written & copies.keys():
            gpu.push([Copy(copies[part].buffer, 0, part.buffer, part.offset, part.nbytes)])
    finally:
        for copy in copies.values():
            gpu.destroy_buffer(copy.buffer)
