"""What a user's compute shader takes: its bindings, overrides and workgroup size."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from wgpu_runtime.custom.wgsl_evaluation import Evaluator
from wgpu_runtime.custom.wgsl_syntax import Declaration, Module
from wgpu_runtime.custom.wgsl_types import Type
from wgpu_runtime.errors import Error, InputError

#: Values for `override` declarations, by name.
Overrides: TypeAlias = tuple[tuple[str, float], ...]


class Binding(NamedTuple):
    name: str
    type: Type
    is_uniform: bool
    written: bool


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """Only what the entry point uses counts, since one module may serve several."""

    module: Module
    function: Declaration
    used: tuple[Declaration, ...]
    bindings: dict[str, Binding]
    overrides: tuple[str, ...]
    #: The overrides that have no default.
    required: frozenset[str]

    @property
    def title(self) -> str:
        return f"the kernel {self.function.name!r}"

    def type_of_override(self, name: str) -> Type:
        # The type may come from a default that is computed from other overrides.
        evaluator = Evaluator(self.module, dict.fromkeys(self.required, 1))
        with reading():
            return evaluator.type_of_override(self.module.declarations[name])

    @property
    def has_loops(self) -> bool:
        tokens = self.module.tokens
        return any({"for", "while", "loop"}.intersection(tokens[x.at : x.end]) for x in self.used)


class Workgroup(NamedTuple):
    size: tuple[int, ...]
    variables: dict[str, Type]


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Source reaches the parser unchecked where there is no adapter, or from a model's file."""
    try:
        yield
    except Error:
        raise
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise InputError(
            f"The kernel's source cannot be read as WGSL ({error}). Check its declarations."
        ) from error


@functools.lru_cache(maxsize=256)
def reflect(source: str, entry_point: str | None) -> EntryPoint:
    with reading():
        module = Module(source)
        function = _choose_entry_point(module, entry_point)
        used, evaluator = module.reachable_from(function), Evaluator(module, {})
        bindings = {}
        for variable in (x for x in used if "binding" in x.attributes):
            of, qualifiers = evaluator.type_at(variable.at + 2), module.qualifiers(variable)
            access = "uniform" in qualifiers, "read_write" in qualifiers
            bindings[variable.name] = Binding(variable.name, of, *access)
        overrides = [x for x in used if x.keyword == "override"]
        names = tuple(x.name for x in overrides)
        required = frozenset(x.name for x in overrides if "=" not in module.tokens[x.at : x.end])
        return EntryPoint(module, function, tuple(used), bindings, names, required)


@functools.lru_cache(maxsize=256)
def workgroup_of(entry: EntryPoint, overrides: Overrides) -> Workgroup:
    with reading():
        evaluator = Evaluator(entry.module, dict(overrides))
        given = evaluator.list_at(entry.function.attributes["workgroup_size"].argument)
        size = (*map(int, given), 1, 1, 1)[:3]
        if min(size) < 1:
            raise InputError(f"The workgroup size of {entry.title} is {size}. Use 1 or more.")
        variables = {
            x.name: evaluator.type_at(x.at + 2)
            for x in entry.used
            if x.keyword == "var" and "workgroup" in entry.module.qualifiers(x)
        }
    return Workgroup(size, variables)


def largest_thread_variable(entry: EntryPoint, overrides: Overrides) -> int:
    """In bytes, among those whose type is spelled out with the module's own constants."""
    tokens, sizes = entry.module.tokens, [0]
    evaluator = Evaluator(entry.module, dict(overrides))
    for at in (at for x in entry.used for at in range(x.start, x.end) if tokens[at] == "var"):
        has_space = tokens[at + 1] == "<"
        if not has_space or tokens[at + 2] in ("function", "private"):
            with contextlib.suppress(Error), reading():
                sizes.append(evaluator.type_at(at + (6 if has_space else 3)).size)
    return max(sizes)


def _choose_entry_point(module: Module, wanted: str | None) -> Declaration:
    found = {name: x for name, x in module.declarations.items() if "compute" in x.attributes}
    if not found:
        raise InputError(
            "The WGSL has no entry point. Mark a function with @compute @workgroup_size(64)."
        )
    name = next(iter(found)) if wanted is None and len(found) == 1 else wanted
    if name not in found:
        problem = "several entry points" if wanted is None else f"no entry point {wanted!r}"
        raise InputError(
            f"The WGSL has {problem}. Pass as entry_point one of: {', '.join(map(repr, found))}."
        )
    return found[name]
