"""`Prepared`: a compiled model, with what outlasts a run: weights, plans and state."""

import contextlib
import functools
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from wgpu_runtime.callers import warn
from wgpu_runtime.compiler import Options, Program, compile_program, summarize
from wgpu_runtime.errors import InputError, OutOfMemoryError, suggest
from wgpu_runtime.gpu import INSTALL_HINT, LOCK, NoAdapterError
from wgpu_runtime.graph import Model, check_model, is_tensor_type, model_data, settled
from wgpu_runtime.memory import (
    Device,
    Tensor,
    TensorAllocator,
    check_tensor,
    check_writable,
    is_valid,
    open_allocator,
    pool_of,
    shares_memory,
)
from wgpu_runtime.ops import Value
from wgpu_runtime.runtime.fitting.fitter import Fitter
from wgpu_runtime.runtime.fitting.foresight import Foresight
from wgpu_runtime.runtime.inputs import check_input, declared_input, fits, known_output, stand_ins
from wgpu_runtime.runtime.plan_cache import PlanCache
from wgpu_runtime.runtime.planner import Bindings
from wgpu_runtime.runtime.replay import Replayer, RunCounter
from wgpu_runtime.runtime.state import State
from wgpu_runtime.runtime.weights import Weights


class Prepared:
    """`options` are the backend, device, host fallback, optimisation and precision."""

    def __init__(
        self,
        model: Model,
        allocator: TensorAllocator,
        options: tuple[str, Device | None, bool, bool, str],
        state: Mapping[str, str] | None,
        shapes: Mapping[str, Any] | None,
    ) -> None:
        backend, device, host_fallback, optimize, precision = options
        check_model(model)
        check_precision(precision)
        self.model = model = settled(model)
        self.state = State(model, state)
        #: These are None on the CPU backend.
        self.pool = pool_of(allocator) if _runs_on_gpu(backend, device, allocator) else None
        self.device: Device | None = self.pool.device() if self.pool else None
        self.weights, self.counter = Weights(self.pool), RunCounter()
        self.plans = PlanCache(self.pool, self.weights) if self.pool else None
        self.fitter = (
            Fitter(self.pool, self.weights, self.plans) if self.pool and self.plans else None
        )
        self.foresight = Foresight(model, self.pool.gpu.target) if self.pool else None
        #: The runs that had to spill, by `Foresight.key` and room.
        self.spilling = LRUCache[Hashable, bool](64)
        float64 = self.pool is not None and self.pool.gpu.target.float64
        self.options = Options(
            bool(self.pool), bool(host_fallback), bool(optimize), precision, float64
        )
        #: The outputs that `run` gives.
        self.results = [x.name for x in model.outputs if x not in self.state.sources]
        self.has_shapes = shapes is not None
        self._warned: set[str] = set()
        weakref.finalize(self, LOCK.defer, self.weights.release).atexit = False
        try:
            self.program = self._compile(model.outputs)
            self._is_uploaded = self.weights.upload_all(self.program)
            if shapes is not None:
                self._plan_ahead(shapes)
        except BaseException:
            self.dispose()
            raise

    def program_for(self, inputs: Collection[str], outputs: Sequence[str] | None = None) -> Program:
        """For a run that is given these inputs, of which some may override weights."""
        overridden = model_data(self.model).overridable.keys() & inputs
        if outputs is None and not overridden:
            return self.program
        return self._compile(self.model.outputs if outputs is None else outputs, overridden)

    def _compile(self, outputs: Sequence[str], overridden: Collection[str] = ()) -> Program:
        """The program for these outputs and the state."""
        more = [name for name in self.state.outputs.values() if name not in outputs]
        names = [*map(str, outputs), *dict.fromkeys(more)]
        program = compile_program(self.model, names, self.options, overridden)
        news = {x: why for x, why in program.host_reasons.items() if x.name not in self._warned}
        if news and self.pool:
            self._warned.update(layer.name for layer in news)
            warn(
                f"These layers run on the host, which is slow:{summarize(news)}\n"
                "worker.host_layers lists them; host_fallback=False makes this an error."
            )
        return program

    def _plan_ahead(self, shapes: Mapping[str, Any]) -> None:
        """Plan the first segment and reserve its memory, if shapes alone decide it."""
        arrays, program = stand_ins(self.model, self.program.inputs, shapes), self.program
        for segment in program.segments[:1]:
            if self.pool and self.plans and segment.recordable and not segment.by_value:
                imports = {name: Value(arrays[name]) for name in segment.imports}
                external = self.state.sources if segment is program.segments[-1] else None
                # What does not fit as a whole is planned by its first run.
                with contextlib.suppress(OutOfMemoryError):
                    bound = self.plans.find(
                        program, segment, imports, Bindings.of(imports, external)
                    )
                    assert bound is not None
                    self.plans.reserve(bound, Replayer(self.pool))

    def take_over_weights(self) -> None:
        """Weights that may have to be streamed stay on the host, unless their file has them."""
        weights, has_budget = (
            model_data(self.model).weights,
            self.pool and self.pool.budget_bytes is not None,
        )
        self.weights.on_host = None
        if self._is_uploaded and (weights.has_file or not has_budget):
            weights.release()

    def check_input(self, name: str, value: Any, snapshot: bool) -> Any:
        """A Tensor as it is, and anything else as an array: with `snapshot`, one of our own."""
        value = check_input(declared_input(self.model, name), value)
        if isinstance(value, Tensor):
            self.check_device(name, value)
        return value.copy() if snapshot and isinstance(value, np.ndarray) else value

    def check_device(self, name: str, tensor: Tensor) -> None:
        if self.device and tensor.device not in (None, self.device):
            raise InputError(
                f"The tensor given for {name!r} is on another device. Pass tensor.numpy(), or "
                "upload it with wgpu_runtime.tensor(array, device)."
            )

    def check_target(self, name: str, tensor: Tensor | None, others: Mapping[str, Tensor]) -> None:
        """For `set_output`. A shape that depends on the inputs is checked at each run."""
        if not isinstance(name, str) or name not in self.results:
            kind = (
                "is state"
                if isinstance(name, str) and name in self.state.sources
                else "is no output"
            )
            raise InputError(
                f"{name!r} {kind}, so it cannot be set.{suggest(name, self.results)} The outputs "
                f"are: {', '.join(self.results)}."
            )
        if tensor is None:
            return
        check_writable(check_tensor(tensor))
        info = known_output(self.model, name)
        has_other_type = info.dtype is not None and info.dtype != tensor.dtype
        if has_other_type or not is_tensor_type(info) or not fits(tensor.shape, info.shape):
            raise InputError(f"{tensor!r} cannot hold the output {info!r}. Set one that matches.")
        if self.device and tensor.device is not self.device:
            raise InputError(
                f"The tensor for the output {name!r} is not on the worker's device. Make it with "
                "wgpu_runtime.empty(shape, dtype, device=device)."
            )
        for other, held in others.items():
            if other != name and is_valid(held) and shares_memory(held, tensor):
                raise InputError(
                    f"The outputs {other!r} and {name!r} cannot share memory. Give each a tensor."
                )

    def forget_plans(self) -> bool:
        """Whether that, or making room under a budget, may let a run fit."""
        had_plans = bool(self.plans and self.plans.plans)
        if self.plans:
            self.plans.clear()
        return had_plans or bool(self.pool and self.pool.budget_bytes is not None)

    def dispose(self) -> None:
        self.forget_plans()
        if self.fitter:
            self.fitter.schedules.clear()
        self.state.reset()
        self.weights.release()
        self.counter = RunCounter()


def check_precision(precision: str) -> None:
    if precision not in ("float32", "float16", "mixed"):
        raise InputError(
            f'precision is {precision!r}, but it must be "float32", "float16" or "mixed".'
        )


def _runs_on_gpu(backend: str, device: Device | None, allocator: TensorAllocator) -> bool:
    if backend not in ("auto", "gpu", "cpu"):
        raise InputError(f'backend is {backend!r}, but it must be "auto", "gpu" or "cpu".')
    try:
        open_allocator(allocator, device, needed=backend != "cpu")
    except NoAdapterError:
        if backend == "gpu":
            raise
        _warn_of_no_adapter()
        return False
    return backend != "cpu"


@functools.cache
def _warn_of_no_adapter() -> None:
    warn(f"No WebGPU adapter was found, so models run slowly on the CPU. {INSTALL_HINT}")
