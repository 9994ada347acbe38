"""Runs a traced model again on the same inputs, for values whose buffers were reused long ago."""

import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.callers import unwarned
from wgpu_runtime.compiler import Program, compile_program
from wgpu_runtime.dtypes import Array, as_bytes
from wgpu_runtime.errors import InputError, UnsupportedError, suggest
from wgpu_runtime.graph import Layer, model_data, reads_of
from wgpu_runtime.memory import Tensor, TensorAllocator
from wgpu_runtime.ops import Value
from wgpu_runtime.profiling.digests import is_numeric
from wgpu_runtime.profiling.journal import Journal
from wgpu_runtime.profiling.lifetimes import SCRATCH
from wgpu_runtime.profiling.modules import nodes_of
from wgpu_runtime.runtime import (
    ModelStorage,
    Prepared,
    Replayer,
    check_input,
    declared_input,
    latest_run,
    named_inputs,
    whole_name,
)

#: Given a layer's index, a name that it gives and the way to its values. True ends the run.
Visitor = Callable[[int, str, Callable[[], Array]], bool | None]


class Found(NamedTuple):
    #: None if the traced run has no tensor of that name.
    layer: int | None
    array: Any


class _EnoughError(Exception):
    pass


class _Probe(Journal):
    """A journal, so that it counts layers as the trace did."""

    def __init__(self, visit: Visitor) -> None:
        super().__init__(one_run=True)
        self._visit = visit

    def gave(self, replayer: Replayer, name: str, value: Value) -> None:
        if self._is_ours and self._visit(self._now(), name, lambda: replayer.download(value)):
            raise _EnoughError


class Rerun:
    """Each run has a storage of its own, which disturbs no worker and frees all that it took."""

    def __init__(self, prepared: Prepared, inputs: Mapping[str, Any]) -> None:
        assert prepared.device is not None
        self.device = prepared.device
        #: It makes random operators draw what they drew in the traced run.
        self.counter = prepared.counter.copy()
        self.model, self._options, self._inputs = prepared.model, prepared.options, inputs
        self._program = prepared.program_for(inputs)

    def fingerprint(self) -> str:
        """Equal for equal inputs in the same order, whatever their names."""
        order = {x.name: at for at, x in enumerate(self.model.inputs)}
        summary = hashlib.sha256()
        for name in sorted(self._inputs, key=lambda name: order.get(name, len(order))):
            value = self._inputs[name]
            for x in value if isinstance(value, list) else [value]:
                # Not the repr of an array of strings, which leaves out the middle of a long one.
                text = (x.dtype, x.shape) if is_numeric(x) else np.asarray(x).tolist()
                summary.update(repr(text).encode())
                summary.update(as_bytes(x).data if is_numeric(x) else b"")
        return summary.hexdigest()

    def watch(self, visit: Visitor, like: "Rerun | None" = None, fused: bool = True) -> None:
        """Show `visit` each device tensor as it is made. Random numbers are those of `like`."""
        with self._storage(fused) as storage, contextlib.suppress(_EnoughError), _Probe(visit):
            latest_run(storage).prepared.counter = (like or self).counter.copy()
            storage.submit(self._inputs).wait()

    def values(self, names: Sequence[str], since: int | None = None) -> dict[str, Found]:
        """What the layer `since` or the next gave for each name, or else the last round."""
        outer = {name for layer in self.model.layers for name in layer.outputs}
        wholes = {name: name if name in outer else whole_name(name) for name in names}
        if any(whole != name for name, whole in wholes.items()):
            found = self.values(list(wholes.values()), since)
            return {name: found[whole]._replace(layer=None) for name, whole in wholes.items()}
        outer.update(self.model.inputs, model_data(self.model).weights.specs)
        inner = {x for node in nodes_of(self.model).values() for x in node.outputs} - outer
        steps = self._program.all_steps()
        compiled = {x for step in steps for x in (*reads_of(step.layer), *step.layer.outputs)}
        compiled -= self._program.constants.keys()
        for name in names:
            _check_name(name, (outer | inner | compiled) - {""})
        found = self._probed(compiled.intersection(names), outer, since)
        if rest := [name for name in names if name in outer and name not in found]:
            self._refuse_random(rest, rest)
            with self._storage() as storage:
                arrays = storage.submit(self._inputs, rest).wait()
            found.update((name, Found(None, arrays[name])) for name in rest)
        if rest := [name for name in names if name in inner and name not in compiled]:
            self._refuse_random(rest, self.model.outputs)
            unfused = self._probed(set(rest), outer, None, fused=False)
            found.update((name, Found(None, x.array)) for name, x in unfused.items())
        if missing := [name for name in names if name not in found]:
            raise InputError(
                f"With these inputs, the device never holds {missing[0]!r}. It is in a branch that "
                "is not taken, or the host computes it. Take a name from trace.tensors."
            )
        return found

    def first_nan(self) -> tuple[int, str] | None:
        """The first tensor with a NaN, and the layer that makes or uploads it."""
        found = []

        def visit(layer: int, name: str, read: Callable[[], Array]) -> bool:
            if has_nan(read()):
                found.append((layer, name))
            return bool(found)

        self.watch(visit)
        return found[0] if found else None

    def _probed(
        self, names: set[str], once: set[str], since: int | None, fused: bool = True
    ) -> dict[str, Found]:
        found: dict[str, Found] = {}
        may_stop = since is not None or names <= once

        def visit(layer: int, name: str, read: Callable[[], Array]) -> bool:
            if name in names and (name not in found if name in once else layer >= (since or 0)):
                found[name] = Found(layer, read())
            return may_stop and len(found) == len(names)

        if names:
            self.watch(visit, fused=fused)
        return found

    def _refuse_random(self, names: Sequence[str], outputs: Sequence[str]) -> None:
        """Another program may draw other numbers."""
        if _draws_random_numbers(compile_program(self.model, list(outputs), self._options)):
            raise UnsupportedError(
                f"The values of {', '.join(map(repr, names))} were fused away, and may come from a "
                "random operator, so no other run gives them again. Trace a worker that has "
                "optimize=False."
            )

    @contextlib.contextmanager
    def _storage(self, fused: bool = True) -> Iterator[ModelStorage]:
        optimize, precision = self._options.optimize and fused, self._options.precision
        with (
            TensorAllocator(self.device) as allocator,
            ModelStorage(allocator) as storage,
            unwarned(),  # The worker has told of its host layers.
        ):
            storage.prepare_storage(
                self.model, backend="gpu", optimize=optimize, precision=precision
            )
            yield storage


