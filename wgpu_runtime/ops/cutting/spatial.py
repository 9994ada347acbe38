"""The halo that a tile of a picture needs, for convolutions, pools and resizing."""

import functools
from collections.abc import Sequence
from typing import Any

from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.windows import SlidingWindow, make_window, transposed_window
from wgpu_runtime.ops.cutting.demand import Demand, cut_rule
from wgpu_runtime.ops.cutting.movement import scaled
from wgpu_runtime.ops.image.resampling import Axis, Sampling
from wgpu_runtime.ops.image.resize import resample, resampling_of
from wgpu_runtime.ops.quantization.quantized_weight import QuantizedWeight
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div


def _geometry(attributes: dict[str, Any], *more: str) -> list[Any]:
    given = [attributes.get(name) for name in ("strides", "dilations", "pads")]
    return [*given, attributes.get("auto_pad", "NOTSET"), *map(attributes.get, more)]


def _fills(it: Demand, x: View, window: SlidingWindow) -> bool:
    """Not if an epilogue broadcasts the result, or the picture is empty."""
    return bool(x.size) and (x.shape[0], *window.output) == (it.shape[0], *it.shape[2:])


def _slide(it: Demand, x: View, window: SlidingWindow) -> bool:
    """Whether it can be cut. A tile is padded only where the picture ends."""
    if not _fills(it, x, window):
        return False
    it.link(0, (0, 0))
    before, after = list(window.pads_before), list(window.pads_after)
    for at, (stride, reach) in enumerate(zip(window.strides, window.reach, strict=True)):
        part, dim = it.wanted.get(at + 2), x.shape[at + 2]
        # With more padding, a tile might hold none of the picture.
        if part and 0 <= before[at] < reach and 0 <= after[at] < reach:
            low = part.start * stride - before[at]
            high = low + (len(part) - 1) * stride + reach
            before[at], after[at] = max(-low, 0), min(max(high - dim, 0), after[at])
            it.made[at + 2], it.reads[0][at + 2] = part, range(max(low, 0), min(high, dim))
    it.attributes.update(pads=(*before, *after), auto_pad="NOTSET")
    return True


@cut_rule("Conv")
def convolution(
    it: Demand, x: View, w: View | QuantizedWeight, *_: Any, group: int = 1, **more: Any
) -> None:
    if _slide(it, x, make_window(x, w.shape[2:], *_geometry(more))):
        if it.layer.op_type == "Conv" and group == 1:
            if w.shape[0] == it.shape[1]:
                it.link(1, (1, 0), (2, 0))
            it.link_pairs(1, 0)
        it.epilogue(3)


@cut_rule("ConvInteger")
def _integer_convolution(it: Demand, x: View, w: View, *_: Any, **more: Any) -> None:
    if _quantized_window(it, x, w, **more):
        it.epilogue(4)


@cut_rule("QLinearConv")
def _qlinear_convolution(it: Demand, x: View, *inputs: Any, **more: Any) -> None:
    _quantized_window(it, x, inputs[2], **more)


def _quantized_window(
    it: Demand, x: View, w: View, weight: QuantizedWeight | None = None, **more: Any
) -> bool:
    return _slide(it, x, make_window(x, (weight or w).shape[2:], *_geometry(more)))


@cut_rule("MaxPool AveragePool LpPool")
def _pool(it: Demand, x: View, *, kernel_shape: Sequence[int], **more: Any) -> None:
    if len(it.layer.outputs) == 1:  # MaxPool's indices count through the whole input.
        _slide(it, x, make_window(x, kernel_shape, *_geometry(more, "ceil_mode")))
        it.link(1, (0, 1))


@cut_rule("ConvTranspose")
def _transposed(it: Demand, x: View, w: View, *_: Any, **more: Any) -> None:
    window = transposed_window(x, w.shape[2:], *_geometry(more, "output_padding", "output_shape"))
    if not _fills(it, x, window) or min(window.pads_before) < 0:
        return
    it.link(0, (0, 0))
    before, after = [], []
    for at, (stride, reach) in enumerate(zip(window.strides, window.reach, strict=True)):
        part, final = it.along(at + 2), x.shape[at + 2] - 1
        low, high = part.start + window.pads_before[at], part.stop + window.pads_before[at]
        # The pixels whose windows reach the tile, and at least one that starts before it.
        first = min(max(ceil_div(low - reach + 1, stride), 0), low // stride, final)
        last = min((high - 1) // stride, final)
        it.made[at + 2], it.reads[0][at + 2] = part, range(first, last + 1)
        before.append(low - first * stride)
        after.append(last * stride + reach - high)
    it.attributes.update(
        pads=(*before, *after), auto_pad="NOTSET", output_padding=None, output_shape=None
    )
    it.epilogue(3)


@cut_rule("DepthToSpace SpaceToDepth")
def _blocks(it: Demand, x: View, *, blocksize: int, **_: Any) -> None:
    it.link(0, (0, 0))
    unit, own_unit = (blocksize, 1) if it.layer.op_type == "DepthToSpace" else (1, blocksize)
    for axis in (2, 3):
        scaled(it, axis, unit, axis, own_unit)


@cut_rule("Resize Upsample")
def _resize(it: Demand, x: View, *inputs: Any, **attributes: Any) -> None:
    """A tile samples at the very positions that the whole picture has there."""
    opset = 9 if it.layer.op_type == "Upsample" else it.layer.opset
    plan, sampling, outside = resampling_of(opset, x, *inputs, **attributes)
    it.broadcast([0], but=plan)
    for axis in plan.keys() & it.wanted.keys():
        it.made[axis] = part = it.wanted[axis]
        read = _taps(sampling, plan[axis]).positions[part.start : part.stop]
        it.reads[0][axis] = range(int(read.min()), int(read.max()) + 1)
        plan[axis] = plan[axis]._replace(part=part)
    it.run(_resampled, plan=tuple(plan.items()), sampling=sampling, outside=outside)


_taps = functools.lru_cache(maxsize=32)(Sampling.taps)


def _resampled(
    ctx: Context, x: View, *_: Any, plan: Sequence[tuple[int, Axis]], **more: Any
) -> View:
    return resample(ctx, x, dict(plan), **more)
