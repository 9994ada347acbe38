"""`Demand`: a part of one layer's result, and what it takes to compute just that."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from wgpu_runtime.dtypes import Shape
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.view import View

#: A part of a tensor: the positions along each axis that is cut. The other axes are whole.
Box: TypeAlias = dict[int, range]


def shape_of(box: Box, shape: Shape) -> Shape:
    return tuple([len(box[axis]) if axis in box else dim for axis, dim in enumerate(shape)])


def hull(a: Box, b: Box) -> Box:
    """The smallest box that holds both."""
    shared = (axis for axis in a if axis in b)
    return {x: range(min(a[x].start, b[x].start), max(a[x].stop, b[x].stop)) for x in shared}


def within(box: Box, held: Box) -> Box:
    """Where `box` lies in a tensor that has only the part `held`."""
    starts = {axis: held[axis].start if axis in held else 0 for axis in box}
    return {x: range(y.start - starts[x], y.stop - starts[x]) for x, y in box.items()}


def cropped(view: View, box: Box) -> View:
    for axis, part in box.items():
        view = view.sliced(axis, part.start, len(part))
    return view


def slices(box: Box, rank: int) -> tuple[Any, ...]:
    """The box as an index into an array."""
    parts = (slice(box[x].start, box[x].stop) if x in box else slice(None) for x in range(rank))
    return *parts, ...


class Demand:
    """It starts with all of the inputs and all of the result, which an operator's rule narrows.

    A layer with several results may be cut only along axes that are the same in all of them.
    """

    def __init__(
        self, inputs: Sequence[Any], shapes: Sequence[Shape], wanted: Box, layer: Layer
    ) -> None:
        self._inputs, self.wanted, self.layer = inputs, wanted, layer
        #: Of all results, and of the first.
        self.shapes, self.shape = shapes, shapes[0]
        #: The part that will be computed, which holds what is wanted.
        self.made: Box = {}
        self.reads: list[Box] = [{} for _ in inputs]
        #: For the part: attributes that replace the layer's, or another function with its own.
        self.attributes: dict[str, Hashable] = {}
        self.function: Callable[..., Any] | None = None

    def along(self, axis: int) -> range:
        return self.wanted.get(axis) or range(self.shape[axis])

    def link(self, axis: int, *operands: tuple[int, int]) -> None:
        """Each position of the result's `axis` reads the same one of these (input, axis) alone.

        An operand that is left out, or that broadcasts along the axis, stays whole.
        """
        axis += len(self.shape) * (axis < 0)
        if (part := self.wanted.get(axis)) is None:
            return
        self.made[axis] = part
        for at, own in operands:
            x = self._inputs[at] if at < len(self._inputs) else None
            if isinstance(x, View) and -x.ndim <= own < x.ndim and x.shape[own] == self.shape[axis]:
                self.reads[at][own % x.ndim] = part

    def link_pairs(self, axis: int, own: int) -> None:
        """In a gated unit, each position of `axis` reads two along the weight's `own` axis."""
        if (part := self.wanted.get(axis)) and self._inputs[1].shape[own] == 2 * self.shape[axis]:
            self.made[axis], self.reads[1][own] = part, range(2 * part.start, 2 * part.stop)

    def broadcast(self, inputs: Iterable[int] | None = None, but: Collection[int] = ()) -> None:
        """Link all axes `but` some to these inputs, or to all, as broadcasting aligns them."""
        rank, chosen = len(self.shape), range(len(self._inputs)) if inputs is None else [*inputs]
        for axis in self.wanted:
            if axis not in but and axis - rank not in but:
                self.link(axis, *[(at, axis - rank) for at in chosen])

    def epilogue(self, first: int) -> None:
        """The inputs from `first` on broadcast to the result. Call it last."""
        wanted, self.wanted = self.wanted, dict(self.made)
        self.broadcast(range(first, len(self._inputs)))
        self.wanted = wanted

    def run(self, function: Callable[..., Any], **attributes: Hashable) -> None:
        """Compute the part by `function(ctx, *inputs, **attributes)`, in place of the operator."""
        self.function, self.attributes = function, attributes


#: `rule(demand, *inputs, **attributes)` for each domain and operator. It is given what the operator
#: is, with a packed weight in the shape that the model has. Without one, a layer is never cut.
CUT_RULES: dict[tuple[str, str], Callable[..., None]] = {}


def cut_rule(op_types: str, domain: str = "") -> Callable[[Callable[..., None]], Any]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        CUT_RULES.update(((domain, op_type), function) for op_type in op_types.split())
        return function

    return register
