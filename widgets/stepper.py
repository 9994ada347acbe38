"""`Stepper`: run a model a layer at a time, and look at what each gives."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import ipywidgets

from wgpu_runtime.errors import Error, InputError, suggest
from wgpu_runtime.graph import Layer, reads_of
from wgpu_runtime.profiling import Stop, Walk, is_numeric, statistics
from wgpu_runtime.runtime import Worker
from wgpu_runtime.sizes import format_bytes

from .markup import card, note, number, table, tag

_COLUMNS = ("", "Tensor", "Type", "Min", "Max", "Mean", "NaN", "Infinite")


class Stepper(ipywidgets.VBox):  # type: ignore[misc]
    """Buttons that run a worker on a copy of the inputs. Each is also a method.

    While it rests at a layer, `worker.storage.peek_tensor(name)` gives the tensors alive there.
    """

    def __init__(self, worker: Worker, inputs: Any = None) -> None:
        if not isinstance(worker, Worker):
            raise InputError(f"A Worker is needed, not {type(worker).__name__}. Make one first.")
        self._worker, self._walk = worker, Walk(worker.storage, inputs)
        program = self._walk.program
        #: The model's layers, and those with the ones inside control flow.
        self._layers, self._all = program.layers, [step.layer for step in program.all_steps()]
        index = {layer: str(at) for at, layer in enumerate(self._layers)}
        self._target = ipywidgets.Dropdown(
            options=[(f"{index.get(x, '↳')} · {x.op_type} · {x.name}", x) for x in self._all],
            tooltip="The layer to run to",
            layout={"width": "260px"},
        )
        self._progress = ipywidgets.IntProgress(
            max=max(len(self._layers), 1), layout={"width": "auto", "height": "10px"}
        )
        self._report = ipywidgets.HTML()
        controls = [
            self._button("Next layer", self.next_layer),
            self._button("Run to first NaN", self.run_to_nan),
            self._button("Restart", self.restart),
            self._button("Run to layer", lambda: self.run_to(self._target.value)),
            self._target,
        ]
        row = ipywidgets.HBox(controls, layout={"flex_flow": "row wrap"})
        super().__init__([row, self._progress, self._report])
        self.restart()

    @property
    def layer(self) -> Layer | None:
        """The layer that ran last."""
        return self._walk.stop.layer if self._walk.stop else None

    def restart(self) -> None:
        self._walk.stop = None
        self._show()

    def next_layer(self) -> Layer | None:
        """The layers inside control flow come before its own. At the end it stays at the last."""
        self._walk.seek(lambda stop: True)
        self._show()
        return self.layer

    def run_to(self, layer: Layer | str | int) -> Layer | None:
        """Run up to and including a layer, given by itself, its name or its index.

        The name of a node that was fused into it does too. An earlier layer starts the run anew,
        and one in a loop is run to in its next round.
        """
        target, walk = self._find(layer), self._walk
        is_ahead = walk.stop is not None and target not in self._layers[: walk.stop.outer + 1]
        for anew in [False] * is_ahead + [True]:
            if walk.seek(lambda stop: stop.layer is target, anew):
                self._show()
                return target
        self._show(f"With these inputs, {target.name!r} does not run.")
        return None

    def run_to_nan(self) -> Layer | None:
        """Run from the start to the first layer that gives a NaN. None if none does."""
        if stop := self._walk.seek(self._walk.gives_nan, anew=True):
            cause = self._walk.explain_nan(stop)
            self._show(f"This is the first layer that gives a NaN. {cause}".strip())
            return stop.layer
        self._show("No layer gives a NaN.")
        return None

    def __repr__(self) -> str:
        return f"Stepper({self._done} of {len(self._layers)} layers done)"

    @property
    def _done(self) -> int:
        stop = self._walk.stop
        return stop.outer + (stop.values is None) if stop else 0

    def _find(self, wanted: Layer | str | int) -> Layer:
        by_name = (x for x in self._all if wanted in (x, x.name))
        by_node = (x for x in reversed(self._all) if wanted in x.sources)
        by_index = (x for at, x in enumerate(self._layers) if wanted == at)
        for layer in itertools.chain(by_name, by_node, by_index):
            return layer
        raise InputError(
            f"There is no layer {wanted!r}.{suggest(wanted, (x.name for x in self._all))} "
            "Take one from worker.storage.layers."
        )

    def _row(self, stop: Stop, role: str, name: str) -> tuple[object, ...]:
        if constant := self._walk.program.constants.get(name):
            return "weight", name, f"{constant.dtype}{list(constant.shape)}"
        try:
            value = self._walk.value(stop, name)
        except Error as error:
            return role, name, error if stop.values is None else "worked out when it was planned"
        if not is_numeric(value):
            return role, name, getattr(value, "dtype", type(value).__name__)
        found = statistics(value)
        counts = (tag("b", f"⚠ {n:,}") if n else 0 for n in (found["nans"], found["infinities"]))
        ranges = (number(found[key]) for key in ("min", "max", "mean"))
        return role, name, f"{value.dtype}{list(value.shape)}", *ranges, *counts

    def _show(self, finding: str = "") -> None:
        stop, total = self._walk.stop, len(self._layers)
        self._progress.value = self._done
        if stop is None:
            self._report.value = card(f"Before the first of {total} layers", finding)
            return
        layer = stop.layer
        rows = [self._row(stop, "in", name) for name in dict.fromkeys(reads_of(layer))]
        rows += [self._row(stop, "out", name) for name in layer.outputs if name]
        active = self._worker.storage.allocator.stats.activation_bytes
        notes = [f"{self._done} of {total} layers done", f"{format_bytes(active)} active"]
        if stop.values is not None:
            notes.append(f"step {stop.number + 1} inside {self._layers[stop.outer].name}")
        if len(layer.sources) > 1:
            notes.append(f"fused from {', '.join(layer.sources)}")
        self._report.value = card(
            f"{stop.outer} · {layer.op_type} · {layer.name}",
            tag("div", finding, role="status"),
            note(" · ".join(notes)),
            table(_COLUMNS, rows),
        )

    def _button(self, label: str, action: Callable[[], object]) -> ipywidgets.Button:
        button = ipywidgets.Button(description=label, layout={"width": "auto"})
        button.on_click(functools.partial(self._on_click, action))
        return button

    def _on_click(self, action: Callable[[], object], _: object) -> None:
        try:
            action()
        except Error as error:
            self._report.value = card(type(error).__name__, note(error))
