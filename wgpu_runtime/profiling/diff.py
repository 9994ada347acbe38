"""`Trace.diff`: two runs side by side."""

import base64
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from wgpu_runtime.dtypes import Array, Shape
from wgpu_runtime.errors import Error, InputError
from wgpu_runtime.files import as_path, replacing
from wgpu_runtime.profiling.comparison import errors_of
from wgpu_runtime.profiling.matching import match_layers
from wgpu_runtime.seam import above
from wgpu_runtime.sizes import format_bytes, format_seconds

if TYPE_CHECKING:
    from wgpu_runtime.profiling.reruns import Rerun
    from wgpu_runtime.profiling.trace import Trace

Item = TypeVar("Item")
#: Of the first trace and of the second. None where one has no such layers, or lacks the figure.
Pair = tuple[Item | None, Item | None]
Errors = dict[str, tuple[float, float]]

_ROWS_IN_TEXT = 10


class DiffRow(NamedTuple):
    """The layers of each run that stand for the same ONNX nodes."""

    name: str
    op_type: str
    module: str
    nodes: tuple[str, ...]
    layers: tuple[tuple[int, ...], tuple[int, ...]]
    seconds: Pair[float]
    #: What the layers allocate, the weights that they read, and the most alive while they run.
    nbytes: Pair[int]
    weight_bytes: Pair[int]
    peak_bytes: Pair[int]
    #: Its result with the largest error, which is relative to the first run's largest magnitude.
    tensor: str | None
    absolute_error: float | None
    relative_error: float | None


