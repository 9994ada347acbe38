"""Pooling over regions of interest. The number of regions compiles nothing."""

import math
from collections.abc import Hashable, Sequence

from wgpu_runtime.dtypes import FLOATS, INT32, INT64
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.windows import ChannelLanes, order_like
from wgpu_runtime.ops.elementwise.kernel import THREADS, copy
from wgpu_runtime.ops.index.addresses import check_indices
from wgpu_runtime.ops.reals import REALS
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, halves, widest_axis
from wgpu_runtime.sizes import ceil_div

#: The part of a driver's loop limit that is reserved for a thread's other loops.
_SPARE_ROUNDS = 100


@operator("RoiAlign", types=FLOATS | {INT32, INT64}, float64=True)
def roi_align(
    ctx: Context,
    x: View,
    rois: View,
    batch_indices: View,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> View:
    check_indices(batch_indices)
    default = "half_pixel" if ctx.opset >= 16 else "output_half_pixel"
    transformation = (coordinate_transformation_mode or default).lower()
    mode = mode.lower()
    if mode not in ("avg", "max") or transformation not in ("half_pixel", "output_half_pixel"):
        raise InputError(f"there is no mode {mode!r} with the transformation {transformation!r}")
    if batch_indices.ndim != 1 or rois.shape != (batch_indices.size, 4):
        raise InputError("it needs four numbers and a batch index for each region")
    own: dict[str, Param] = {
        "scale": float(spatial_scale),
        "samples": max(sampling_ratio, 0),
        "index_stride": batch_indices.strides[0],
    }
    regions, bins = {"rois": rois, "indices": batch_indices}, (output_height, output_width)
    constants = {"is_max": mode == "max", "is_half_pixel": transformation == "half_pixel"}
    return _pool_regions(ctx, "image/roi_align", x, regions, bins, own, **constants)


@operator("MaxRoiPool", types=FLOATS, float64=True)
def max_roi_pool(
    ctx: Context, x: View, rois: View, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> View:
    if rois.shape[1:] != (5,):
        raise InputError("it needs a batch index and four numbers for each region")
    own: dict[str, Param] = {"scale": float(spatial_scale)}
    return _pool_regions(ctx, "image/roi_pool", x, {"rois": rois}, tuple(pooled_shape), own)


def _pool_regions(
    ctx: Context,
    template: str,
    x: View,
    regions: dict[str, View],
    bins: tuple[int, ...],
    own: dict[str, Param],
    **constants: Hashable,
) -> View:
    if not {x.dtype, regions["rois"].dtype} <= REALS:
        raise InputError("its images and regions must be floats")
    if x.ndim != 4 or len(bins) != 2 or min(bins) < 1:
        raise InputError("it needs images of rank 4, and a positive height and width to give")
    limit, rounds, images = ctx.target.max_span, ctx.target.max_loop_rounds, x.shape[0]
    if x.sliced(0, 0, 1).span_bytes > limit and not x.is_dense:
        x = copy(ctx, x)  # Only then can it be cut between channels.
    order = order_like(x)
    out = ctx.empty((regions["rois"].shape[0], x.shape[1], *bins), x.dtype, order)
    if out.size and not x.size:
        raise InputError("it has regions but no pixels")
    fault = "a region's batch index is out of range"
    if rounds:
        fault += ", or a bin has more pixels than this adapter's driver lets a thread loop over"
    work = [(x, 0, regions, out)] if out.size else []
    while work:
        x, first_image, regions, part = work.pop()
        largest = max(x, part, key=lambda view: view.span_bytes)
        axis = widest_axis(largest, 2)
        if largest.span_bytes > limit and largest.shape[axis] > 1:
            for start, count in halves(largest.shape[axis]):
                if axis == 1:
                    work.append(
                        (
                            x.sliced(1, start, count),
                            first_image,
                            regions,
                            part.sliced(1, start, count),
                        )
                    )
                elif largest is x:
                    work.append((x.sliced(0, start, count), first_image + start, regions, part))
                else:
                    some = {name: view.sliced(0, start, count) for name, view in regions.items()}
                    work.append((x, first_image, some, part.sliced(0, start, count)))
            continue
        layout = ChannelLanes.of(x, part, regions["rois"].dtype in FLOATS)
        params: dict[str, Param] = {
            "count": math.prod(layout.shape),
            "shape": tuple(layout.shape[axis] for axis in order),
            "y_strides": tuple(layout.y_strides[axis] for axis in order),
            "x_strides": layout.x_strides,
            "rois_strides": regions["rois"].strides,
            "input": x.shape,
            "images": images,
            "first_image": first_image,
            "bins": bins,
            "most_rounds": rounds - _SPARE_ROUNDS if rounds else 0,
            **own,
        }
        ctx.dispatch(
            template,
            ceil_div(math.prod(layout.shape), THREADS),
            {"x": x, **regions},
            {"y": part},
            params,
            vectors=layout.vectors,
            fault=f"{fault}. Check the regions.",
            flops=None,
            order=order,
            **constants,
        )
    return out
