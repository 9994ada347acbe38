"""Runs a user's compute shader on views: in place, or as the operator `Kernel`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.custom.bindings import fit
from wgpu_runtime.custom.launch import user_dispatch
from wgpu_runtime.custom.reflection import EntryPoint, Overrides, reflect, workgroup_of
from wgpu_runtime.custom.rewriting import Variant
from wgpu_runtime.custom.wgsl_types import Type
from wgpu_runtime.dtypes import FLOAT64, INT64, STORABLE, UINT8, UINT32
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import ALIGNMENT, BASELINE_LIMITS, MAX_GROUPS_PER_AXIS, Span
from wgpu_runtime.ops import (
    CUSTOM,
    THREADS,
    Context,
    View,
    cast_formula,
    copy,
    copy_into,
    dense,
    dense_strides,
    evaluate,
    fill,
    operator,
)
from wgpu_runtime.sizes import ceil_div, format_bytes, round_up

#: Uniforms travel with the command up to these limits, and beyond them in storage buffers. One
#: binding stays free for a folded grid.
_MAX_INLINE_UNIFORMS = BASELINE_LIMITS["max-dynamic-uniform-buffers-per-pipeline-layout"] - 1
_MAX_INLINE_BYTES = 8192
_UNIFORM, _OVERRIDE = "uniform.", "override."


class KernelCall(NamedTuple):
    """All of a kernel's call but its tensors."""

    entry: EntryPoint
    uniforms: Mapping[str, bytes]
    overrides: Overrides
    grid: tuple[int, ...]

    def attributes(self, bindings: Sequence[str]) -> dict[str, Any]:
        """Those of a `Kernel` node with these inputs, of which the written ones come first."""
        return {
            "source": self.entry.module.source,
            "entry_point": self.entry.function.name,
            "workgroups": self.grid,
            "bindings": tuple(bindings),
            **{_UNIFORM + name: np.frombuffer(x, UINT8) for name, x in self.uniforms.items()},
            **{_OVERRIDE + name: np.array(x, FLOAT64) for name, x in self.overrides},
        }


def launch_kernel(ctx: Context, call: KernelCall, views: Mapping[str, View]) -> None:
    """Written views change in place. They overlap no other view, and may have any strides."""
    entry = call.entry
    _check_grid(call)
    views = {name: _converted(ctx, entry, name, view) for name, view in views.items()}
    fits = {x: fit(entry.bindings[x], entry.title, v.dtype, v.shape) for x, v in views.items()}
    for name, (nbytes, _) in fits.items():
        if nbytes > ctx.target.max_binding:
            raise UnsupportedError(
                f"The tensor for {name!r} of {entry.title} takes {format_bytes(nbytes)}, and the "
                f"device binds at most {format_bytes(ctx.target.max_binding)}. Work on it in parts."
            )
    if 0 in call.grid:
        return
    bound: dict[str, View] = {}
    for name, view in views.items():
        # In a buffer with a written binding all are writable, and so they must not overlap.
        is_repeated = not view.data.readonly and any(x.data is view.data for x in bound.values())
        bound[name] = _bindable(ctx, view, fits[name][0], is_repeated)
    ranges = {
        name: Span(view.data.number, view.offset * view.dtype.itemsize, fits[name][0])
        for name, view in bound.items()
    }
    inline: dict[str, bytes] = {}
    room = _MAX_INLINE_BYTES
    for name, data in call.uniforms.items():
        has_room = len(inline) < _MAX_INLINE_UNIFORMS and len(data) <= room
        if has_room and not _has_short_columns(entry.bindings[name].type):
            inline[name], room = data, room - round_up(len(data), ALIGNMENT)
        else:
            bound[name] = ctx.upload(np.frombuffer(data + bytes(-len(data) % 4), UINT32))
            ranges[name] = Span(bound[name].data.number, 0, bound[name].size * 4)
    padded = tuple((name, surplus) for name, (_, surplus) in fits.items() if surplus)
    folded = max(call.grid) > MAX_GROUPS_PER_AXIS
    variant = Variant(entry, call.overrides, tuple(inline), tuple(ranges), padded, folded)
    ctx.dispatches.append(user_dispatch(variant, [*inline.values()], ranges.values(), call.grid))
    for name, view in views.items():
        if entry.bindings[name].written and bound[name] is not view:
            copy_into(ctx, bound[name], view)


def _has_short_columns(of: Type) -> bool:
    """wgpu rewrites such matrices in a uniform, and within inner structs that loses the device."""
    return any(x.kind == "matrix" and x.element and x.element.stride < 16 for x in of.parts())