class Diff:
    """`rows` has the layers that work on the device. A notebook shows them as a widget."""

    def __init__(self, first: "Trace", second: "Trace") -> None:
        self.traces = first, second
        groups = match_layers(first.layers, second.layers)
        results = [
            {name for at in group[0] for name in first.layers[at].outputs}
            & {name for at in group[1] for name in second.layers[at].outputs}
            for group in groups
        ]
        sides = _Side(first), _Side(second)
        wanted = set[str]().union(*results) & (sides[0].computed | sides[1].computed)
        outputs = sides[0].outputs & sides[1].outputs
        errors, note = _errors(first, second, wanted | outputs)
        #: Where the errors come from, or why there are none.
        self.note = note
        #: The absolute and the relative error of each output of the model that was compared.
        self.output_errors = {name: errors[name] for name in sorted(outputs & errors.keys())}
        self.rows = tuple(
            _row(sides, group, {name: errors[name] for name in sorted(names & errors.keys())})
            for group, names in zip(groups, results, strict=True)
            if any(map(_Side.works, sides, group))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the view as one page, which needs no kernel."""
        if as_path(path).suffix.lower() != ".html":
            raise InputError(f"A diff saves as a page, so {path} must end in .html.")
        with replacing(path) as file:
            file.write(above("widgets.page", "diff_page")(self).encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        def line(label: str, pair: Sequence[Any], text: Callable[[Any], str]) -> str:
            first, second = ("–" if x is None else text(x) for x in pair)
            return f"{first:>11} {second:>11}  {label}"

        latencies = [x.latency and x.latency.total for x in self.traces]
        lines = [
            line("", ("first", "second"), str),
            line("latency", latencies, format_seconds),
            line("weights", [x.weight_bytes for x in self.traces], format_bytes),
            line("reserved for activations", [x.peak_bytes for x in self.traces], format_bytes),
        ]
        timed = [row for row in self.rows if any(row.seconds)]
        timed.sort(key=lambda row: -abs((row.seconds[0] or 0) - (row.seconds[1] or 0)))
        lines += [line(repr(x.name), x.seconds, format_seconds) for x in timed[:_ROWS_IN_TEXT]]
        errors = self.output_errors.items()
        worst = sorted(errors, key=lambda item: -item[1][1])[:_ROWS_IN_TEXT]
        lines += [f"{name!r} has a relative error of {error:.2g}." for name, (_, error) in worst]
        return "\n".join([*lines, self.note])

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return above("widgets.diff", "DiffView")(self)._repr_mimebundle_(**options)


class _Side:
    """One trace, indexed by layer."""

    def __init__(self, trace: "Trace") -> None:
        self.layers, self._live = trace.layers, trace.live_bytes
        self.computed = {name for x in trace.layers if x.dispatches for name in x.outputs}
        self.outputs = set[str]()
        self._made = Counter[int]()
        for x in trace.tensors:
            if x.producer is not None:
                self._made[x.producer] += x.nbytes
            scopes = zip(x.aliases, x.alias_scopes, strict=False)
            named = [name for name, scope in scopes if scope == "output"]
            self.outputs.update(named or [x.name] * (x.scope == "output"))
        self._weights = trace.weights
        self._read: list[list[int]] = [[] for _ in trace.layers]
        for number, weight in enumerate(trace.weights):
            for at in weight.readers:
                self._read[at].append(number)
        self._is_timed = any(x.seconds is not None for x in trace.layers)

    def works(self, layers: Sequence[int]) -> bool:
        return any(self.layers[at].dispatches for at in layers)

    def figures(self, layers: Sequence[int]) -> tuple[Any, ...]:
        if not layers:
            return None, None, None, None
        read = {number for at in layers for number in self._read[at]}
        return (
            sum(self.layers[at].seconds or 0.0 for at in layers) if self._is_timed else None,
            sum(self._made[at] for at in layers),
            sum(self._weights[number].nbytes for number in read) if self._weights else None,
            max(self._live[at] for at in layers),
        )


def _row(sides: Sequence[_Side], group: tuple[list[int], list[int]], errors: Errors) -> DiffRow:
    layers = [side.layers[at] for side, own in zip(sides, group, strict=True) for at in own]
    firsts = [layer for layer in layers[: len(group[0])] if layer.dispatches]
    main = max(firsts or layers, key=lambda layer: (layer.dispatches > 0, layer.flops or 0))
    worst = max(errors, key=lambda name: errors[name][1], default=None)
    figures: Any = zip(*map(_Side.figures, sides, group), strict=True)
    seconds, nbytes, weight_bytes, peak_bytes = figures
    return DiffRow(
        main.name,
        main.op_type,
        main.module,
        tuple(dict.fromkeys(node for layer in layers for node in layer.sources)),
        (tuple(group[0]), tuple(group[1])),
        seconds,
        nbytes,
        weight_bytes,
        peak_bytes,
        worst,
        *(errors[worst] if worst is not None else (None, None)),
    )


def _errors(first: "Trace", second: "Trace", names: Collection[str]) -> tuple[Errors, str]:
    hashes = first._details["inputs_hash"], second._details["inputs_hash"]
    if None in hashes:
        return {}, "No errors: a plan, a recording or a trace of format 1 does not know its inputs."
    if hashes[0] != hashes[1]:
        return {}, "No errors: the two runs had different inputs."
    if first._rerun and second._rerun:
        note = "Errors are relative to the largest magnitude in the first run's tensor."
        try:
            return _rerun_errors(first._rerun, second._rerun, names), note
        except Error as error:  # A device may be full, or disposed of.
            return {}, f"No errors: the models could not run again. {error}"
    errors = {}
    for name in first._snapshots.keys() & second._snapshots.keys():
        pair = first._snapshots[name], second._snapshots[name]
        is_whole = all(step == 1 for x in pair for step in x["steps"])
        if is_whole and list(pair[0]["shape"]) == list(pair[1]["shape"]):
            expected, actual = (np.frombuffer(base64.b64decode(x["sample"]), "<f4") for x in pair)
            errors[name] = errors_of(actual, expected)
    return errors, "Errors are only of the tensors that both traces hold whole, from values=[…]."


def _rerun_errors(first: "Rerun", second: "Rerun", names: Collection[str]) -> Errors:
    """The first run's tensors wait in a file, since together they may not fit in memory."""
    places: dict[str, tuple[int, Shape, np.dtype[Any]]] = {}
    errors: Errors = {}
    with tempfile.TemporaryFile() as file:

        def keep(_: int, name: str, read: Callable[[], Array]) -> None:
            if name in names:
                array = read()
                places[name] = file.tell(), array.shape, array.dtype
                file.write(array.tobytes())

        def compare(_: int, name: str, read: Callable[[], Array]) -> None:
            if name in places:
                (start, shape, dtype), actual = places[name], read()
                errors.pop(name, None)  # Within a loop, the last rounds are compared.
                if actual.shape == shape and (actual.dtype.kind in "biu") == (dtype.kind in "biu"):
                    file.seek(start)
                    expected = np.frombuffer(file.read(actual.size * dtype.itemsize), dtype)
                    wide = (x.astype(np.float64).reshape(-1) for x in (actual, expected))
                    errors[name] = errors_of(*wide)

        first.watch(keep)
        second.watch(compare, like=first)
    return errors
