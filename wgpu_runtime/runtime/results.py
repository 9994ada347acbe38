"""The outputs of a run on their way to the host."""

import copy
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.memory.readback import Readback
from wgpu_runtime.runtime.engine import Engine
from wgpu_runtime.runtime.frame import Frame


class Results:
    """Holds the values as they are now, whatever the worker does next."""

    def __init__(self, frame: Frame, engine: Engine | None) -> None:
        self._outputs: dict[str, Any] = {}
        self._layouts: dict[str, tuple[Shape, DType]] = {}
        sources = []
        for name in frame.program.outputs:
            value = frame.whole(name)
            if value.on_host or value.view is None:
                is_array = isinstance(value.host, np.ndarray)
                self._outputs[name] = (
                    np.array(value.host, order="C") if is_array else copy.deepcopy(value.host)
                )
            else:
                self._outputs[name] = None
                self._layouts[name] = value.shape, value.dtype
                sources.append((value.view.data._place, value.view.size * value.dtype.itemsize))
        faults = engine.faults._place if engine and engine.faults else None
        self._readback = Readback(engine.pool, sources, faults) if engine else None

    def wait(self) -> dict[str, Any]:
        return self._assemble(self._readback.wait() if self._readback else [])

    async def wait_async(self) -> dict[str, Any]:
        return self._assemble(await self._readback.wait_async() if self._readback else [])

    def _assemble(self, arrived: list[Array]) -> dict[str, Any]:
        for (name, (shape, dtype)), raw in zip(self._layouts.items(), arrived, strict=True):
            self._outputs[name] = raw.view(dtype).reshape(shape)
        return self._outputs
