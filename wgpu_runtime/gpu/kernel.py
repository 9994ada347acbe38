"""Kernels and dispatches, as plain data that needs no device."""

import functools
import importlib
import itertools
import re
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jinja2

from wgpu_runtime.dtypes import DType, wgsl_type
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu.target import ALIGNMENT, MAX_GROUPS_PER_AXIS, MAX_PARAM_BYTES, Target
from wgpu_runtime.sizes import ceil_div
from wgpu_runtime.symbolic import call_pure

#: An int becomes a u32 (negative ones wrap), a float an f32, and a tuple one u32 for each item.
Param: TypeAlias = int | float | tuple[int, ...]

#: Moving a byte takes as long as this many FLOPs of a product: 20 GB/s beside 200 GFLOP/s.
_FLOPS_PER_BYTE = 10
#: A kernel without a `tile` loads an operand for each operation. 64-bit results are slower again.
_UNTILED_SLOWDOWN, _WIDE_SLOWDOWN = 16, 4


class KernelOperand(NamedTuple):
    """A tensor that a template reaches with `load_NAME(i)` and `store_NAME(i, v)`."""

    name: str
    dtype: DType
    #: 4 when `i` counts vectors of four elements, else 1.
    lanes: int
    written: bool
    #: Operands in the same memory share a binding, since writable bindings must not overlap.
    binding: int
    #: Only what never shares a buffer with a written operand can be bound as `read`.
    read_only: bool

    @property
    def type(self) -> str:
        return wgsl_type(self.dtype)


@dataclass(frozen=True, eq=False)
class KernelKey:
    """A template with all that specialises it: the key of a pipeline. Equal ones are one object."""

    template: str
    operands: tuple[KernelOperand, ...]
    #: Each uniform's name and kind: "u32", "f32", or the length of a tuple.
    params: tuple[tuple[str, str | int], ...]
    constants: tuple[tuple[str, Hashable], ...]
    #: It has `report_fault()`. The code is its first uniform, and the word its last binding.
    reports_faults: bool

    def bytes_before(self, param: str | None) -> int:
        """The offset of a uniform. For None, the size of them all."""
        words = 3 + self.reports_faults + len(self.operands)
        for name, kind in self.params:
            if name == param:
                break
            words += 1 if isinstance(kind, str) else kind
        return 4 * words

    def has_immediates(self, target: Target) -> bool:
        return self.bytes_before(None) <= target.immediate_bytes


_kernel = functools.cache(KernelKey)


class Span(NamedTuple):
    """What one binding covers: a memory, by its number, or the part of it from `start`."""

    memory: int
    start: int = 0
    nbytes: int | None = None


class Dispatch(NamedTuple):
    """One run of a kernel, on memory that need not exist yet. `Gpu.bind` makes a command of it."""

    #: A `KernelKey`, or a user's, which has `pipeline(gpu, ranges)` and `refusal(error)`.
    kernel: Any
    spans: tuple[Span, ...]
    #: Padded to a multiple of ALIGNMENT.
    uniforms: bytes
    grid: tuple[int, int, int]
    #: What `report_fault()` means, and the title of its layer if that is known already.
    fault: str | None = None
    title: str = ""
    #: The very objects that the operator gave, by which the tuner knows its variants again.
    constants: tuple[tuple[str, Hashable], ...] = ()
    #: Its share of the layer's arithmetic, by the textbook: 2·M·N·K for a product. 0 for a user's.
    flops: int = 0
    #: The first element and the bytes of each of the kernel's operands. Empty for a user's.
    extents: tuple[tuple[int, int], ...] = ()
    #: How long it may keep a GPU busy, as the FLOPs of a product that takes as long.
    work: int = 0

    def with_float(self, name: str, value: float) -> "Dispatch":
        at, packed = self.kernel.bytes_before(name), struct.pack("<f", value)
        uniforms = self.uniforms[:at] + packed + self.uniforms[at + 4 :]
        return tuple.__new__(Dispatch, (*self[:2], uniforms, *self[3:]))  # Faster than `_replace`.


