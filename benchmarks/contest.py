"""One row of a table: a model beside its rivals, each checked, and then timed turn about."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from catalogue import Inputs
from peers import Start, onnxruntime_cpu
from timing import TOLERANCE, error_of, figure, medians, turn_about

#: Quantised activations round the other way at the least difference, and that grows with depth.
QUANTIZED_TOLERANCE = 0.25


def contest(
    path: Path,
    inputs: Inputs,
    own: Start,
    rivals: Mapping[str, Mapping[str, Start]],
    rounds: int,
    tolerance: float = TOLERANCE,
) -> tuple[float, float, dict[str, float]]:
    """Our ms and our error against ONNX Runtime on the CPU, and each rival's ms at its best.

    A rival's setting that fails or is wrong is reported, and left out.
    """
    expected = onnxruntime_cpu(path, inputs)(inputs)
    runs = {"": functools.partial(own(path, inputs), inputs)}
    if not (error := error_of(runs[""](), expected)) <= tolerance:
        raise SystemExit(f"{path.name} is off by {error:.1e} of its largest value.")
    for rival, settings in rivals.items():
        for setting, start in settings.items():
            try:
                run = functools.partial(start(path, inputs), inputs)
                # Graph capture starts to replay only after a run or two.
                np.testing.assert_array_less([error_of(run(), expected) for _ in "123"], tolerance)
                runs[f"{rival}/{setting}"] = run
            except Exception as failure:
                reason = " ".join(str(failure).split())[:200]
                print(f"Left out {rival} {setting} on {path.name}: {reason}", file=sys.stderr)
    times, best = medians(turn_about(runs, rounds)), dict[str, float]()
    for name in sorted(times, key=times.__getitem__):
        best.setdefault(name.partition("/")[0], times[name])
    return best.pop(""), error, best


def against(own: float, other: float | None) -> str:
    """A rival's time, and that over ours."""
    return f"{figure(other)} ({figure(other / own, '×')})" if other else ""