def _converted(ctx: Context, entry: EntryPoint, name: str, view: View) -> View:
    """A tensor for a uniform is converted as a Python number would be, and range-checked."""
    binding = entry.bindings[name]
    if not binding.is_uniform or len(binding.type.scalars) > 1 or view.dtype == binding.type.dtype:
        return view
    wanted = binding.type.dtype
    if wanted.kind == "f":
        return evaluate(ctx, cast_formula(wanted), view)
    if view.dtype.kind not in "biu" or wanted.itemsize != 4:
        return view
    wide = dense(
        ctx, view if view.dtype.itemsize == 8 else evaluate(ctx, cast_formula(INT64), view)
    )
    narrow = ctx.empty(view.shape, wanted)
    fault = f"the tensor for {name!r} holds a value that {wanted} cannot represent"
    groups, params = ceil_div(view.size, THREADS), {"count": view.size}
    ctx.dispatch("custom/narrow", groups, {"x": wide}, {"y": narrow}, params, fault=fault)
    return narrow


def _check_grid(call: KernelCall) -> None:
    size = workgroup_of(call.entry, call.overrides).size
    too_long = any(count * each >= 1 << 32 for count, each in zip(call.grid, size, strict=True))
    if too_long or math.prod(call.grid) > MAX_GROUPS_PER_AXIS**2:
        raise InputError(
            f"{call.grid} workgroups are too many for {call.entry.title}: the limits are "
            f"{MAX_GROUPS_PER_AXIS**2:,} in all, and under 2**32 threads along an axis. Give each "
            "thread more work."
        )


def _bindable(ctx: Context, view: View, nbytes: int, must_copy: bool) -> View:
    """The view, or a copy that is row-major, aligned, and followed by zeros up to `nbytes`."""
    size = view.dtype.itemsize
    if view.size * size == nbytes:
        is_ready = view.is_dense and view.offset * size % ALIGNMENT == 0 and not must_copy
        return view if is_ready else copy(ctx, view)
    room = ctx.empty((ceil_div(nbytes, size),), view.dtype)
    fill(ctx, room.sliced(0, view.size, room.size - view.size), 0)
    staged = room.restrided(view.shape, dense_strides(view.shape))
    copy_into(ctx, view, staged)
    return staged


@operator("Kernel", domain=CUSTOM, types=STORABLE)
def run_kernel(ctx: Context, *inputs: View | None, **attributes: Any) -> list[View]:
    """Gives the written bindings as they are afterwards."""
    if ctx.opset != 1:
        raise UnsupportedError(f"its format has version {ctx.opset}; upgrade wgpu-runtime")
    call, views = _read_node(inputs, attributes)
    written = [name for name in views if call.entry.bindings[name].written]
    if written != list(views)[: len(written)] or ctx.output_count > len(written):
        raise InputError("its outputs must match its written bindings, which come first")
    for name in written:
        view = views[name]
        is_alone = sum(other is not None and other.data is view.data for other in inputs) == 1
        if not (is_alone and view.is_whole and ctx.may_overwrite(view)):
            views[name] = copy(ctx, view)
    launch_kernel(ctx, call, views)
    return [views[name] for name in written]


def _read_node(
    inputs: Sequence[View | None], attributes: Mapping[str, Any]
) -> tuple[KernelCall, dict[str, View]]:
    """A file may hold anything."""

    def named(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in attributes.items() if k.startswith(prefix)}

    try:
        source, entry_point = str(attributes["source"]), str(attributes["entry_point"])
        x, y, z = map(int, attributes["workgroups"])
        names = tuple(map(str, attributes["bindings"]))
        uniforms = {name: value.tobytes() for name, value in named(_UNIFORM).items()}
        overrides = {name: float(value) for name, value in named(_OVERRIDE).items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its attributes are damaged ({error!r})") from None
    entry = reflect(source, entry_point)
    views = {name: view for name, view in zip(names, inputs, strict=False) if view is not None}
    sizes = {name: x.type.size for name, x in entry.bindings.items() if x.is_uniform}
    if not (
        min(x, y, z) >= 0
        and sorted([*views, *uniforms]) == sorted(entry.bindings)
        and all(len(data) == sizes.get(name) for name, data in uniforms.items())
        and entry.required <= overrides.keys() <= set(entry.overrides)
    ):
        raise InputError("its inputs and attributes do not match its source")
    return KernelCall(entry, uniforms, tuple(overrides.items()), (x, y, z)), views
