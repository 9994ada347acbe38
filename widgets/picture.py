"""Static SVG pictures, for where widgets do not render."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from wgpu_runtime.profiling import (
    Comparison,
    Trace,
    TracedTensor,
    details_of,
    reserved_bytes,
    title_of_trace,
    totals_by_name,
)
from wgpu_runtime.sizes import format_bytes, format_seconds

from .assets import PALETTE
from .markup import Markup, tag

_WIDTH, _LEFT, _ACROSS = 880, 84, 780
_INK, _GRID = "#1c2128", "#d5dbe1"


def picture(trace: Trace) -> str:
    """The findings, the memory map and the live bytes, on white so that it reads in any theme."""
    live, edges = trace.live_bytes, _edges(trace)
    without_reuse = sum(tensor.nbytes for tensor in trace.tensors)
    summary = (
        f"{format_bytes(trace.peak_bytes)} reserved · live peak "
        f"{format_bytes(max(live, default=0))} at layer {trace.peak_layer} · "
        f"{format_bytes(without_reuse)} without reuse"
    ) + f" · {format_bytes(trace.weight_bytes)} of weights" * bool(trace.weight_bytes)
    return _svg(
        474,
        summary,
        tag("rect", width="100%", height="100%", fill="#fff"),
        tag(
            "g",
            _label(12, 22, title_of_trace(trace)[-90:] or "Trace", font_weight=600, font_size=15),
            _label(12, 41, summary),
            _label(12, 58, " · ".join(_findings(trace))),
            *_memory_map(trace, edges, floor=328, height=230),
            *_live_bytes(trace, edges, floor=446, height=84),
            _label(_LEFT, 464, "layer 0"),
            _label(_LEFT + _ACROSS, 464, max(len(live) - 1, 0), text_anchor="end"),
            fill=_INK,
        ),
    )


def _findings(trace: Trace) -> Iterator[str]:
    if trace.latency:
        yield f"{format_seconds(trace.latency.total)} a run"
    for layer, _, seconds in totals_by_name(trace.layers)[:1]:
        if seconds:
            cost = format_seconds(seconds) + " with warm-up" * layer.warm_up
            yield f"slowest layer {layer.name[-48:]} ({layer.op_type}, {cost})"
    details = details_of(trace)
    if details["first_nan"]:
        yield f"first NaN at layer {details['first_nan']['layer']}"
    elif details["nan_outputs"] is not None:
        yield f"{'NaN' if details['nan_outputs'] else 'no NaN'} in the outputs"


def _edges(trace: Trace) -> list[float]:
    """Where each layer starts, and the last ends. As in the explorer, idle ones have no width."""
    starts = {tensor.first for tensor in trace.tensors}
    layers = enumerate(trace.layers)
    widths = [bool(x.dispatches or not x.sources or at in starts) for at, x in layers]
    scale = _ACROSS / max(sum(widths), 1)
    return [_LEFT + scale * before for before in itertools.accumulate(widths, initial=0)]


def _memory_map(trace: Trace, edges: Sequence[float], floor: int, height: int) -> Iterator[Markup]:
    def operator(tensor: TracedTensor) -> str:
        if tensor.producer is None:
            return "input" if tensor.scope == "input" else "upload or copy"
        return trace.layers[tensor.producer].op_type

    areas: Counter[str] = Counter()
    for x in trace.tensors:
        areas[operator(x)] += x.nbytes * (x.last - x.first + 1)
    named = [name for name, _ in areas.most_common(len(PALETTE) - 1)]
    colours = dict(zip(named, PALETTE, strict=False))
    left = _LEFT
    for name in named + ["other"] * (len(areas) > len(named)):
        yield tag("rect", x=left, y=74, width=10, height=10, fill=colours.get(name, PALETTE[-1]))
        yield _label(left + 14, 83, name[:18])
        left += 28 + 7 * len(name[:18])
    bases = [0]
    for size in trace.buffer_sizes:
        bases.append(bases[-1] + size)
    yield from _byte_axis(bases[-1], floor, height)
    per_byte = height / max(bases[-1], 1)
    # As keys, rectangles that cover the same pixels are drawn once.
    boxes = {}
    for x in trace.tensors:
        start, stop = round(edges[x.first]), round(edges[x.last + 1])
        low, high = (round((bases[x.buffer] + x.offset + at) * per_byte) for at in (0, x.nbytes))
        wide, tall = (max(size - (size > 3), 1) for size in (stop - start, high - low))
        boxes[f"M{start} {floor - low}h{wide}v-{tall}h-{wide}z"] = operator(x)
    for colour in PALETTE:
        outlines = (box for box, name in boxes.items() if colours.get(name, PALETTE[-1]) == colour)
        yield tag("path", d="".join(outlines), fill=colour)


def _live_bytes(trace: Trace, edges: Sequence[float], floor: int, height: int) -> Iterator[Markup]:
    live = trace.live_bytes
    top = max(*live, *reserved_bytes(trace), 1, 1)

    def steps(values: list[int]) -> str:
        """One for each pixel at most, at its highest value."""
        pixels = itertools.groupby(enumerate(values), lambda pair: math.ceil(edges[pair[0] + 1]))
        levels = ((x, max(value for _, value in pairs)) for x, pairs in pixels)
        return "".join(f"V{floor - level / top * height:.1f}H{x}" for x, level in levels)

    yield _label(_LEFT, floor - height - 8, "Live bytes, and reserved bytes (dashed)")
    yield from _byte_axis(top, floor, height)
    start = f"M{_LEFT} {floor}"
    yield tag("path", d=f"{start}{steps(live)}V{floor}z", fill=PALETTE[3], stroke=PALETTE[0])
    reserved = start + steps(list(reserved_bytes(trace)))
    yield tag("path", d=reserved, fill="none", stroke=_INK, stroke_dasharray="5 3")
    if live:
        x = (edges[trace.peak_layer] + edges[trace.peak_layer + 1]) / 2
        yield tag("circle", cx=f"{x:.1f}", cy=f"{floor - max(live) / top * height:.1f}", r=3.5)


def _byte_axis(top: int, floor: int, height: int) -> Iterator[Markup]:
    for part in (0, 0.5, 1):
        y = floor - part * height
        yield tag("path", d=f"M{_LEFT} {y}h{_ACROSS}", stroke=_GRID)
        yield _label(_LEFT - 6, y + 4, format_bytes(part * top), text_anchor="end")


def error_plot(comparison: Comparison) -> Markup:
    """Each tensor's relative error on a log scale, in the colour of the page's text."""
    floor, height, lowest, highest = 150, 130, -9, 1

    def level(error: float) -> float:
        decades = min(max(math.log10(error), lowest), highest) if error else lowest
        return round(floor - (decades - lowest) / (highest - lowest) * height, 1)

    def rule(y: float, **style: object) -> Markup:
        return tag("path", d=f"M{_LEFT} {y}h{_ACROSS}", stroke="currentColor", **style)

    marks = []
    for error, name in ((0, "≤ 1e-9"), (1e-6, "1e-6"), (1e-3, "1e-3"), (1, "1")):
        marks.append(rule(level(error), opacity=0.15))
        marks.append(_label(_LEFT - 6, level(error) + 4, name, text_anchor="end"))
    limit = level(comparison.tolerance)
    marks.append(rule(limit, stroke_dasharray="5 3"))
    marks.append(_label(_LEFT + _ACROSS, limit - 5, "tolerance", text_anchor="end"))
    for index, row in enumerate(comparison.rows):
        x, y = _LEFT + (index + 0.5) / len(comparison.rows) * _ACROSS, level(row.relative_error)
        hint = tag("title", f"{row.tensor}: {row.relative_error:.2g}")
        if row.diverges:
            marks.append(tag("path", hint, d=f"M{x:.1f} {y - 5}l5 9h-10z", fill=PALETTE[4]))
        else:
            marks.append(tag("circle", hint, cx=f"{x:.1f}", cy=y, r=3, fill=PALETTE[3]))
    caption = "Relative error of each tensor, in the order of the layers"
    marks.append(_label(_LEFT, floor + 20, caption))
    return _svg(floor + 28, caption, tag("g", *marks, fill="currentColor"))


def _svg(height: int, description: str, *children: Markup) -> Markup:
    return tag(
        "svg",
        *children,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        width=_WIDTH,
        style="max-width:100%",
        font_family="system-ui, sans-serif",
        font_size=12,
        role="img",
        aria_label=description,
    )


def _label(x: float, y: float, content: object, **attributes: object) -> Markup:
    return tag("text", content, x=x, y=y, **attributes)
