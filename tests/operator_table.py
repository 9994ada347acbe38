"""Writes docs/operators.md from the registry. Run: python tests/operator_table.py"""

import textwrap
from pathlib import Path

import onnx

import wgpu_runtime.custom.kernel_operator  # noqa: F401 (registers an operator)
from wgpu_runtime.compiler.decompositions import DECOMPOSITIONS
from wgpu_runtime.dtypes import BOOL, COMPUTABLE, FLOAT64, FLOATS, INTEGERS, STORABLE
from wgpu_runtime.ops.control.runner import CONTROLS
from wgpu_runtime.ops.registry import FUSED, OLDEST_OPSET, OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
GROUPS = {
    "all": STORABLE,
    "small types": STORABLE - COMPUTABLE - {FLOAT64},
    "floats": FLOATS,
    "integers": INTEGERS,
    "bool": {BOOL},
}
INTRODUCTION = f"""\
# Operators

`python tests/operator_table.py` writes this page from the registry.

These operators run on the GPU from opset {OLDEST_OPSET} on. Any other, and any layer whose types or
attributes a kernel refuses, runs as its ONNX function body if all of that has kernels, and else on
the host. `worker.host_layers` lists those layers with the reason, and `host_fallback=False` makes
them an error. [tests/node_cases.txt](../tests/node_cases.txt) lists the ONNX node cases that need
the host or fail. The older forms of Cast, Clip, Concat, Dropout, Reshape and Split, and arithmetic
that broadcasts from an `axis`, are rewritten as the current ones.

"Types" are those that the kernel takes for any input, within what ONNX allows there: "floats" are
float32, float16 and bfloat16, "integers" have 8 to 64 bits, and "small types" are the 8-bit floats
and the 2- and 4-bit types. float64* needs a device that computes with it, and so do a few
attributes: see [types](types.md). A shape that depends on data reads a count back: see
[control flow](control-flow.md).

One pattern departs from ONNX. Where a model takes the phase of a DFT or STFT as
`Atan(imaginary / real)`, a bin that is exactly 0 gets the phase 0, as from `atan2`, instead of NaN.
The phase of a bin that holds only rounding noise differs between runtimes,
so the samples of a model that uses it, such as Kokoro, do too.
"""
MACHINE_LEARNING = """
## The ml domain

Every operator of `ai.onnx.ml` runs on the host, so exports from scikit-learn run, with or without
ZipMap. So does the `Tokenizer` of `com.microsoft`, with which text vectorizers are exported; it
refuses patterns with alternatives, lazy repeats or named classes.

Results are those of ONNX Runtime's CPU provider, also where they may surprise:

| Case | Result |
|---|---|
| A binary forest with one score | It is a probability, cut at 0.5, if no leaf is negative, and else a margin, cut at 0. |
| `post_transform` of a single score | SOFTMAX has no effect. Nor has LOGISTIC in a regressor, nor any transform in SVMRegressor. |
| PROBIT | An approximation, good to about three digits. |
| Normalizer with MAX | Divides by the largest value of the row, not by the largest magnitude. |
| LabelEncoder | The first of repeated keys counts. NaN matches a NaN key only from version 4 on. |

These differ from ONNX Runtime 1.32:

| Case | Here | ONNX Runtime |
|---|---|---|
| A binary forest or linear SVM that scores both classes | The label with the higher score | Goes by the sign of one score |
| A binary forest with one score and two base values | Scores for both classes | 0 for one class |
| A regressor's target that no leaf scores | Its base value | 0 |
| TreeEnsemble's `post_transform` 1 and 2 | SOFTMAX and LOGISTIC, as in the standard | The reverse |
| TreeEnsembleRegressor of float64, before version 3 | float64, as skl2onnx expects | float32 |
| A negative index in ArrayFeatureExtractor | Counts from the end | An error |
"""  # noqa: E501


def type_names(operator):
    left, names = set(operator.types) - ({FLOAT64} if operator.float64 else set()), []
    for name, group in GROUPS.items():
        if group <= left:
            names.append(name)
            left -= group
    return ", ".join(
        [*names, *sorted(dtype.name for dtype in left), *["float64*"] * operator.float64]
    )


def notes(operator):
    found = {
        "its shape depends on data": operator.reads_back,
        "fuses the elementwise layers after it": operator.takes_epilogue,
    }
    return "; ".join(note for note, applies in found.items() if applies)


def table(domain):
    rows = [
        f"| {op_type} | {type_names(operator)} | {notes(operator)} |\n"
        for (own, op_type), operator in sorted(OPERATORS.items())
        if own == domain
    ]
    title = f"Kernels of {domain or 'the default domain'}"
    return f"\n## {title}\n\n| Operator | Types | Notes |\n|---|---|---|\n{''.join(rows)}"


def listing(title, names):
    return f"\n## {title}\n\n{textwrap.fill(', '.join(sorted(names)) or 'None', 100)}\n"


def page():
    domains = sorted({domain for domain, _ in OPERATORS} - {FUSED})
    own = {op_type for domain, op_type in OPERATORS if not domain}
    shapes = {"Constant", "Shape", "Size"}
    covered = {*own, *CONTROLS, *shapes}
    rest = [x for x in onnx.defs.get_all_schemas() if not x.domain and x.name not in covered]
    bodies = {x.name for x in rest if x.has_function or x.has_context_dependent_function}
    return "".join(
        [
            INTRODUCTION,
            *map(table, domains),
            listing("Control flow, sequences and optionals", CONTROLS.keys() - own),
            listing("From shapes and constants, with no kernel needed", shapes - own),
            listing("As their function body", bodies),
            listing(
                "From outside the standard, as a few other operators",
                {op_type for _, op_type in DECOMPOSITIONS.keys() - OPERATORS.keys()},
            ),
            listing("Default domain, on the host only", {x.name for x in rest} - bodies),
            MACHINE_LEARNING,
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
