"""A node on which the runtime and an oracle differ, and the questions that a rule may ask of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from fuzzing.agreement import difference, mismatches
from fuzzing.mutations import is_real

#: Put in place of odd values. Their spread shows a dependence through a clip or a maximum too.
_TAME = (0.75, -1.5, 90.0, -70.0, 0.01)


class Dispute(NamedTuple):
    node: onnx.NodeProto
    opset: int
    operands: list
    ours: list
    theirs: list
    tolerance: float
    #: ONNX Runtime has no kernel for it, so `theirs` is from onnx.reference.
    by_reference: bool
    #: `theirs` is from ONNX Runtime, and onnx.reference is on our side.
    reference_agrees: bool
    #: The same oracle's results for other operands and attributes, or None.
    ask: Callable

    def attribute(self, name, default=None):
        found = (onnx.helper.get_attribute_value(x) for x in self.node.attribute if x.name == name)
        return next(found, default)

    def operand(self, index):
        return self.operands[index] if index < len(self.operands) else None

    def reals(self):
        return [x.astype(np.float64) for x in self.operands if _is_real_array(x)]

    @property
    def has_same_shapes(self):
        return shapes_of(self.ours) == shapes_of(self.theirs)

    @property
    def has_extreme_factor(self):
        """An attribute that enters its arithmetic is 1e30, infinite or NaN."""
        kept = ("min", "max", "value", "extrapolation_value")
        factors = [n for x in self.node.attribute if x.name not in kept for n in (x.f, *x.floats)]
        return not (np.abs(factors) < 1e29).all()

    def ours_is(self, results):
        return results is not None and not difference(self.ours, results, self.tolerance)

    def differs_only(self, where):
        """`where(ours, theirs)`, of each result in float64, marks the elements that may differ."""
        return self._agrees_outside(
            where(x.astype(np.float64), y.astype(np.float64))
            for x, y in zip(self.ours, self.theirs, strict=True)
        )

    def differs_only_downstream_of(self, is_odd, integers=False):
        """Every element that does not depend on an operand's odd values is right.

        `is_odd(x)` marks them in a real operand, or with `integers` in any. An element depends
        on them if the oracle gives it another value when they change.
        """
        marks = [
            (_is_real_array(x) or (integers and x is not None)) and is_odd(x.astype(np.float64))
            for x in self.operands
        ]
        if not any(map(np.any, marks)) or not self.has_same_shapes:
            return False
        moved = [np.zeros(x.shape, bool) for x in self.theirs]
        for value in _TAME:
            tamed = [
                np.where(odd, np.array(value).astype(x.dtype), x) if np.any(odd) else x
                for x, odd in zip(self.operands, marks, strict=True)
            ]
            results = self.ask(tamed) or []
            if shapes_of(results) == shapes_of(self.theirs):
                for mask, x, y in zip(moved, results, self.theirs, strict=True):
                    mask |= x != y
        return self._agrees_outside(moved)

    def _agrees_outside(self, masks):
        if not self.has_same_shapes or any(
            getattr(x, "dtype", None) != getattr(y, "dtype", 0)
            for x, y in zip(self.ours, self.theirs, strict=True)
        ):
            return False
        # Only the elements that are held set the scale of the tolerance.
        held = (~np.broadcast_to(mask, x.shape) for mask, x in zip(masks, self.ours, strict=True))
        return not any(
            mismatches(x[kept], y[kept], self.tolerance).any()
            for x, y, kept in zip(self.ours, self.theirs, held, strict=True)
        )


def shapes_of(results):
    return [getattr(x, "shape", None) for x in results]


def _is_real_array(value):
    return isinstance(value, np.ndarray) and is_real(value)
