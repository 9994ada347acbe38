"""Graph capture: `Worker.run` repeats its latest run on new arrays, with no look-up of a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu import LOCK, Clear, Command
from wgpu_runtime.memory import Owner, Readback, Staging
from wgpu_runtime.ops import RUN_COUNTER
from wgpu_runtime.runtime.outputs import Results
from wgpu_runtime.runtime.plan_cache import Commands
from wgpu_runtime.runtime.scope import Scope


def can_capture(scope: Scope, commands: Commands, inputs: Mapping[str, Any]) -> bool:
    """Whether the run was these commands alone, as one on other values of its arrays would be."""
    outputs, device = scope.values, scope.device
    return (
        not (scope.program.segments[0].by_value or RUN_COUNTER in commands.plan.users)
        and not (device.gpu.poison or device.pool.budget_bytes is not None)
        and all(type(x) is np.ndarray for x in inputs.values())
        and outputs.keys() == scope.program.output_set
        and all(x.data is not None and x.data.owner is Owner.ARENA for x in outputs.values())
    )


class Capture:
    """A repeat writes to the same places, so the finished run's scope shows the new results."""

    def __init__(
        self, scope: Scope, commands: Commands, inputs: Mapping[str, Array], names: Sequence[str]
    ) -> None:
        self._scope, self._outputs = scope, {name: scope.values[name].spec for name in names}
        self._inputs = {name: (x.dtype, x.shape) for name, x in inputs.items()}
        self._bound = commands
        self._commands: list[Command] = [*commands.in_order]
        if faults := scope.device.faults:
            self._commands.insert(0, Clear(faults.allocation.words()))
        self._staging: Staging | None = None
        #: The commands and the staging's copies. The queue knows this list again by identity.
        self._batch: list[Command] = []
        self._sources = [(scope.values[x].data, scope.values[x].nbytes) for x in self._outputs]

    def fits(self, inputs: Mapping[str, Any]) -> bool:
        """The inputs are alike, and user code holds none of the results and has removed none."""
        alike = {name: type(x) is np.ndarray and (x.dtype, x.shape) for name, x in inputs.items()}
        is_untouched = not self._scope.shown and len(self._scope.values) == len(self._outputs)
        return is_untouched and alike == self._inputs

    def repeat(self, inputs: Mapping[str, Array]) -> Results:
        device = self._scope.device
        with LOCK:
            self._bound.upload(device.gpu, inputs.__getitem__)
            if self._staging is None or self._staging.is_mapped:
                self._staging = Staging(device.pool, self._sources, device.faults)
                self._batch = [*self._commands, *self._staging.copies]
            device.gpu.flush(self._batch)
            device.gpu.dispatches += len(self._bound.in_order)
            return Results(self._outputs, Readback(self._staging, is_queued=True))
