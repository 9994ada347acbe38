"""Moves a dispatch's operands within their buffers, which costs far less than binding it anew."""

import struct
from collections.abc import Mapping, Sequence

from wgpu_runtime.gpu.launch import Launch, Place
from wgpu_runtime.gpu.queue import Dispatch

#: In a dispatch's uniforms, the index of each operand's first element follows the grid.
_GRID_BYTES = 8


class Relocatable:
    """A launch's dispatch, in buffers that are bound whole. `numbers` says which places move."""

    def __init__(self, launch: Launch, dispatch: Dispatch, numbers: Mapping[Place, int]) -> None:
        self._moves = [
            (numbers[span.place], span.origin, operand.dtype.itemsize * operand.lanes)
            for span, operand in zip(launch.spans, launch.kernel.operands, strict=True)
        ]
        self._pack = struct.Struct(f"<{len(self._moves)}I").pack
        self._grid = dispatch.uniforms[:_GRID_BYTES]
        self._params = dispatch.uniforms[_GRID_BYTES + 4 * len(self._moves) :]
        self._before, self._after = dispatch[:2], dispatch[3:]

    def at(self, offsets: Sequence[int]) -> Dispatch:
        """With each numbered place at its offset."""
        firsts = [(offsets[n] + origin) // unit & 0xFFFFFFFF for n, origin, unit in self._moves]
        uniforms = self._grid + self._pack(*firsts) + self._params
        return Dispatch._make((*self._before, uniforms, *self._after))
