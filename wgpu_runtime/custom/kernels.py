"""Users' own compute shaders."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.arrays import (
    Traced,
    apply_many,
    assign,
    cell_of,
    is_tracing,
    replayer_for,
    value_of,
)
from wgpu_runtime.custom.bindings import takes_type
from wgpu_runtime.custom.kernel_operator import KernelCall, launch_kernel
from wgpu_runtime.custom.launch import check_source
from wgpu_runtime.custom.reflection import Binding, reflect, workgroup_of
from wgpu_runtime.custom.uniforms import numbers, pack
from wgpu_runtime.custom.wgsl_types import Type
from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import InputError, UnsupportedError, suggest
from wgpu_runtime.gpu import LOCK, NoAdapterError
from wgpu_runtime.memory import (
    Tensor,
    as_array,
    check_writable,
    default_device,
    gpu_of,
    is_python_data,
    shares_memory,
)
from wgpu_runtime.ops import CUSTOM, Call, Context, View
from wgpu_runtime.sizes import ceil_div

__all__ = ["kernel"]

Counts = int | Sequence[int]


def kernel(wgsl: str, entry_point: str | None = None) -> "Kernel":
    """A compute shader, to be called with its bindings by name and `threads` or `workgroups`.

    `entry_point` may be left out where there is one. The default device, if there is an adapter,
    checks the source at once; the kernel runs on the device of its tensors.
    """
    if not isinstance(wgsl, str) or not isinstance(entry_point, str | None):
        raise InputError(
            "kernel() takes WGSL and the name of an entry point as strings. For a file, pass "
            "path.read_text()."
        )
    # Another device may have the feature that the default one lacks.
    with contextlib.suppress(NoAdapterError, UnsupportedError):
        check_source(gpu_of(default_device()), wgsl)
    return Kernel(wgsl, entry_point)


class Kernel:
    """What `kernel` returns."""

    def __init__(self, wgsl: str, entry_point: str | None) -> None:
        self._entry = entry = reflect(wgsl, entry_point)
        for name in {"threads", "workgroups"} & {*entry.bindings, *entry.overrides}:
            raise InputError(
                f"{name!r} of {entry.title} has the name of the argument that sizes a call. "
                "Rename it in the WGSL."
            )

    def __call__(
        self,
        /,
        *positional: Any,
        threads: Counts | None = None,
        workgroups: Counts | None = None,
        **arguments: Any,
    ) -> None:
        """Queue the kernel. Tensors bound as `read_write` change in place.

        `threads` is rounded up to whole workgroups, so the shader must check its own bounds.
        """
        entry = self._entry
        self._check_names(positional, arguments)
        overrides = tuple(
            (name, _one_number(entry.type_of_override(name), arguments[name], name))
            for name in entry.overrides
            if name in arguments
        )
        grid = self._workgroups(threads, workgroups, workgroup_of(entry, overrides).size)
        uniforms, operands = {}, {}
        for name, binding in entry.bindings.items():
            if binding.is_uniform and not isinstance(arguments[name], Tensor):
                uniforms[name] = pack(binding.type, arguments[name], name)
            else:
                operands[name] = self._operand(binding, arguments[name])
        run = _add_to_trace if is_tracing() else _run_now
        run(KernelCall(entry, uniforms, overrides, grid), operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._entry.module.source, self._entry.function.name)

    def __repr__(self) -> str:
        bindings = ", ".join(f"{x.name}: {x.type.name}" for x in self._entry.bindings.values())
        return f"Kernel({self._entry.function.name}({bindings}))"

    def _check_names(self, positional: Sequence[Any], arguments: Mapping[str, Any]) -> None:
        entry = self._entry
        declared = entry.module.declarations
        known = [
            name
            for name, x in declared.items()
            if "binding" in x.attributes or x.keyword == "override"
        ]
        needed = [*entry.bindings, *sorted(entry.required)]
        if positional:
            problem = "takes its bindings by name."
        elif extra := [name for name in arguments if name not in known]:
            problem = f"has no binding {extra[0]!r}.{suggest(extra[0], [*known, 'threads'])}"
        elif missing := [name for name in needed if name not in arguments]:
            problem = f"was not given {', '.join(map(repr, missing))}."
        else:
            return
        usage = "".join(f"{name}=..., " for name in needed)
        raise InputError(f"T{entry.title[1:]} {problem} Call it with ({usage}threads=...).")

    def _workgroups(
        self, threads: Counts | None, workgroups: Counts | None, size: Sequence[int]
    ) -> tuple[int, ...]:
        if (threads is None) == (workgroups is None):
            raise InputError(f"Call {self._entry.title} with either threads= or workgroups=.")
        name, given = ("workgroups", workgroups) if threads is None else ("threads", threads)
        counts = (*given,) if isinstance(given, list | tuple) else (given,)
        if not 1 <= len(counts) <= 3 or not all(map(_is_count, counts)):
            raise InputError(
                f"{name} is {given!r}. Pass an integer of 0 or more, or up to three: (x, y, z)."
            )
        grid = (*map(int, counts), 1, 1)[:3]
        return grid if threads is None else tuple(map(ceil_div, grid, size))

    def _operand(self, binding: Binding, value: Any) -> Tensor | Array:
        name = binding.name
        if isinstance(value, Traced) or (isinstance(value, Tensor) and value.data.on_gpu):
            return value
        if binding.written:
            given = "a tensor on the host" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"{name!r} of {self._entry.title} is read_write, and was given {given}. Pass a "
                "tensor on the device, from wgpu_runtime.tensor(array), or declare it as read."
            )
        array = as_array(value, f"The value of {name!r}")
        if isinstance(value, Tensor) or len(binding.type.scalars) > 1:
            return array
        if takes_type(binding, array.dtype) and not is_python_data(value):
            return array
        return numbers(array, binding.type.dtype, name)


def _one_number(of: Type, value: Any, name: str) -> float:
    return float(np.frombuffer(pack(of, value, name), of.dtype)[0])


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 0)


def _add_to_trace(call: KernelCall, operands: Mapping[str, Tensor | Array]) -> None:
    bindings = call.entry.bindings
    written = {name: x for name, x in operands.items() if bindings[name].written}
    cells = {name: cell_of(x) for name, x in written.items() if isinstance(x, Traced)}
    for name, other in itertools.combinations(cells, 2):
        if cells[name] is cells[other]:
            raise _written_twice(call, name, other)
    if not written:
        return
    inputs = {**written, **operands}
    attributes = call.attributes(list(inputs))
    results = apply_many(
        "Kernel", list(inputs.values()), outputs=len(written), domain=CUSTOM, **attributes
    )
    for target, result in zip(written.values(), results, strict=True):
        assert isinstance(target, Tensor)
        assign(target, result)


def _written_twice(call: KernelCall, name: str, other: str) -> InputError:
    return InputError(
        f"{name!r} and {other!r} of {call.entry.title} are both read_write, and were given the "
        "same memory. Pass two tensors, or use one binding."
    )


def _run_now(call: KernelCall, operands: Mapping[str, Tensor | Array]) -> None:
    entry = call.entry
    with LOCK:
        on_device = {n: x for n, x in operands.items() if isinstance(x, Tensor) and x.data.on_gpu}
        written = {name: x for name, x in on_device.items() if entry.bindings[name].written}
        first = next(iter({**written, **on_device}.values()), None)
        for name, tensor in on_device.items():
            if first is not None and tensor.device is not first.device:
                raise InputError(
                    f"The tensor for {name!r} of {entry.title} is on another device than the "
                    "rest. Upload it with wgpu_runtime.tensor(tensor.numpy(), device)."
                )
        replayer = replayer_for(entry.title, [first])
        values = {name: value_of(replayer, x) for name, x in {**written, **operands}.items()}
        for name, tensor in written.items():
            check_writable(tensor)
            for other in on_device.keys() - {name}:
                if shares_memory(tensor, on_device[other]):
                    if other in written:
                        raise _written_twice(call, name, other)
                    values[other] = replayer.copy(values[other])

        def launch(ctx: Context, *views: View) -> None:
            launch_kernel(ctx, call, dict(zip(operands, views, strict=True)))

        replayer.call(Call(launch, dense=(), is_cached=False), *map(values.get, operands))
        for name, tensor in written.items():
            replayer.wrote(tensor, values[name])
