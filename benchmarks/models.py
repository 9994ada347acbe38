"""Whole models beside the peers on the same adapter: warm latency, then cold start.

    benchmarks/run --lavapipe models [NAME ...]

Every output is checked against ONNX Runtime's CPU result before it is timed. Times include the
upload of the inputs and the readback of the output.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence

from catalogue import MODELS
from peers import RUNTIMES
from timing import check_output, figure, medians, print_table, seconds, turn_about

import wgpu_runtime as wr

CONVOLUTIONAL = ("mobilenetv2", "resnet50")
PEERS = ("onnxruntime_webgpu", "ncnn_vulkan")


def latency_rows(names: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    ratios: dict[str, list[float]] = {peer: [] for peer in PEERS}
    for name in names:
        path, inputs = MODELS[name].path(), MODELS[name].inputs()
        rivals = {
            rival: functools.partial(start(path, inputs), inputs)
            for rival, start in RUNTIMES.items()
            if rival != "ncnn_vulkan" or name in CONVOLUTIONAL
        }
        expected = rivals["onnxruntime_cpu"]()
        errors = {
            rival: check_output(f"{rival} on {name}", run(), expected)
            for rival, run in rivals.items()
        }
        times = medians(turn_about(rivals, rounds))
        cells = [MODELS[name].title, figure(times["ours"])]
        for peer in PEERS:
            ratios[peer] += [times[peer] / times["ours"]] if peer in times else []
            cells += (
                [figure(times[peer]), figure(ratios[peer][-1], "×")] if peer in times else ["", ""]
            )
        yield *cells, figure(times["onnxruntime_cpu"]), f"{errors['ours']:.0e}"
    means = [figure(statistics.geometric_mean(r), "×") if r else "" for r in ratios.values()]
    yield "Geometric mean", "", "", means[0], "", means[1], "", ""


def cold_start(rival: str, name: str) -> float:
    """Seconds from the file to the first result, in a new process with no driver's shader cache."""
    caches_off = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
    command = [sys.executable, __file__, "--first-run", rival, name]
    result = subprocess.run(command, env=os.environ | caches_off, check=True, capture_output=True)
    return float(result.stdout.split()[-1])


def cold_rows(names: Sequence[str]) -> Iterator[Sequence[str]]:
    for name in names:
        own, peer = (cold_start(rival, name) for rival in ("ours", "onnxruntime_webgpu"))
        yield MODELS[name].title, figure(own), figure(peer), figure(peer / own, "×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-cold-start", action="store_true")
    parser.add_argument("--first-run", choices=RUNTIMES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.names or list(MODELS)
    if arguments.first_run:
        # Neither side's import is timed, and ours happens at the first use of a name.
        import onnxruntime  # noqa: F401

        from wgpu_runtime import Worker  # noqa: F401

        path, inputs = MODELS[names[0]].path(), MODELS[names[0]].inputs()
        print(seconds(lambda: RUNTIMES[arguments.first_run](path, inputs)(inputs)))
        return
    print(wr.default_device().summary)
    header = "Warm, ms", "Ours", "ORT WebGPU", "Ratio", "ncnn", "Ratio", "ORT CPU", "Our error"
    print_table(header, latency_rows(names, arguments.rounds))
    if not arguments.no_cold_start:
        print_table(("Load and first run, s", "Ours", "ORT WebGPU", "Ratio"), cold_rows(names))


if __name__ == "__main__":
    main()
