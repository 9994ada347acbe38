"""WGSL's types, with their layout in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import DType
from wgpu_runtime.sizes import round_up

SCALARS: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "fiu" for bits in (16, 32, 64)},
}


class Member(NamedTuple):
    name: str
    type: "Type"
    offset: int


@dataclass(frozen=True)
class Type:
    #: "scalar", "atomic", "vector", "matrix", "array" or "struct".
    kind: str
    name: str
    #: An array of open length counts as one element.
    size: int
    align: int
    #: The types of the scalars in it, and how many bytes they fill. The rest is padding.
    scalars: frozenset[DType]
    filled: int
    #: Of a vector, an array, or a matrix, whose elements are its columns.
    element: "Type | None" = None
    #: None if the bound buffer decides it.
    count: int | None = 1
    members: tuple[Member, ...] = ()

    @property
    def stride(self) -> int:
        """From one of these to the next in an array."""
        return round_up(self.size, self.align)

    @property
    def dtype(self) -> DType:
        """That of its scalars, where they have just one."""
        (dtype,) = self.scalars
        return dtype

    def parts(self) -> Iterator["Type"]:
        """It and every type within it."""
        yield self
        for inner in [self.element] if self.element else [x.type for x in self.members]:
            yield from inner.parts()

    def has(self, kind: str) -> bool:
        return any(part.kind == kind for part in self.parts())

    def open_end(self) -> tuple[int, "Type"] | None:
        """The offset and the element type of its array of open length."""
        offset, last = (
            (self.members[-1].offset, self.members[-1].type) if self.members else (0, self)
        )
        return (offset, last.element) if last.element and last.count is None else None


def scalar(name: str) -> Type:
    size = 4 if name == "bool" else SCALARS[name].itemsize
    return Type("scalar", name, size, size, frozenset({SCALARS[name]}), size)


def atomic(of: Type) -> Type:
    return Type("atomic", f"atomic<{of.name}>", of.size, of.align, of.scalars, of.size)


def _repeated(kind: str, name: str, of: Type, count: int | None, align: int) -> Type:
    times = count or 1
    return Type(kind, name, times * of.stride, align, of.scalars, times * of.filled, of, count)


def vector(of: Type, count: int) -> Type:
    return _repeated("vector", f"vec{count}<{of.name}>", of, count, (count + count % 2) * of.size)


def matrix(of: Type, columns: int, rows: int) -> Type:
    column = vector(of, rows)
    return _repeated("matrix", f"mat{columns}x{rows}<{of.name}>", column, columns, column.align)


def array(of: Type, count: int | None) -> Type:
    name = f"array<{of.name}>" if count is None else f"array<{of.name}, {count}>"
    return _repeated("array", name, of, count, of.align)


def structure(name: str, fields: list[tuple[str, Type, int, int]]) -> Type:
    """Each field has a name, a type, an alignment and a size."""
    members, end = [], 0
    for field, of, align, size in fields:
        members.append(Member(field, of, round_up(end, align)))
        end = members[-1].offset + size
    size = round_up(end, max(field[2] for field in fields))
    # Unlike the specification, wgpu lets @align pad a struct but not raise its own alignment.
    align = max(member.type.align for member in members)
    scalars = frozenset().union(*(member.type.scalars for member in members))
    filled = sum(member.type.filled for member in members)
    return Type("struct", name, size, align, scalars, filled, None, 1, (*members,))


def glsl_layout(of: Type, is_uniform: bool) -> tuple[int, int] | None:
    """Its alignment and size by GLSL's rules, or None if they move any part of it.

    wgpu's OpenGL backend leaves the layout to GLSL: std140 for uniforms, and else std430.
    """
    align, end = 16 if is_uniform else 1, 0
    if of.element and of.kind != "vector":
        if not (inner := glsl_layout(of.element, is_uniform)):
            return None
        align = max(align, inner[0])
        return (align, of.size) if round_up(inner[1], align) == of.element.stride else None
    for member in of.members:
        inner = glsl_layout(member.type, is_uniform)
        if not inner or round_up(end, inner[0]) != member.offset:
            return None
        align, end = max(align, inner[0]), member.offset + inner[1]
    return (align, round_up(end, align)) if of.members else (of.align, of.size)
