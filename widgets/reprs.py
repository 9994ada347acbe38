"""What a notebook shows for a tensor, a model, a device and a comparison."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.callers import place
from wgpu_runtime.errors import Error
from wgpu_runtime.graph import Model, format_shape, model_data
from wgpu_runtime.memory import (
    LISTED_LINES,
    Device,
    LiveTensor,
    MemoryStats,
    Tensor,
    by_line,
    gpu_of,
    held_bytes,
    host_values,
    is_baseline_device,
    is_polled,
    is_valid,
    title_of_tensor,
)
from wgpu_runtime.profiling import Comparison, Difference, title_of, verdict_of
from wgpu_runtime.sizes import format_bytes

from .assets import PALETTE
from .markup import Markup, card, note, number, table, tag
from .picture import error_plot

#: Showing a tensor reads back at most this much.
_MOST_READ_BYTES = 4096
_SHOWN_ROWS = 12


def tensor_html(tensor: Tensor) -> str:
    if not is_valid(tensor):
        return card(repr(tensor))
    data, nbytes = tensor.data, tensor.size * tensor.dtype.itemsize
    place = "GPU" if data.on_gpu else "CPU"
    title = f"{title_of_tensor(tensor)} · {format_bytes(nbytes)} on the {place}"
    try:
        if tensor.has_cache or not data.on_gpu:
            values = host_values(tensor)
        # A read would use up a download that user code is polling for.
        elif nbytes <= _MOST_READ_BYTES and not is_polled(tensor):
            values = tensor.numpy()
        else:
            return card(title, note("Not read back. Call ", tag("code", ".numpy()"), " for that."))
    except Error as error:
        return card(title, note(error))
    return card(title, tag("pre", np.array2string(values, threshold=200), style="margin:4px 0"))


def model_html(model: Model) -> str:
    layouts = model_data(model).weights.specs.values()
    weight_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts)
    opsets = ", ".join(
        f"{domain or 'ai.onnx'} {n}" for domain, n in model_data(model).opsets.items()
    )
    ports = [
        (role, info.name, info.dtype or "", format_shape(info))
        for role, infos in (("input", model.inputs), ("output", model.outputs))
        for info in infos
    ]
    counts = Counter(layer.op_type for layer in model.layers).most_common()
    return card(
        title_of(model),
        note(f"{len(model.layers):,} layers · {format_bytes(weight_bytes)} of weights · {opsets}"),
        table(("", "Name", "Type", "Shape"), ports),
        note(", ".join(f"{op_type} ×{count}" for op_type, count in counts)),
    )


def device_html(device: Device) -> str:
    gpu = gpu_of(device)
    facts = [
        "baseline limits" if is_baseline_device(device) else "the adapter's limits",
        f"buffers up to {format_bytes(gpu.target.max_buffer)}",
        f"bindings up to {format_bytes(gpu.target.max_binding)}",
        *sorted(gpu.handle.features),
    ]
    return card(device.summary, note(" · ".join(facts)), memory_bar(device.stats))


def memory_bar(stats: MemoryStats) -> Markup:
    sizes = {
        "weights": stats.weight_bytes,
        "active": stats.activation_bytes,
        "staging": stats.staging_bytes,
        "cached": stats.cached_bytes,
    }
    pieces, keys = [], []
    for (name, size), colour in zip(sizes.items(), (*PALETTE[:3], PALETTE[-1]), strict=True):
        pieces.append(tag("div", style=f"flex:{size} 0 0;background:{colour}"))
        swatch = tag("span", "■ ", style=f"color:{colour}")
        keys.append(tag("span", swatch, f"{name} ", tag("b", format_bytes(size))))
    total = f"total {format_bytes(stats.total_bytes)}, peak {format_bytes(stats.peak_bytes)}"
    return tag(
        "div",
        tag("div", *pieces, style="display:flex;height:14px;margin:6px 0 2px;max-width:720px"),
        tag("div", *keys, note(total), style="display:flex;flex-wrap:wrap;gap:0 16px"),
    )


def comparison_html(comparison: Comparison) -> str:
    def listing(rows: list[Difference]) -> Markup:
        cells = [
            (
                tag("b", "▲ diverges") if row.diverges else "agrees",
                row.layer.name,
                row.layer.op_type,
                row.tensor,
                number(row.relative_error),
                number(row.absolute_error),
            )
            for row in rows
        ]
        return table(("", "Layer", "Operator", "Tensor", "Relative error", "Absolute error"), cells)

    rows = list(comparison.rows)
    if first := comparison.first_divergence:
        start = max(rows.index(first) - 2, 0)
        caption, shown = "Around the first divergence:", rows[start : start + _SHOWN_ROWS]
    else:
        worst = sorted(rows, key=lambda row: -row.relative_error)
        caption, shown = "The largest errors:", worst[:_SHOWN_ROWS]
    rest = tag("details", tag("summary", f"All {len(rows)} tensors"), listing(rows))
    return card(
        verdict_of(comparison),
        error_plot(comparison),
        note(caption),
        listing(shown),
        rest if len(rows) > len(shown) else "",
    )


def leak_report_html(tensors: Sequence[LiveTensor]) -> Markup:
    groups, rows = by_line(tensors), []
    for group in groups[:LISTED_LINES]:
        x = group[0]
        largest = f"{x.name} {x.dtype}{list(x.shape)}" + " (a view)" * x.is_view
        held = format_bytes(held_bytes(group))
        rows.append(
            (place(x.filename, x.line), tag("code", x.source), f"{len(group):,}", held, largest)
        )
    rest = len(groups) - len(rows)
    return card(
        f"Tensors that your code holds: {len(tensors):,}, of {format_bytes(held_bytes(tensors))}",
        table(("Made at", "Line", "Tensors", "Size", "Largest"), rows) if rows else "",
        note(f"{rest:,} more lines hold less.") if rest else "",
    )
