"""A kernel is a template plus all that specialises it, and so its own cache key."""

import functools
import importlib
import struct
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeAlias

import jinja2

from wgpu_runtime.dtypes import DType, wgsl_type
from wgpu_runtime.gpu.target import Target

#: An int becomes a u32 (negative ones wrap), a float an f32, and a tuple one u32 for each item.
Param: TypeAlias = int | float | tuple[int, ...]


class Operand(NamedTuple):
    """A storage binding. The template reaches it with `load_NAME(i)` and `store_NAME(i, v)`."""

    name: str
    dtype: DType
    #: 4 when `i` counts vectors of four elements, else 1.
    lanes: int
    written: bool
    #: Bound as `read`. Activations cannot be: they share a buffer with what the kernel writes.
    constant: bool

    @property
    def type(self) -> str:
        return wgsl_type(self.dtype)


class Kernel(NamedTuple):
    template: str
    operands: tuple[Operand, ...]
    #: Each uniform's name and kind: "u32", "f32", or the length of a tuple.
    params: tuple[tuple[str, str | int], ...]
    constants: tuple[tuple[str, Hashable], ...]
    #: Whether `report_fault()` is there.
    reports_faults: bool = False


def pack_params(params: Mapping[str, Param]) -> tuple[tuple[tuple[str, str | int], ...], bytes]:
    """The layout of the uniforms, for `Kernel.params`, and their bytes."""
    layout: list[tuple[str, str | int]] = []
    codes = "<"
    values: list[float] = []
    for name, value in params.items():
        if isinstance(value, float):
            layout.append((name, "f32"))
            codes += "f"
            values.append(value)
        elif isinstance(value, tuple):
            layout.append((name, len(value)))
            codes += "I" * len(value)
            values += [item & 0xFFFFFFFF for item in value]
        else:
            layout.append((name, "u32"))
            codes += "I"
            values.append(value & 0xFFFFFFFF)
    return tuple(layout), struct.pack(codes, *values)


@functools.cache
def _environment() -> jinja2.Environment:
    shaders = importlib.import_module("wgpu_runtime.shaders")
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(list(shaders.__path__)),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="#",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def render(kernel: Kernel, target: Target) -> str:
    """The kernel's WGSL: its declarations, then its template."""
    names: dict[str, object] = {
        "operands": {operand.name: operand for operand in kernel.operands},
        "params": dict(kernel.params),
        "reports_faults": kernel.reports_faults,
        "subgroups": target.subgroups,
        "wide_words": target.wide_words,
        "exact_division": target.exact_division,
        **dict(kernel.constants),
    }
    return render_template("common/prelude", names) + render_template(kernel.template, names)


def render_template(name: str, names: Mapping[str, object]) -> str:
    return _environment().get_template(f"{name}.wgsl").render(names)
