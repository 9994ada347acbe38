"""Fits a user's shader to the runtime's one bind group, and keeps WGSL's promises.

Every edit stays within its lines and additions go at the end, so line numbers hold.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from wgpu_runtime.custom.reflection import EntryPoint, Overrides, workgroup_of
from wgpu_runtime.custom.wgsl_evaluation import Evaluator
from wgpu_runtime.custom.wgsl_types import Type
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu import render_template

_OWN = "wgpu_runtime_"
ENTRY_POINT = f"{_OWN}main"
#: The built-in values that the added code itself reads.
_BUILTINS = {
    "local_invocation_index": "u32",
    **dict.fromkeys(("local_invocation_id", "workgroup_id", "num_workgroups"), "vec3<u32>"),
}
_UNFOLDED = ("num_workgroups", "workgroup_id", "global_invocation_id")


class Variant(NamedTuple):
    """A user's kernel as one call needs it, and so the key of its pipeline."""

    entry: EntryPoint
    constants: Overrides
    #: The bindings in order: uniforms that travel with the command, then those in buffers.
    uniforms: tuple[str, ...]
    buffers: tuple[str, ...]
    #: The arrays whose binding has more elements than their tensor, and how many more.
    padded: tuple[tuple[str, int], ...]
    #: The grid is too long along an axis, so a last uniform holds the true one.
    folded: bool
    #: Bind all as `read_write`, because some that are read share a buffer with a written one.
    all_writable: bool = False


def rewrite(variant: Variant) -> str:
    """The source with an entry point ENTRY_POINT, which calls the user's."""
    module = variant.entry.module
    edits = dict(_bindings(variant)) | dict(_lengths(variant))
    additions = _entry_point(variant, edits)
    parts: list[str] = []
    position = 0
    for at in sorted(edits):
        parts += module.source[position : module.offsets[at]], edits[at]
        position = module.offsets[at] + len(module.tokens[at])
    return "".join(parts) + module.source[position:] + "\n" + additions


def _replaced(start: int, end: int, text: str = "") -> Iterator[tuple[int, str]]:
    yield start, text or " "
    yield from ((at, " ") for at in range(start + 1, end))


def _bindings(variant: Variant) -> Iterator[tuple[int, str]]:
    entry, tokens = variant.entry, variant.entry.module.tokens
    order = [*variant.uniforms, *[""] * variant.folded, *variant.buffers]
    for number, (name, variable) in enumerate(entry.module.declarations.items()):
        if "binding" in variable.attributes:
            group, binding = (0, order.index(name)) if name in order else (1, number)
            yield from _replaced(*variable.attributes["group"], f"@group({group})")
            yield from _replaced(*variable.attributes["binding"], f"@binding({binding})")
        if "id" in variable.attributes:  # So that every override goes by its name.
            yield from _replaced(*variable.attributes["id"])
        if name in variant.buffers:
            access = (
                "read_write" if variant.all_writable or entry.bindings[name].written else "read"
            )
            yield from _replaced(variable.start + 1, variable.at, f"<storage, {access}> ")
    for at, token in enumerate(tokens if variant.all_writable else ()):
        if token == "ptr" and tokens[at + 2] == "storage":
            end, depth = at + 1, 1
            while depth:
                end += 1
                depth += (tokens[end] == "<") - (tokens[end] == ">")
            if tokens[end - 2 : end] == [",", "read"]:
                yield end - 1, "read_write"
            elif tokens[end - 1] != "read_write":
                yield end, ", read_write>"


def _lengths(variant: Variant) -> Iterator[tuple[int, str]]:
    entry, module, padded = variant.entry, variant.entry.module, dict(variant.padded)
    for function in entry.used if padded else ():
        references = set(module.references(function))
        for at in range(function.at, function.end):
            if module.tokens[at] != "arrayLength":
                continue
            if at + 3 not in references:
                raise UnsupportedError(
                    f"The tensor for {min(padded)!r} is too short to bind as it is, so "
                    f"line {module.line_of(at)} of {entry.title} must name its array directly: "
                    "write arrayLength(&name)."
                )
            if module.tokens[at + 3] in padded:
                yield at, "(arrayLength"
                yield module.past(at + 1) - 1, f") - {padded[module.tokens[at + 3]]}u)"


def _entry_point(variant: Variant, edits: dict[int, str]) -> str:
    """Adds the edits that make the user's entry point a plain function."""
    entry, module = variant.entry, variant.entry.module
    evaluator = Evaluator(module, dict(variant.constants))
    builtins = dict(_BUILTINS)

    def arguments(opener: int, is_struct: bool) -> str:
        values = []
        for _, of, attributes in evaluator.fields(opener):
            if "builtin" not in attributes:
                values.append(f"{of.name}({arguments(module.declarations[of.name].at + 1, True)})")
                continue
            name = module.tokens[attributes["builtin"].argument]
            builtins[name] = of.name
            values.append(_OWN + "true_" * (variant.folded and name in _UNFOLDED) + name)
            if not is_struct:
                edits.update(_replaced(*attributes["builtin"]))
        return ", ".join(values)

    call = f"{entry.function.name}({arguments(entry.function.at + 1, False)});"
    for name in ("compute", "workgroup_size"):
        edits.update(_replaced(*entry.function.attributes[name]))
    size, variables = workgroup_of(entry, variant.constants)
    names = {
        "own": _OWN,
        "call": call,
        "builtins": builtins,
        "size": ", ".join(f"{count}u" for count in size),
        "threads": math.prod(size),
        "folded": variant.folded,
        "grid_binding": len(variant.uniforms),
        "leaves": [leaf for name, of in variables.items() for leaf in _leaves(name, of, 1)],
    }
    return render_template("custom/entry_point", names)


def _leaves(place: str, of: Type, copies: int) -> Iterator[tuple[str, Type, int]]:
    """Each plain member of a variable: the place of its `i`th copy, its type, and the copies."""
    if of.kind == "array":
        assert of.element is not None and of.count is not None
        inner = f"{place}[{_OWN}i / {copies}u % {of.count}u]"
        yield from _leaves(inner, of.element, copies * of.count)
    elif of.kind == "struct":
        for member in of.members:
            yield from _leaves(f"{place}.{member.name}", member.type, copies)
    else:
        yield place, of, copies
