"""`wgpu-runtime inspect`"""

import json
from collections import Counter
from typing import Annotated, Any

import typer

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import print_table, printable
from wgpu_runtime.compiler import operator_support
from wgpu_runtime.errors import OutOfMemoryError, UnsupportedError
from wgpu_runtime.graph import Model, TensorInfo, load, model_data
from wgpu_runtime.profiling import plan
from wgpu_runtime.sizes import format_bytes, parse_bytes

_JSON_VERSION = 1
_LISTED_TENSORS = 10


def inspect(
    model: arguments.ModelArgument,
    shape: arguments.ShapeOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    budget: Annotated[
        str | None, typer.Option(help="Plan within this much device memory: 500MiB, 2GB or bytes.")
    ] = None,
) -> None:
    """Show a model's inputs, operators, weights and planned memory. Needs no adapter."""
    report = _report(load(model), shape, None if budget is None else parse_bytes(budget))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if any(row["runs_on"] == "unsupported" for row in report["operators"]):
        raise typer.Exit(1)


def _report(model: Model, shape_options: list[str] | None, budget: int | None) -> dict[str, Any]:
    weights = model_data(model).constants().values()
    report: dict[str, Any] = {
        "version": _JSON_VERSION,
        "inputs": [_declared(info) for info in model.inputs],
        "outputs": [_declared(info) for info in model.outputs],
        "operators": [
            {**support._asdict(), "count": count}
            for support, count in sorted(Counter(operator_support(model)).items())
        ],
        "weights": {"count": len(weights), "bytes": sum(weight.nbytes for weight in weights)},
        "plan": None,
        "no_plan_because": None,
    }
    if not shape_options and any(info.shape is None for info in model.inputs):
        return {**report, "no_plan_because": "An input has no rank. Give its shape with --shape."}
    shapes = arguments.input_shapes(model, shape_options)
    try:
        trace = plan(model, shapes, budget_bytes=budget)
    except (UnsupportedError, OutOfMemoryError) as error:
        return {**report, "no_plan_because": str(error)}
    alive = [
        {
            **{key: getattr(x.tensor, key) for key in ("name", "shape", "dtype", "nbytes")},
            "reason": x.reason,
            "kept_by": None if x.kept_by is None else trace.layers[x.kept_by].name,
            "peak_without": x.peak_without,
        }
        for x in trace.peak_tensors
    ]
    report["plan"] = {
        "shapes": shapes,
        "budget_bytes": budget,
        "weight_bytes": trace.weight_bytes,
        "peak_bytes": trace.peak_bytes,
        "no_reuse_bytes": sum(tensor.nbytes for tensor in trace.tensors),
        "peak_layer": trace.layers[trace.peak_layer].name if trace.layers else None,
        "peak_tensors": alive,
        "notes": trace.notes,
    }
    return report


def _declared(info: TensorInfo) -> dict[str, Any]:
    dtype = None if info.dtype is None else info.dtype.name
    return {"name": info.name, "dtype": dtype, "shape": info.shape and list(info.shape)}


def _print(report: dict[str, Any]) -> None:
    for title, key in (("Input", "inputs"), ("Output", "outputs")):
        print_table((title, "Type", "Shape"), (list(row.values()) for row in report[key]))
        print()
    columns = "op_type", "count", "runs_on", "reason"
    rows = ([row[column] for column in columns] for row in report["operators"])
    print_table(("Operator", "Nodes", "Runs on", "Because"), rows)
    weights, planned = report["weights"], report["plan"]
    print(f"\nWeights: {format_bytes(weights['bytes'])} in {weights['count']} tensors")
    if planned is None:
        print("No memory plan:", *map(printable, report["no_plan_because"].splitlines()), sep="\n")
        return
    shapes = ", ".join(f"{name} {shape}" for name, shape in planned["shapes"].items())
    print(printable(f"Planned for {shapes or 'no inputs'}, with WebGPU's baseline limits"))
    for note in planned["notes"]:
        print(printable(note))
    print(f"Weights on the device: {format_bytes(planned['weight_bytes'])}")
    print(
        f"Peak of activations: {format_bytes(planned['peak_bytes'])} "
        f"({format_bytes(planned['no_reuse_bytes'])} without reuse), "
        f"at the layer {printable(planned['peak_layer'])}\n"
    )
    print_table(
        ("Alive at the peak", "Type", "Shape", "Size", "Live peak without", "Kept by"),
        (
            (
                *(x[key] for key in ("name", "dtype", "shape")),
                *(format_bytes(x[key]) for key in ("nbytes", "peak_without")),
                x["kept_by"] or x["reason"],
            )
            for x in planned["peak_tensors"][:_LISTED_TENSORS]
        ),
    )