def make_dispatch(
    template: str,
    groups: int,
    operands: tuple[KernelOperand, ...],
    firsts: Sequence[int],
    spans: tuple[Span, ...],
    params: Mapping[str, Param],
    constants: Mapping[str, Hashable],
    fault: str | None = None,
    title: str = "",
    flops: int = 0,
    extents: tuple[tuple[int, int], ...] = (),
) -> Dispatch:
    """`firsts` has the index of each operand's first element within its binding."""
    y = 1 if groups <= MAX_GROUPS_PER_AXIS else ceil_div(groups, MAX_GROUPS_PER_AXIS)
    x = ceil_div(groups, y)
    words = [groups, x, 0, *firsts] if fault is None else [0, groups, x, 0, *firsts]
    layout: list[tuple[str, str | int]] = []
    for name, value in params.items():
        if isinstance(value, tuple):
            layout.append((name, len(value)))
            words += value
        elif isinstance(value, float):
            layout.append((name, "f32"))
            words.append(call_pure(_float_bits, value))
        else:
            layout.append((name, "u32"))
            words.append(value)
    if 4 * len(words) > MAX_PARAM_BYTES:
        raise UnsupportedError(
            f"The kernel {template} needs {4 * len(words)} bytes of uniforms, over the limit of "
            f"{MAX_PARAM_BYTES}. Use tensors of lower rank."
        )
    packing = f"<{len(words)}I{-4 * len(words) % ALIGNMENT}x"
    uniforms = call_pure(struct.pack, packing, *[word & 0xFFFFFFFF for word in words])
    given = tuple(constants.items())
    kernel = _kernel(template, operands, tuple(layout), given, fault is not None)
    slowdown = 1 if "tile" in constants else _UNTILED_SLOWDOWN
    if any(each.written and each.dtype.itemsize == 8 for each in operands):
        slowdown *= _WIDE_SLOWDOWN
    work = call_pure(
        max, flops * slowdown, _FLOPS_PER_BYTE * sum([nbytes for _, nbytes in extents])
    )
    return Dispatch(kernel, spans, uniforms, (x, y, 1), fault, title, given, flops, extents, work)


def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def split_dispatch(whole: Dispatch, groups: int, max_work: int) -> list[Dispatch]:
    """Its `groups` workgroups in even runs of at most `max_work`, as far as single ones allow."""
    if whole.work <= max_work:
        return [whole]
    # A run keeps to one axis, or its surplus workgroups would repeat those of the next.
    most = min(max(groups * max_work // whole.work, 1), MAX_GROUPS_PER_AXIS)
    count, parts = ceil_div(groups, most), []
    for first, end in itertools.pairwise(groups * at // count for at in range(count + 1)):
        uniforms = bytearray(whole.uniforms)
        struct.pack_into("<I", uniforms, 8 if whole.fault is None else 12, first)  # p.first_group
        parts.append(
            whole._replace(
                uniforms=bytes(uniforms),
                grid=(end - first, 1, 1),
                flops=whole.flops * end // groups - whole.flops * first // groups,
                work=whole.work * (end - first) // groups,
            )
        )
    return parts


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


def render(kernel: KernelKey, target: Target) -> str:
    """The kernel's WGSL: its declarations, then its template."""
    names: dict[str, object] = {
        "operands": {operand.name: operand for operand in kernel.operands},
        "params": dict(kernel.params),
        "reports_faults": kernel.reports_faults,
        "immediates": kernel.has_immediates(target),
        "subgroups": target.subgroups,
        "fast_math": target.fast_math,
        "wide_words": target.wide_words,
        "native_halves": target.native_halves,
        "exact_division": target.exact_division,
        "included": [],
        **dict(kernel.constants),
    }
    body = _render_jobs if "jobs" in names else render_template
    return render_template("common/prelude", names) + body(kernel.template, names)


def _render_jobs(template: str, names: dict[str, Any]) -> str:
    """The template once for each job, whose operands, uniforms and functions start with `jobN_`."""
    first = {
        table: {name[5:]: x for name, x in names[table].items() if name.startswith("job0_")}
        for table in ("operands", "params")
    }
    body = render_template(template, names | first)
    declared = "|".join(re.findall(r"^ *(?:fn|struct|alias|const) (\w+)", body, re.MULTILINE))
    places = re.compile(rf"(?<![.\w])(?:(?=(?:{declared})\b)|p\.|load_|store_)")
    copies = (places.sub(rf"\g<0>job{job}_", body) for job in range(names["jobs"]))
    return "".join(copies) + render_template("common/jobs", names)


def render_template(name: str, names: Mapping[str, object]) -> str:
    return _environment().get_template(f"{name}.wgsl").render(names)
