"""Whole models beside the peers on the same adapter: warm latency, then cold start.

    benchmarks/run --lavapipe models [--release CHECKOUT] [NAME ...]

Every output is checked against ONNX Runtime's CPU result before it is timed. Times include the
upload of the inputs and the readback of the output. "smollm2_int4" needs `export_decoders genai`.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from catalogue import CONVOLUTIONAL, MODELS, QUANTIZED
from contest import QUANTIZED_TOLERANCE, against, contest
from peers import PEERS, checkout, in_child, onnxruntime_webgpu, ours
from timing import TOLERANCE, figure, medians, print_table, seconds, turn_about

COLD = {"ours": ours, "onnxruntime_webgpu": onnxruntime_webgpu}


def latency_rows(
    names: Sequence[str], rounds: int, release: Path | None
) -> Iterator[Sequence[str]]:
    ratios: dict[str, list[float]] = {rival: [] for rival in (*PEERS, "Release")}
    for name in names:
        model = (MODELS | QUANTIZED)[name]
        rivals = {x: PEERS[x] for x in PEERS if x == "ORT WebGPU" or name in CONVOLUTIONAL}
        if release:
            start = functools.partial(checkout, release)
            rivals["Release"] = {"": functools.partial(in_child, start)}
        tolerance = TOLERANCE if name in MODELS else QUANTIZED_TOLERANCE
        ms, error, best = contest(model.path(), model.inputs(), ours, rivals, rounds, tolerance)
        for rival in best if name in MODELS else ():
            ratios[rival].append(best[rival] / ms)
        yield model.title, figure(ms), f"{error:.0e}", *(against(ms, best.get(x)) for x in ratios)
    means = (figure(statistics.geometric_mean(x), "×") if x else "" for x in ratios.values())
    yield "Geometric mean in float32", "", "", *means


def int8_gain() -> float:
    models = MODELS["minilm"], QUANTIZED["minilm_int8"]
    runs = {x.name: functools.partial(ours(x.path(), x.inputs()), x.inputs()) for x in models}
    wide, narrow = medians(turn_about(runs, 40)).values()
    return wide / narrow


def cold_start(rival: str, name: str) -> float:
    """Seconds from the file to the first result, in a new process with no driver's shader cache."""
    caches_off = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
    command = [sys.executable, __file__, "--first-run", rival, name]
    result = subprocess.run(command, env=os.environ | caches_off, check=True, capture_output=True)
    return float(result.stdout.split()[-1])


def cold_rows(names: Sequence[str]) -> Iterator[Sequence[str]]:
    for name in names:
        own, peer = (cold_start(rival, name) for rival in COLD)
        yield MODELS[name].title, figure(own), figure(peer), figure(peer / own, "×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS | QUANTIZED)}")
    parser.add_argument("--release", type=Path, help="a checkout of another version, to time too")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-cold-start", action="store_true")
    parser.add_argument("--first-run", choices=COLD, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.names or list(MODELS)
    if arguments.first_run:
        # Neither side's import is timed, and ours happens at the first use of a name.
        import onnxruntime  # noqa: F401

        from wgpu_runtime import Worker  # noqa: F401

        path, inputs = MODELS[names[0]].path(), MODELS[names[0]].inputs()
        print(seconds(lambda: COLD[arguments.first_run](path, inputs)(inputs)))
        return
    import wgpu_runtime as wr  # Not at the top: a child process may be for another version.

    print(wr.default_device().summary)
    header = "Warm, ms", "Ours", "Our error", *PEERS, "Release"
    print_table(header, latency_rows(names, arguments.rounds, arguments.release))
    if "minilm_int8" in names:
        print(f"\nMiniLM in int8 has {int8_gain():.2f} times the speed of our float32.")
    names = [name for name in names if name in MODELS]
    if not arguments.no_cold_start:
        print_table(("Load and first run, s", "Ours", "ORT WebGPU", "Ratio"), cold_rows(names))


if __name__ == "__main__":
    main()
