"""The geometry of a sliding window, shared by convolution and pooling."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wgpu_runtime.dtypes import Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.view import View, halves, widest_axis
from wgpu_runtime.sizes import ceil_div

_AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class SlidingWindow(NamedTuple):
    """The geometry of a convolution or pool. Each field has an entry for each spatial axis."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape
    pads_after: Shape
    output: Shape

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.kernel) == 1 and not any(self.pads_before + self.pads_after)

    @property
    def reach(self) -> Shape:
        """The kernel's extent with its dilation."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.kernel, self.dilations, strict=True))

    def params(self, x: View) -> dict[str, Param]:
        return {
            "input": x.shape[2:],
            "kernel": self.kernel,
            "stride": self.strides,
            "dilation": self.dilations,
            "pad": self.pads_before,
        }


def _checked(
    x: View,
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[Shape, Shape, Shape]:
    """The strides, dilations and pads, with their defaults."""
    rank = len(kernel)
    steps, gaps = tuple(strides or (1,) * rank), tuple(dilations or (1,) * rank)
    amounts = tuple(pads if pads and auto_pad in ("NOTSET", "") else (0,) * 2 * rank)
    if not rank or {x.ndim - 2, len(steps), len(gaps), len(amounts) / 2} != {rank}:
        raise InputError(
            f"its kernel {tuple(kernel)}, strides, dilations or pads have the wrong rank"
        )
    if min(*kernel, *steps, *gaps) < 1 or auto_pad not in _AUTO_PADS:
        raise InputError("its kernel, strides and dilations must be positive, and auto_pad valid")
    return steps, gaps, amounts


def make_window(
    x: View,
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> SlidingWindow:
    rank = len(kernel)
    steps, gaps, amounts = _checked(x, kernel, strides, dilations, pads, auto_pad)
    before, after, output = list(amounts[:rank]), list(amounts[rank:]), []
    for axis, (dim, size, step, gap) in enumerate(
        zip(x.shape[2:], kernel, steps, gaps, strict=True)
    ):
        reach = (size - 1) * gap + 1
        if auto_pad.startswith("SAME"):
            total = max((ceil_div(dim, step) - 1) * step + reach - dim, 0)
            before[axis] = (total + (auto_pad == "SAME_LOWER")) // 2
            after[axis] = total - before[axis]
        room = dim + before[axis] + after[axis] - reach
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode and (count - 1) * step >= dim + before[axis]:
            count -= 1  # A window may not start in the padding at the end.
        if count < (1 if dim else 0):
            raise InputError(f"a window of {reach} does not fit a padded length of {room + reach}")
        output.append(count)
    return SlidingWindow(tuple(kernel), steps, gaps, tuple(before), tuple(after), tuple(output))


def transposed_window(
    x: View,
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> SlidingWindow:
    """The window of a transposed convolution: `x` has an element for each window over `output`."""
    rank = len(kernel)
    steps, gaps, amounts = _checked(x, kernel, strides, dilations, pads, auto_pad)
    added, wanted = output_padding or (0,) * rank, tuple(output_shape or ())
    if len(added) != rank or len(wanted) not in (0, rank, rank + 2):
        raise InputError("its output_padding or output_shape has the wrong rank")
    before, after, output = list(amounts[:rank]), list(amounts[rank:]), []
    for axis, dim in enumerate(x.shape[2:]):
        full = (dim - 1) * steps[axis] + (kernel[axis] - 1) * gaps[axis] + 1 + added[axis]
        if wanted or auto_pad.startswith("SAME"):
            total = full - (wanted[axis - rank] if wanted else min(dim * steps[axis], full))
            before[axis] = (max(total, 0) + (auto_pad != "SAME_UPPER")) // 2
            after[axis] = total - before[axis]
        output.append(full - before[axis] - after[axis])
    if min(output) < 0:
        raise InputError(f"its result would have the shape {tuple(output)}")
    return SlidingWindow(tuple(kernel), steps, gaps, tuple(before), tuple(after), tuple(output))


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def window_pieces(
    window: SlidingWindow, x: View, outputs: Sequence[View], limit: int, cut_channels: bool = False
) -> Iterator[tuple[SlidingWindow, View, Sequence[View]]]:
    """Cut the work until `x` and all `outputs`, which have the result's shape, fit a binding.

    A piece's pads may be negative: its window then starts inside its part of `x`.
    """
    largest = max(x, *outputs, key=lambda view: view.span_bytes)
    lengths = [
        1 if axis == 1 and not cut_channels else n for axis, n in enumerate(outputs[0].shape)
    ]
    axis = widest_axis(largest.restrided(lengths, largest.strides))
    if largest.span_bytes <= limit or lengths[axis] == 1 or not largest.strides[axis]:
        yield window, x, outputs
        return
    for start, count in halves(lengths[axis]):
        parts = [view.sliced(axis, start, count) for view in outputs]
        if axis < 2:
            yield from window_pieces(
                window, x.sliced(axis, start, count), parts, limit, cut_channels
            )
            continue
        at, dim = axis - 2, x.shape[axis]
        low = start * window.strides[at] - window.pads_before[at]
        high = (
            low + (count - 1) * window.strides[at] + (window.kernel[at] - 1) * window.dilations[at]
        )
        first, last = (min(max(position, 0), dim - 1) for position in (low, high))
        part = window._replace(
            pads_before=_with(window.pads_before, at, first - low),
            pads_after=_with(window.pads_after, at, window.pads_after[at] + dim - 1 - last),
            output=_with(window.output, at, count),
        )
        source = x.sliced(axis, first, last - first + 1)
        yield from window_pieces(part, source, parts, limit, cut_channels)


def _with(values: Shape, index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])


class ChannelLanes(NamedTuple):
    """The thread grid and strides of a kernel over x and y, both [N, C, ...]."""

    #: The channels per thread: 4 or 1. The other fields count in these units.
    lanes: int
    shape: Shape
    x_strides: Shape
    y_strides: Shape

    @classmethod
    def of(cls, x: View, y: View, in_vectors: bool = True) -> "ChannelLanes":
        fits = in_vectors and y.shape[1] % 4 == 0 and x.has_vectors(1) and y.has_vectors(1)
        lanes = 4 if fits else 1
        x_strides, y_strides = (
            tuple(stride if axis == 1 else stride // lanes for axis, stride in enumerate(v.strides))
            for v in (x, y)
        )
        return cls(lanes, _with(y.shape, 1, y.shape[1] // lanes), x_strides, y_strides)

    @property
    def vectors(self) -> tuple[str, ...]:
        return ("x", "y") if self.lanes == 4 else ()


def order_like(x: View) -> Shape:
    """The memory order for a result of `x`: channels-last if `x` is, and else row-major."""
    return channels_last(x.ndim) if x.strides[1] == 1 and x.shape[1] > 1 else tuple(range(x.ndim))
