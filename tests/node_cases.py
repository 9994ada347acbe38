"""Runs ONNX's node cases, and keeps the list of those that do not pass on the GPU alone.

Rewrite the list, on lavapipe, with: python tests/node_cases.py [REGEX]
"""

import functools
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import wgpu_runtime as wr
from wgpu_runtime import backend

LIST = Path(__file__).with_name("node_cases.txt")
HEADER = """\
# The ONNX node cases that do not pass on the GPU alone, without "test_", under their reasons.
# "host" cases pass only with the fallback. Written by: python tests/node_cases.py
"""

#: These have only ten or so draws, so a match is luck, and does not count as a pass.
DRAWN = r"bernoulli|training_dropout(?!_zero)"
#: Why a result may differ from the case's. A refusal gives its own reason.
MISMATCHES = {
    r"attention_4d_causal_fp16_expanded": (
        "its chain of float16 operators rounds one place away from the case, as in ONNX Runtime"
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts what a last window reaches beyond the pads, and ONNX Runtime does not"
    ),
    r"dft_inverse(_opset19)?$": (
        "the case expects NumPy's rounding error, over its atol, where the result is 0"
    ),
    r"logsoftmax_small_log_probability_.*_expanded": (
        "the expanded body takes the log of a sum that rounds to 1; onnx.reference fails too"
    ),
}


class Outcome(NamedTuple):
    #: "gpu", "host" or "fail".
    status: str
    reason: str = ""


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def run_case(name, **options):
    """One compilation tells both: with no host layer, `host_fallback=False` gives the same run."""
    case = all_cases()[name]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These layers run on the host")
            prepared = backend.prepare(case.model, **{"backend": "gpu", **options})
        with prepared.worker as worker:
            reasons = sorted({f"{x.op_type}: {x.reason}" for x in worker.host_layers})
            for inputs, expected in case.data_sets:
                actual = list(prepared.run(inputs))
                if re.match(DRAWN, name):
                    assert [(x.dtype, x.shape) for x in actual] == [
                        (x.dtype, x.shape) for x in expected
                    ]
                    return Outcome("fail", "the case expects the draws of NumPy's generator")
                compare(actual, list(expected), case)
    except wr.Error as error:
        return Outcome("fail", re.sub(r", with inputs .*?\]:", ":", " ".join(str(error).split())))
    except AssertionError:
        written = [reason for pattern, reason in MISMATCHES.items() if re.match(pattern, name)]
        if not written:
            raise
        return Outcome("fail", written[0])
    return Outcome("host", reasons[0]) if reasons else Outcome("gpu")


def compare(actual, expected, case):
    """ONNX's own comparison, which needs help with sequences: it would go through them by rows."""
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            compare(*pair, case)
    elif expected is None or isinstance(expected, dict):
        assert actual == expected
    else:
        is_proto = isinstance(expected, onnx.TensorProto)
        array = onnx.numpy_helper.to_array(expected) if is_proto else expected
        Runner.assert_similar_outputs([array], [actual], case.rtol, case.atol)


def read_list():
    listed, outcome = {}, None
    for line in LIST.read_text("utf-8").splitlines():
        if line.startswith(" "):
            listed.update(dict.fromkeys(line.split(), outcome))
        elif line and not line.startswith("#"):
            outcome = Outcome(*line.split(": ", 1))
    return listed


def write_list(outcomes):
    groups = defaultdict(list)
    for name, outcome in sorted(outcomes.items()):
        if outcome.status != "gpu":
            groups[outcome].append(name)
    wrap = functools.partial(textwrap.fill, width=98, break_long_words=False)
    sections = [
        f"\n{status}: {reason}\n{textwrap.indent(wrap(' '.join(names)), '  ')}\n"
        for (status, reason), names in sorted(groups.items())
    ]
    LIST.write_text(HEADER + "".join(sections))


def shares(listed):
    """Of all cases, those that pass without the fallback, and with it."""
    counts, total = Counter(outcome.status for outcome in listed.values()), len(all_cases())
    return (total - counts["host"] - counts["fail"]) / total, (total - counts["fail"]) / total


def main(pattern=""):
    outcomes, unexplained = read_list() if pattern else {}, 0
    for name in filter(re.compile(pattern).search, all_cases()):
        try:
            outcomes[name] = run_case(name)
        except Exception as error:
            unexplained += 1
            outcomes.pop(name, None)
            print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    write_list(outcomes)
    if unexplained:
        sys.exit(f"{unexplained} cases are wrong. Fix them, or give their reason in MISMATCHES.")
    print("{:.1%} pass on the GPU alone, and {:.1%} with the fallback.".format(*shares(outcomes)))


if __name__ == "__main__":
    main(*sys.argv[1:])