def host_inputs(
    storage: ModelStorage, inputs: Any, defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Copies of all that a run would read now, with the state."""
    run, model = latest_run(storage), latest_run(storage).prepared.model
    given = {} if inputs is None and defaults is not None else named_inputs(model, inputs)
    kept = {name: check_input(declared_input(model, name), x) for name, x in given.items()}
    kept = {**(defaults or {}), **kept}
    kept.update(run.prepared.state.current(kept))
    for name, x in kept.items():
        x = run.scope.download(x) if isinstance(x, Value) else x
        kept[name] = x.numpy() if isinstance(x, Tensor) else copy.deepcopy(x)
    return kept


def has_nan(value: Any) -> bool:
    return is_numeric(value) and value.dtype.kind not in "biu" and bool(np.isnan(value).any())


def _check_name(name: str, known: set[str]) -> None:
    if name in known:
        return
    if name.startswith(SCRATCH):
        raise InputError(
            f"{name!r} is a kernel's working memory, in a layout of its own, so it has no values "
            "to show. Name an input or output of that layer."
        )
    raise InputError(
        f"The model has no tensor {name!r}.{suggest(name, known)} Take a name from the explorer, "
        "or from model.layers."
    )


def _draws_random_numbers(program: Program) -> bool:
    def is_random(layer: Layer) -> bool:
        if layer.op_type == "Dropout" and any(layer.inputs[2:]):
            training = program.constants.get(layer.inputs[2])
            return training is None or bool(training.array())
        return layer.op_type.startswith(("Random", "Bernoulli", "Multinomial"))

    return any(is_random(step.layer) for step in program.all_steps())
