"""`Stepper`: run a model a layer at a time, and look at what each gives."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets
import numpy as np

from wgpu_runtime.errors import Error, InputError, suggest
from wgpu_runtime.graph import Layer, reads_of
from wgpu_runtime.profiling import is_numeric, statistics
from wgpu_runtime.runtime import Worker, latest_run
from wgpu_runtime.sizes import format_bytes

from .markup import card, note, number, table, tag

_COLUMNS = ("", "Tensor", "Type", "Min", "Max", "Mean", "NaN", "Infinite")


class Stepper(ipywidgets.VBox):  # type: ignore[misc]
    """Buttons over `worker.steps(inputs)`. Each is also a method, which returns `layer`.

    While it rests at a layer, `worker.storage.peek_tensor(name)` gives the tensors alive there.
    """

    def __init__(self, worker: Worker, inputs: Any = None) -> None:
        if not isinstance(worker, Worker):
            raise InputError(f"A Worker is needed, not {type(worker).__name__}. Make one first.")
        self._worker, self._inputs = worker, inputs
        self._layers = worker.storage.layers
        self._target = ipywidgets.Dropdown(
            options=[(f"{i} · {x.op_type} · {x.name}", i) for i, x in enumerate(self._layers)],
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
        return self._layers[self._done - 1] if self._done else None

    def restart(self) -> None:
        self._rewind()
        self._show()

    def next_layer(self) -> Layer | None:
        """At the end it stays at the last layer."""
        self._advance()
        self._show()
        return self.layer

    def run_to(self, layer: Layer | str | int) -> Layer | None:
        """Run up to and including a layer, given by itself, its name or its index.

        The name of a node that was fused into it does too. An earlier layer starts the run anew.
        """
        index = self._index_of(layer)
        if index + 1 < self._done:
            self._rewind()
        while self._done <= index:
            self._advance()
        self._show()
        return self.layer

    def run_to_nan(self) -> Layer | None:
        """Run from the start to the first layer that gives a NaN. None if none does."""
        self._rewind()
        while layer := self._advance():
            values = [self._value(name) for name in layer.outputs if name]
            if any(is_numeric(value) and np.isnan(value).any() for value in values):
                self._show("This is the first layer that gives a NaN.")
                return layer
        self._show("No layer gives a NaN.")
        return None

    def __repr__(self) -> str:
        return f"Stepper({self._done} of {len(self._layers)} layers done)"

    def _rewind(self) -> None:
        self._steps: Iterator[Layer] = self._worker.steps(self._inputs)
        self._done = self._progress.value = 0

    def _advance(self) -> Layer | None:
        if self._done == len(self._layers):
            return None
        try:
            layer = next(self._steps)
        except BaseException:
            self._rewind()  # A generator that has raised is finished.
            raise
        self._done = self._progress.value = self._done + 1
        return layer

    def _index_of(self, wanted: Layer | str | int) -> int:
        for index, layer in enumerate(self._layers):
            if wanted in (index, layer, layer.name, *layer.sources):
                return index
        raise InputError(
            f"There is no layer {wanted!r}.{suggest(wanted, (x.name for x in self._layers))} "
            "Take one from worker.storage.layers."
        )

    def _value(self, name: str) -> Any:
        scope = latest_run(self._worker.storage).scope
        return scope.download(scope.get(name))

    def _row(self, role: str, name: str) -> tuple[object, ...]:
        constants = latest_run(self._worker.storage).scope.program.constants
        if constant := constants.get(name):
            return "weight", name, f"{constant.dtype}{list(constant.shape)}"
        try:
            value = self._value(name)
        except Error as error:
            return role, name, error
        if not is_numeric(value):
            return role, name, getattr(value, "dtype", type(value).__name__)
        found = statistics(value)
        counts = (tag("b", f"⚠ {n:,}") if n else 0 for n in (found["nans"], found["infinities"]))
        ranges = (number(found[key]) for key in ("min", "max", "mean"))
        return role, name, f"{value.dtype}{list(value.shape)}", *ranges, *counts

    def _show(self, finding: str = "") -> None:
        layer, total = self.layer, len(self._layers)
        if layer is None:
            self._report.value = card(f"Before the first of {total} layers", finding)
            return
        rows = [self._row("in", name) for name in dict.fromkeys(reads_of(layer))]
        rows += [self._row("out", name) for name in layer.outputs if name]
        active = self._worker.storage.allocator.stats.activation_bytes
        fused = f" · fused from {', '.join(layer.sources)}" * (len(layer.sources) > 1)
        self._report.value = card(
            f"{self._done - 1} · {layer.op_type} · {layer.name}",
            tag("div", finding, role="status"),
            note(f"{self._done} of {total} layers done · {format_bytes(active)} active{fused}"),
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
