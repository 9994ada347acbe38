"""Runs operators at once on users' tensors, outside any model."""

import math
import secrets
import weakref
from typing import Self

import numpy as np

from wgpu_runtime.dtypes import UINT32, Array, DType, Shape
from wgpu_runtime.gpu.launch import Launch
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.queue import Clear
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.pool import Pool
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import Formula, Input
from wgpu_runtime.ops.elementwise.kernel import copy, evaluate_into
from wgpu_runtime.ops.view import View

#: The fault words of finished work. Nothing writes to them again, so results can share them.
_settled_words: weakref.WeakSet[BufferTensorData] = weakref.WeakSet()


class EagerContext(Context):
    """Scratch goes back to the pool when the last view of it is dropped."""

    opset = 21
    output_count = 1
    prefers_dense = True

    def __init__(self, device: Device, pool: Pool, title: str) -> None:
        self.target = device._gpu.target
        self.title = title
        self._device = device
        self._pool = pool
        self._word: BufferTensorData | None = None

    @classmethod
    def beside(cls, data: BufferTensorData, title: str) -> Self:
        return cls(data._device, data._pool, title)

    def _allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        with LOCK:  # The pool's owner may be dropped, by any thread, at any other moment.
            pool = self._device._pool if self._pool.closed else self._pool
            return BufferTensorData._leased(self._device, pool, math.prod(shape), dtype)

    def _launch(self, launch: Launch) -> None:
        self._device._gpu.run(launch)

    def _fault_word(self) -> BufferTensorData:
        if self._word is None or self._word in _settled_words:
            inherited, self._word = self._word, self._allocate((1,), UINT32)
            self._device._gpu.push([Clear(self._word._place.buffer)])
            if inherited is not None:
                self.merge_faults(inherited, self._word)
        return self._word

    def _settle(self) -> BufferTensorData | None:
        if self._word is not None:
            _settled_words.add(self._word)
        return self._word

    def read(self, view: View) -> Array:
        return self.result(copy(self, view)).numpy()

    def run_counter(self) -> View:
        return self.upload(np.array([secrets.randbits(32), secrets.randbits(32)], UINT32))

    def upload(self, array: Array) -> View:
        view = self.empty(array.shape, array.dtype)
        view.data._write(array)
        return view

    def view_of(self, tensor: Tensor) -> View:
        """A tensor of this device as an operand. Faults of the run that made it carry over."""
        data = tensor.data
        assert isinstance(data, BufferTensorData)
        data._flush_cache()
        word = data._fault_word
        if self._word is None and word is not None and word in _settled_words:
            self._word = word
        elif word is not None and word is not self._word:
            self.merge_faults(word, self._fault_word())
        return View.over(data, tensor.shape)

    def merge_faults(self, source: BufferTensorData, target: BufferTensorData) -> None:
        words = [View.over(word, (1,)) for word in (source, target)]
        evaluate_into(self, Formula.of("Max", Input(0), Input(1)), words, words[1])

    def result(self, view: View) -> Tensor:
        """A view as a new tensor that shares memory with no other."""
        if view.data._tensors or not view.is_whole:
            view = copy(self, view)
        view.data._fault_word = self._settle()
        return Tensor(view.data, view.shape)

    def wrote(self, tensor: Tensor) -> None:
        """Call it after work that changed a tensor of `view_of`."""
        data = tensor.data
        assert isinstance(data, BufferTensorData)
        data._cache = data._scheduled = None
        data._fault_word = self._settle()
