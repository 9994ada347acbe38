"""Checks whole models against ONNX Runtime's CPU output, with no layer on the host.

    benchmarks/run export_vit
    benchmarks/run --lavapipe check_models [NAME ...]

Exits with 1 if any model fails.
"""

import argparse
import functools
import sys
import tempfile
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


def is_finite(actual: np.ndarray, expected: np.ndarray) -> tuple[bool, str]:
    return bool(np.isfinite(actual).all()), f"{np.count_nonzero(~np.isfinite(actual))} not finite"


class Case(NamedTuple):
    path: Callable[[], Path | str]
    inputs: Callable[[], Inputs] | None = None
    judge: Judge = within(TOLERANCE)
    #: Values inside the model that must agree too, whatever `judge` allows the outputs.
    inner: tuple[str, ...] = ()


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


def styled_speech() -> Inputs:
    return {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]], np.int64),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.array([2], np.float32),
    }


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def fused_minilm(quantized: bool) -> Path:
    """As ONNX Runtime's transformer optimiser, and then its quantiser, leave it."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path = Path(scratch().name) / "minilm.onnx"
    optimize_model(str(MODELS["minilm"].path()), opt_level=0).save_model_to_file(str(path))
    if quantized:
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return path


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
    "minilm_fused": Case(functools.partial(fused_minilm, False), english),
    "minilm_fused_quantized": Case(functools.partial(fused_minilm, True), english, by_cosine),
    # Its samples depend on the phases of bins that hold only rounding noise.
    "kokoro": Case(
        lambda: hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        styled_speech,
        is_finite,
        ("/decoder/decoder/generator/ups.0/ConvTranspose_output_0",),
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
    judges = [case.judge] * len(proto.graph.output) + [within(TOLERANCE)] * len(case.inner)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in case.inner)
    model = wr.load(proto)
    inputs = case.inputs() if case.inputs else noise_for(model)
    with wr.Worker(model, backend="gpu", host_fallback=False) as worker:
        outputs = worker.run(inputs)
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    verdicts = [
        judge(actual, expected)
        if actual.shape == expected.shape
        else (False, f"shape {actual.shape} for {expected.shape}")
        for judge, actual, expected in zip(
            judges, outputs.values(), session.run(None, inputs), strict=True
        )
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
