"""Guesses the inputs of a decoder's next step, so that it can be planned while the device works."""

from collections.abc import Mapping

from wgpu_runtime.compiler import Segment
from wgpu_runtime.dtypes import stand_in
from wgpu_runtime.ops import Value, dense_spec
from wgpu_runtime.runtime.congruence import value_key


def guess_next_step(
    segment: Segment,
    before: Mapping[str, Value],
    last: Mapping[str, Value],
    state: Mapping[str, Value],
) -> dict[str, Value] | None:
    """The imports after `before` and `last`: the new `state`, and masks one position longer.

    None if any other changed in another way, since a wrong guess only wastes time.
    """
    guess = {**last, **state}
    for name in last.keys() - state.keys():
        old, new, by_shape = before[name], last[name], name in segment.by_shape
        if value_key(old, by_shape) == value_key(new, by_shape):
            continue
        if name in segment.by_value or len(old.shape) != len(new.shape):
            return None
        if any(b - a not in (0, 1) for a, b in zip(old.shape, new.shape, strict=True)):
            return None
        shape = tuple(2 * b - a for a, b in zip(old.shape, new.shape, strict=True))
        spec = dense_spec(new.dtype, shape)
        guess[name] = Value(None, spec) if new.spec else Value(stand_in(shape, new.dtype))
    return guess
