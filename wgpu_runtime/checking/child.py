"""The process that uses the GPU. It reads one request a line, and answers each with JSON."""

import dataclasses
import itertools
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from wgpu_runtime.checking.cases import CASES, Mismatch, Skipped
from wgpu_runtime.errors import Error
from wgpu_runtime.gpu import variant_name
from wgpu_runtime.memory import default_device, gpu_of
from wgpu_runtime.profiling import measure_rates, tuner

#: These run with each variant that `tune` could choose. To do so for all would be slow.
_WITH_VARIANTS = (
    "attention/Attention",
    "linalg/MatMul in float16",
    "linalg/MatMul of weights",
    "quantization/MatMulInteger",
    "quantization/MatMul by int4 in int8",
    "quantization/MatMul by int8 in int8",
)


def _adapter() -> dict[str, Any]:
    gpu = gpu_of(default_device())
    return {
        "summary": gpu.adapter.summary,
        "driver": gpu.adapter.driver,
        "kernels": "software" if gpu.target.software else "hardware",
        "features": sorted(gpu.handle.features),
    }


def _each_variant(check: Callable[[], object]) -> None:
    gpu = gpu_of(default_device())
    target = gpu.target
    try:
        for number in itertools.count():
            gpu.target = dataclasses.replace(target, tuning=(trial := tuner.Trial(number)))
            check()
            if not trial.asked:
                return
    except Mismatch as mismatch:
        tiles = ", ".join(sorted({variant_name(tile) for _, tile in trial.asked.values()}))
        raise Mismatch(f"with the tile {tiles}, {mismatch}") from None
    finally:
        gpu.target = target


def _answer(request: str) -> tuple[str, Any]:
    try:
        if request == "adapter":
            return "passed", _adapter()
        if request == "rates":
            return "passed", measure_rates(default_device())._asdict()
        if request in _WITH_VARIANTS:
            _each_variant(CASES[request])
        else:
            CASES[request]()
    except Mismatch as mismatch:
        return "wrong", str(mismatch)
    except Skipped as lack:
        return "skipped", str(lack)
    except Exception as error:
        return "failed", str(error) if isinstance(error, Error) else repr(error)
    return "passed", None


def main() -> None:
    # Drivers print too, so answers get a channel of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    np.seterr(all="ignore")
    for request in sys.stdin:
        with warnings.catch_warnings(record=True) as caught:
            answer = _answer(request.strip())
        print(json.dumps([*answer, [str(x.message) for x in caught]]), file=answers, flush=True)


if __name__ == "__main__":
    main()
