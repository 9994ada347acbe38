"""NonMaxSuppression: sort each class by score, then suppress its candidates a block at a time."""

from typing import Any

from wgpu_runtime.dtypes import FLOATS, INT32, INT64, UINT32, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import fill, reshape
from wgpu_runtime.ops.index.selection import empty_up_to, for_each, suffix_sums
from wgpu_runtime.ops.reduce.sort import sort
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div

_BLOCK = 256
_WORDS = _BLOCK // 32


def _setting(given: Array | None) -> Any:
    return None if given is None or not given.size else given.flat[0].item()


@operator(
    "NonMaxSuppression",
    types=FLOATS,
    host=["most_boxes", "iou_threshold", "score_threshold"],
    reads_back=True,
)
def non_max_suppression(
    ctx: Context,
    boxes: View,
    scores: View,
    most_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> View:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InputError("it takes boxes [batch, count, 4] and scores [batch, classes, count]")
    batches, classes, length = scores.shape
    rows, limit = batches * classes, min(_setting(most_boxes) or 0, length)
    most_overlap, threshold = float(_setting(iou_threshold) or 0), _setting(score_threshold)
    if not 0 <= most_overlap <= 1:
        raise InputError(f"its iou_threshold is {most_overlap}, and must be from 0 to 1")
    if limit <= 0 or not rows:
        return ctx.empty((0, 3), INT64)
    flat = reshape(ctx, scores, (rows, length))
    scores, order = sort(ctx, flat, 1, descending=True, index_dtype=INT32)
    ends, counts = ctx.empty((rows,), UINT32), ctx.empty((rows,), INT32)
    params: dict[str, Param] = {
        "length": length,
        "limit": limit,
        "classes": classes,
        "has_threshold": threshold is not None,
        "threshold": float(threshold or 0),
        "most_overlap": most_overlap,
        "centered": center_point_box,
        "box_strides": boxes.strides,
    }
    tallies = {"ends": ends, "counts": counts}
    for_each(ctx, "image/suppression/candidates", rows, {"scores": scores}, tallies, params)
    kept = ctx.empty((rows, limit), UINT32)
    masks = ctx.empty((rows * _BLOCK * (_WORDS + 1),), UINT32)
    fill(ctx, masks, 0)
    sizes = {"block": _BLOCK, "words": _WORDS}
    longest = int(ctx.read(ends).max())
    for start in range(0, longest, _BLOCK):
        words, places = _WORDS + ceil_div(min(start, limit), 32), min(_BLOCK, longest - start)
        params.update(start=start, shape=(rows, words, places))
        reads = {"boxes": boxes, "scores": scores, "order": order, "kept": kept, **tallies}
        count = rows * words * places
        for_each(ctx, "image/suppression/overlaps", count, reads, {"masks": masks}, params, **sizes)
        reads, writes = (
            {"order": order, "ends": ends, "masks": masks},
            {"kept": kept, "counts": counts},
        )
        for_each(ctx, "image/suppression/keep", rows, reads, writes, params, **sizes)
    remaining, total = suffix_sums(ctx, counts)
    out = empty_up_to(ctx, (total, 3), INT64, 3 * kept.size)
    reads = {"kept": kept, "counts": counts, "remaining": remaining}
    params = {"limit": limit, "classes": classes, "total": total}
    for_each(ctx, "image/suppression/results", kept.size, reads, {"y": out}, params)
    return out
