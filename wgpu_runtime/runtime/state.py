"""A worker's state: the inputs that are fed from its outputs of the run before."""

import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.graph import Model, TensorInfo
from wgpu_runtime.memory import FaultWord
from wgpu_runtime.ops import Value
from wgpu_runtime.runtime.inputs import declared_input, fits, known_output

RESET = " The worker's state was reset."


class State:
    """A run reads `values`, and only one that ends well replaces them."""

    def __init__(self, model: Model, pairs: Mapping[str, str] | None) -> None:
        if not isinstance(pairs, Mapping | None):
            raise InputError(
                f"state is {pairs!r}, but it must be a dict from inputs to outputs, such as "
                '{"past": "present"}.'
            )
        self._model = model
        self._declared = {name: self._checked(name, x) for name, x in (pairs or {}).items()}
        #: The output that feeds each input.
        self.outputs = {str(name): str(output) for name, output in (pairs or {}).items()}
        self.pairs = frozenset(self.outputs.items())
        self.sources = frozenset(self.outputs.values())
        self.names = self.sources.union(self.outputs)
        #: Counts the fresh starts, so that the fault of an earlier one resets nothing.
        self.epoch = 0
        self.reset()

    def _checked(self, name: str, output: str) -> TensorInfo:
        info, model = declared_input(self._model, name), self._model
        if name not in model.inputs:
            raise InputError(f"{name!r} is a weight, which cannot be state. Feed it at each run.")
        if not isinstance(output, str) or output not in model.outputs:
            raise InputError(
                f"The state {name!r} is to come from {output!r}, which is no output of the model."
                f"{suggest(output, model.outputs)} They are: {', '.join(model.outputs)}."
            )
        made = known_output(model, output)
        has_other_type = made.dtype is not None and made.dtype != info.dtype
        if info.dtype is None or has_other_type or not fits(made.shape, info.shape):
            raise InputError(
                f"The output {made!r} cannot feed the input {info!r}. State needs two tensors "
                "with one type and shape."
            )
        return info

    def reset(self) -> None:
        self.values: dict[str, Value] = {}
        #: Of the runs that led to the values.
        self.faults: FaultWord | None = None
        #: The present run has written over some of the values.
        self.is_overwritten = False
        self.epoch += 1

    def abandon(self) -> str:
        """Call it for a run that did not end. Returns what to tell the user."""
        if not self.is_overwritten:
            return ""
        self.reset()
        return RESET

    def current(self, given: Mapping[str, Any]) -> dict[str, Value]:
        """The values of the inputs that are not given."""
        names = [name for name in self.outputs if name not in given]
        return {name: self.values.get(name) or self._zeros(name, given) for name in names}

    def _zeros(self, name: str, given: Mapping[str, Any]) -> Value:
        """An open axis is as long as in another input that names it alike, or else empty."""
        info, made = self._declared[name], known_output(self._model, self.outputs[name])
        lengths = {
            label: length
            for other in self._model.inputs
            if other in given and other.shape is not None
            for label, length in zip(other.shape, given[other].shape, strict=True)
            if isinstance(label, str)
        }
        unknown = [x for x in info.shape or () if not isinstance(x, int) and x not in lengths]
        stays = any(x is not None and x in (made.shape or ()) for x in unknown)
        if info.shape is None or len(unknown) > 1 or stays:
            raise self._needs_a_value(name)
        shape = [x if isinstance(x, int) else lengths.get(x, 0) for x in info.shape]  # type: ignore[arg-type]
        return Value(np.zeros(shape, info.dtype))

    def _needs_a_value(self, name: str) -> InputError:
        return InputError(
            f"The state {self._declared[name]!r} has an open axis that neither grows nor shows in "
            "another input, so its first shape is unknown. Give its first value with the inputs."
        )

    def advance(
        self, made: Mapping[str, Value], given: Collection[str], faults: FaultWord | None
    ) -> None:
        """Take a run's outputs as the next one's inputs. It was `given` the values of some."""
        for name, output in self.outputs.items():
            info, value = self._declared[name], made[output]
            if value.dtype != info.dtype or not fits(value.shape, info.shape):
                raise InputError(
                    f"The output {output!r} is {value.dtype}{list(value.shape)}, so it cannot feed "
                    f"the input {info!r}. Leave that pair out of state."
                )
            if name not in self.values and name not in given and 0 in value.shape:
                raise self._needs_a_value(name)
        self.epoch += all(name in given for name in self.outputs)
        self.values = {name: made[output] for name, output in self.outputs.items()}
        self.faults, self.is_overwritten = faults, False
        if faults is not None:
            faults.on_fault = functools.partial(_spoil, weakref.ref(self), self.epoch)


def _spoil(reference: "weakref.ref[State]", epoch: int) -> str:
    """The values came from a run with a fault, which is found only when a result is read."""
    if (state := reference()) and state.epoch == epoch:
        state.reset()
    return RESET
