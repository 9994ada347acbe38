"""Checks whole models against ONNX Runtime's CPU output, with no layer on the host.

    benchmarks/run export_vit
    benchmarks/run --lavapipe check_models [NAME ...]

Exits with 1 if any model fails.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from catalogue import MODELS, MODELS_FOLDER, Inputs, picture, sentence
from huggingface_hub import hf_hub_download
from timing import TOLERANCE, print_table

import wgpu_runtime as wr

LIGHT_MODELS = Path(onnx.__file__).parent / "backend/test/data/light"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
#: Phoneme ids, with the voice's padding id between them.
PHONEMES = [
    1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 120, 0, 62, 0, 24, 0, 17, 0, 2,
]  # fmt: skip
#: An English sentence about graphics cards, as MiniLM's tokens.
WORDS = [
    101, 1037, 8389, 4003, 2003, 1037, 3928, 6922, 1997, 1037, 3274, 2008, 3248, 1037, 10232, 2535,
    1999, 14259, 1998, 14962, 4871, 1010, 6876, 1010, 1998, 2060, 5107, 4180, 1012, 102,
]  # fmt: skip

#: Given our output and ONNX Runtime's: whether they agree, and by what figure.
Judge = Callable[[np.ndarray, np.ndarray], tuple[bool, str]]


def within(tolerance: float) -> Judge:
    def judge(actual: np.ndarray, expected: np.ndarray) -> tuple[bool, str]:
        error = np.abs(actual - expected).max() / np.abs(expected).max()
        return error <= tolerance, f"error {error:.0e}"

    return judge


def by_cosine(actual: np.ndarray, expected: np.ndarray) -> tuple[bool, str]:
    """Quantised activations round differently at the least difference in their inputs."""
    cosine = np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected)
    return cosine > 0.99, f"cosine {cosine:.4f}"


class Case(NamedTuple):
    path: Callable[[], Path | str]
    inputs: Callable[[], Inputs] | None = None
    judge: Judge = within(TOLERANCE)


def english() -> Inputs:
    """On random tokens, even ONNX Runtime's own optimisation levels agree only to about 0.99."""
    return {**sentence(len(WORDS)), "input_ids": np.array([WORDS], np.int64)}


def speech() -> Inputs:
    """The scales are those of the noise, of the length, and of the durations' noise."""
    return {
        "input": np.array([PHONEMES], np.int64),
        "input_lengths": np.array([len(PHONEMES)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def noise_for(model: wr.Model) -> Inputs:
    generator = np.random.default_rng(0)
    return {info.name: generator.random(info.shape, info.dtype) for info in model.inputs}


CASES = {
    **{name: Case(model.path, model.inputs) for name, model in MODELS.items()},
    "minilm_quantized": Case(
        lambda: hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
        english,
        by_cosine,
    ),
    "piper": Case(lambda: hf_hub_download(*PIPER), speech),
    "vit": Case(lambda: MODELS_FOLDER / "vit.onnx", picture),
    **{
        path.stem: Case(functools.partial(Path, path))
        for path in sorted(LIGHT_MODELS.glob("*.onnx"))
    },
}


def check(case: Case) -> tuple[bool, str]:
    proto = onnx.load(case.path())
    if (last := proto.graph.node[-1]).op_type == "Softmax":
        # The light models have constant weights, so their probabilities alone would prove little.
        proto.graph.output.add(name=last.input[0])
    model = wr.load(proto)
    inputs = case.inputs() if case.inputs else noise_for(model)
    with wr.Worker(model, backend="gpu", host_fallback=False) as worker:
        outputs = worker.run(inputs)
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    verdicts = [
        case.judge(actual, expected)
        if actual.shape == expected.shape
        else (False, f"shape {actual.shape} for {expected.shape}")
        for actual, expected in zip(outputs.values(), session.run(None, inputs), strict=True)
    ]
    return all(agrees for agrees, _ in verdicts), ", ".join(text for _, text in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    onnxruntime.set_default_logger_severity(3)
    failed = []

    def row(name: str) -> tuple[str, str, str]:
        try:
            agrees, detail = check(CASES[name])
        except (wr.Error, OSError, SystemExit) as error:
            agrees, detail = False, " ".join(str(error).split())
        failed.extend([] if agrees else [name])
        return name, "agrees" if agrees else "FAILS", detail

    print(wr.default_device().summary)
    print_table(("Model", "Result", "Detail"), map(row, names))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
