"""The benchmark models: where each file is, and the inputs it is timed on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODELS_FOLDER = Path(os.environ.get("BENCHMARK_MODELS", Path(__file__).parent / ".cache/models"))

Inputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    inputs: Callable[[], Inputs]
    hub_file: tuple[str, str] | None = None

    def path(self) -> Path:
        path = MODELS_FOLDER / f"{self.name}.onnx"
        if path.exists():
            return path
        if self.hub_file is None:
            raise SystemExit(f"{path} is missing: run benchmarks/setup to export it.")
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*self.hub_file))


def tokens(length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 30000, (1, length), dtype=np.int64)


def sentence(length: int = 128) -> Inputs:
    ids = tokens(length)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def noise(name: str, *shape: int) -> Callable[[], Inputs]:
    return lambda: {name: np.random.default_rng(0).standard_normal(shape, dtype=np.float32)}


def decoding_step(length: int) -> Inputs:
    """SmolLM2's next token, after `length` others."""
    cache = noise("", 60, 1, 3, length, 64)()[""]
    names = (f"past_key_values.{block}.{kind}" for block in range(30) for kind in ("key", "value"))
    return {"input_ids": tokens(1), **dict(zip(names, cache, strict=True))}


CONVOLUTIONAL = "mobilenetv2", "resnet50"
picture = noise("pixel_values", 1, 3, 224, 224)

MODELS = {
    model.name: model
    for model in (
        Benchmark(
            "minilm",
            "all-MiniLM-L6-v2, 128 tokens",
            sentence,
            ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        ),
        Benchmark("mobilenetv2", "MobileNetV2, 224²", picture),
        Benchmark("resnet50", "ResNet-50, 224²", picture),
        Benchmark("dinov2", "DINOv2-small, 224²", picture),
        Benchmark("distilgpt2", "distilgpt2, 32 tokens", lambda: {"input_ids": tokens(32)}),
        Benchmark("whisper", "Whisper-tiny encoder", noise("input_features", 1, 80, 3000)),
    )
}
QUANTIZED = {
    "minilm_int8": Benchmark(
        "minilm_int8",
        "MiniLM, the publisher's int8",
        sentence,
        ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    ),
    "smollm2_int4": Benchmark(
        "decoders/genai/int4/model",
        "SmolLM2 in int4, the 65th token",
        lambda: {**decoding_step(64), "attention_mask": np.ones((1, 65), np.int64)},
    ),
}
