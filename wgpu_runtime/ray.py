"""Batch inference on Ray Data. Batches are dicts of arrays, so this needs nothing of Ray's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import wgpu_runtime.custom  # noqa: F401 (a saved model may have Kernel nodes)
from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.graph import Model, ModelSource, load, settled
from wgpu_runtime.memory import Device, as_array
from wgpu_runtime.runtime import Worker, declared_input

__all__ = ["Predictor"]


class Predictor:
    """For `Dataset.map_batches`: each actor makes one, which holds one worker.

    `model` is a Model, or what `load` takes. `inputs` maps the model's inputs to columns, where
    their names differ. `outputs` lists the tensors to return, or maps them to column names. `keep`
    lists the columns to pass on, by default those that the model does not read. `adapter` and
    `limits` go to `Device`, and the other options to `Worker`.
    """

    def __init__(
        self,
        model: Model | ModelSource,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | Mapping[str, str] | None = None,
        keep: Sequence[str] | None = None,
        adapter: str | int | None = None,
        limits: str | None = None,
        **worker_options: Any,
    ) -> None:
        model = settled(model) if isinstance(model, Model) else load(model)
        self._inputs = _input_columns(model, {} if inputs is None else inputs)
        self._outputs = _output_columns(model.outputs if outputs is None else outputs)
        self._keep = None if keep is None else _names(keep, "keep")
        self._fixed_rows = _fixed_rows(model)
        if adapter is not None or limits is not None:
            if worker_options.get("device") is not None:
                raise InputError("Give either device, or adapter and limits.")
            worker_options["device"] = Device(adapter, limits)
        self._worker = Worker(model, **worker_options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The kept columns and the outputs, with a row for each row of `batch`."""
        if not isinstance(batch, Mapping):
            raise InputError(
                f"A batch must be a dict of columns, not {type(batch).__name__}. Use map_batches "
                'with batch_format="numpy".'
            )
        unread = [column for column in batch if column not in self._inputs.values()]
        kept = {
            name: _column(batch, name) for name in (unread if self._keep is None else self._keep)
        }
        if taken := [column for column in self._outputs.values() if column in kept]:
            raise InputError(
                f"The batch already has a column {taken[0]!r}. Rename the output with "
                "outputs={tensor: column}, or leave that column out of keep."
            )
        feeds = {name: _stacked(batch, column) for name, column in self._inputs.items()}
        counts = {len(values) for values in (*feeds.values(), *kept.values())}
        if len(counts) != 1:
            raise InputError(f"The columns have {sorted(counts)} rows. Give them one length.")
        results = self._run(feeds, counts.pop())
        return kept | {column: results[name] for name, column in self._outputs.items()}

    def _run(self, feeds: dict[str, Array], rows: int) -> dict[str, Array]:
        size = self._fixed_rows
        if size is None or size == rows:
            return self._run_once(feeds, rows)
        pieces = [
            self._run_once(
                {name: _filled(x[at : at + size], size) for name, x in feeds.items()}, size
            )
            for at in range(0, max(rows, 1), size)
        ]
        return {name: np.concatenate([x[name] for x in pieces])[:rows] for name in self._outputs}

    def _run_once(self, feeds: dict[str, Array], rows: int) -> dict[str, Array]:
        results = self._worker.run(feeds, list(self._outputs))
        for name, value in results.items():
            if isinstance(value, list):  # A sequence, such as a classifier's dicts of scores.
                value = results[name] = np.fromiter(value, object, len(value))
            if np.shape(value)[:1] != (rows,):
                raise InputError(
                    f"The output {name!r} has shape {np.shape(value)} for {rows} rows, so it "
                    "cannot be a column. List only outputs whose first axis is the batch."
                )
        return results


def _names(names: Any, argument: str) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise InputError(f"{argument} is {names!r}, but it must be a list or dict of names.")
    return [str(name) for name in listed]


def _input_columns(model: Model, renamed: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(renamed, Mapping):
        raise InputError(f"inputs is {renamed!r}, but it must be a dict from input to column.")
    if not model.inputs:
        raise InputError("The model takes no inputs, so it has no use for rows. Use a Worker.")
    for name in renamed:
        declared_input(model, name)
    return {info.name: renamed.get(info, info.name) for info in model.inputs}


def _output_columns(outputs: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    tensors = _names(outputs, "outputs")
    columns = _names(outputs.values(), "outputs") if isinstance(outputs, Mapping) else tensors
    if not columns or len(set(columns)) < len(columns):
        raise InputError(f"outputs is {outputs!r}, but it must name distinct columns, one or more.")
    return dict(zip(tensors, columns, strict=True))


def _fixed_rows(model: Model) -> int | None:
    """The batch size of a model that was exported for just one."""
    firsts = (info.shape[0] for info in model.inputs if info.shape)
    return next((first for first in firsts if isinstance(first, int) and first), None)


def _column(batch: Mapping[str, Any], name: str) -> Any:
    if name not in batch:
        raise InputError(
            f"The batch has no column {name!r}.{suggest(name, batch)} It has "
            f"{', '.join(map(repr, batch))}. Map inputs to them with inputs={{input: column}}."
        )
    return batch[name]


def _stacked(batch: Mapping[str, Any], name: str) -> Array:
    """The column as one array. Ray gives a column of lists as an array of objects."""
    values = as_array(_column(batch, name), f"The column {name!r}")
    if not values.ndim:
        raise InputError(f"The column {name!r} is a single value. Give it one for each row.")
    if values.dtype != object or all(isinstance(row, str) for row in values.flat):
        return values
    try:
        stacked = np.array(_nested_lists(values))
    except ValueError:
        stacked = values
    if stacked.dtype == object:
        raise InputError(
            f"The rows of the column {name!r} differ in shape, or have missing values. Pad, resize "
            "or filter them in an earlier step."
        )
    return stacked


def _nested_lists(value: Any) -> Any:
    is_nested = isinstance(value, np.ndarray) and value.dtype == object
    return [_nested_lists(item) for item in value] if is_nested else value


def _filled(rows: Array, count: int) -> Array:
    """Pad to `count` rows by repeating them: zeros might be invalid, or widen a measured range."""
    return rows if len(rows) == count else np.resize(rows, (count, *rows.shape[1:]))
