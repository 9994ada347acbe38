"""Lists a program's weights as they lie on the device."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from wgpu_runtime.compiler import Program, Step, StepInput, Use
from wgpu_runtime.graph import SMALL_ELEMENTS, Constant, Model, model_data
from wgpu_runtime.profiling.rows import TracedWeight
from wgpu_runtime.runtime import weight_bytes


def weight_rows(model: Model, program: Program, steps: Sequence[Step | None]) -> list[TracedWeight]:
    """Largest first. `steps` has the step of each of the trace's layers."""
    constants = program.constants
    stored = {constant.key: name for name, constant in model_data(model).constants().items()}

    def key_of(argument: StepInput) -> Hashable:
        return constants[argument.name].key, argument.packing

    readers = defaultdict[Hashable, dict[int, None]](dict)
    for index, step in enumerate(steps):
        for argument in _arguments(step) if step else ():
            if argument.name in constants:
                readers[key_of(argument)][index] = None
    distinct: dict[Hashable, StepInput] = {}
    for argument in program.device_constants():
        distinct.setdefault(key_of(argument), argument)
    sizes = {x: weight_bytes(x, constants[x.name]) for x in distinct.values()}
    rows: list[TracedWeight] = []
    firsts: dict[Hashable, int] = {}
    for argument in sorted(sizes, key=lambda x: -sizes[x]):
        constant = constants[argument.name]
        roots = _roots(constant)
        sources = tuple(stored[x.key] for x in roots if x.key in stored)
        # One that is as large as all that it came from is a rearrangement, and not a part.
        large = [x for x in roots if x.size > SMALL_ELEMENTS]
        is_whole = large and constant.size >= sum(x.size for x in large)
        first = firsts.setdefault(frozenset(x.key for x in large), len(rows)) if is_whole else None
        rows.append(
            TracedWeight(
                " + ".join(stored[x.key] for x in large or roots if x.key in stored)
                or argument.name,
                constant.shape,
                constant.dtype.name,
                sizes[argument],
                argument.packing is not None,
                sources,
                tuple(readers[key_of(argument)]),
                None if first == len(rows) else first,
            )
        )
    return rows


def _arguments(step: Step) -> Iterator[StepInput]:
    if step.control:
        yield from (StepInput(name, Use.DEVICE) for name in step.layer.inputs)
    elif not step.bodies:  # The layers of a branch have rows of their own.
        yield from (x for x in step.arguments if x and x.use is Use.DEVICE)


def _roots(constant: Constant) -> list[Constant]:
    """The constants that it derives from, and that derive from none."""
    seen, stack = dict[Constant, None](), [constant]
    while stack:
        if (top := stack.pop()) not in seen:
            seen[top] = None
            stack += reversed(top.parents)
    return [x for x in seen if not x.parents]
