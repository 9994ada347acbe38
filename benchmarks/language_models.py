"""LanguageModel on the exports of export_decoders.py: is it right, and how fast?

    benchmarks/run export_decoders
    benchmarks/run --lavapipe language_models [NAME/VARIANT ...]

Each model writes a greedy reply. ONNX Runtime then reads the prompt and that reply in one run on
the CPU, and the error is the largest difference of a logit, over the largest logit. The tiny models
get a prompt of more than one chunk. The run fails if an error is above 1e-4, if a layer runs on the
host, or if SmolLM2 in float32 strays from PyTorch's prompt, tokens or text.
"""

import argparse
import json
import time
from collections.abc import Sequence

import numpy as np
import onnxruntime
from catalogue import MODELS_FOLDER
from timing import figure, print_table
from tokenizers import Tokenizer

import wgpu_runtime as wr
from wgpu_runtime.sizes import format_bytes
from wgpu_runtime.text.decoder import CHUNK

DECODERS = MODELS_FOLDER / "decoders"
FLOAT32 = "optimum/default", "genai/fp32"
SMOLLM2 = *FLOAT32, "hub/q4", "genai/int4"
_HYBRIDS = "lfm2-moe", "qwen3.5", "qwen3.5-moe"
TINY = "gpt-oss/fp32", *(f"{name}/{variant}" for name in _HYBRIDS for variant in ("fp32", "int4"))
TOLERANCE = 1e-4
#: The prompt and the first tokens compile the shaders, and are not timed.
WARM_UP = 3


def logits_of_onnxruntime(name: str, variant: str, tokens: Sequence[int]) -> np.ndarray:
    folder = DECODERS / name
    files = {"optimum": "model.onnx", "hub": f"onnx/model_{variant}.onnx"}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        folder / files.get(name, f"{variant}/model.onnx"), options
    )
    sizes = {"batch_size": 1, "past_sequence_length": 0}
    if name not in files:
        config = json.loads((folder / variant / "genai_config.json").read_text())
        sizes["kv_cache_dim"] = config["model"]["decoder"]["head_size"]
    # Any other open axis is as long as the text, which is room enough for a windowed cache.
    values = {"input_ids": tokens, "attention_mask": 1, "position_ids": range(len(tokens))}
    feeds = {}
    for x in session.get_inputs():
        shape = [dim if isinstance(dim, int) else sizes.get(dim, len(tokens)) for dim in x.shape]
        feeds[x.name] = np.full(shape, values.get(x.name, 0), "int64" if x.name in values else "f4")
    return session.run(["logits"], feeds)[0][0]


def measure(title: str) -> Sequence[object]:
    name, variant = title.split("/")
    reference = json.loads((DECODERS / "reference.json").read_text())
    prompt, count = reference["prompt"], len(reference["tokens"])
    if title in TINY:
        prompt, count = np.random.default_rng(0).integers(3, 49152, CHUNK + 9).tolist(), 12
    tokens, logits, times = prompt.copy(), [], []
    with wr.LanguageModel(DECODERS / name, variant=variant) as model:
        greedy = model._sampler.chooser(0, 1, None)

        def choose(scores: wr.Tensor) -> int:
            logits.append(scores.numpy().ravel())
            return greedy(scores)

        for _ in range(count):
            tokens.append(model._decoder.next_token(tokens, choose))
            times.append(time.perf_counter())
        stats, on_host = model.stats, model._decoder.worker.host_layers
        text = title in FLOAT32 and "".join(
            model.generate(reference["messages"], max_new_tokens=count)
        )
    expected = logits_of_onnxruntime(name, variant, tokens[:-1])[-count:]
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    agreed = np.cumprod(np.equal(tokens[-count:], reference["tokens"][:count])).sum()
    if on_host or not error <= TOLERANCE:
        raise SystemExit(f"{title} has an error of {error:.1e}, and on the host: {on_host}.")
    if title in FLOAT32:
        tokenizer = Tokenizer.from_file(str(DECODERS / "optimum/tokenizer.json"))
        is_same = model._tokenizer.encode(reference["messages"]) == prompt and agreed == count
        if not is_same or text != tokenizer.decode(reference["tokens"]):
            raise SystemExit(f"{title} strays from PyTorch after {agreed} tokens: {text!r}.")
    return (
        title,
        f"{error:.0e}",
        f"{agreed} of {count}" if title in SMOLLM2 else "",
        figure((count - WARM_UP) / (times[-1] - times[WARM_UP - 1])),
        stats.dispatches,
        *map(format_bytes, (stats.weight_bytes, stats.peak_bytes)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*SMOLLM2, *TINY])
    titles = parser.parse_args().models
    if not {*SMOLLM2, *TINY} >= set(titles):
        parser.error(f"the models are {', '.join([*SMOLLM2, *TINY])}")
    if not (DECODERS / "reference.json").exists():
        raise SystemExit("Run benchmarks/run export_decoders first.")
    print(wr.default_device().summary)
    checks = "Export", "Error", "First tokens as PyTorch's"
    print_table((*checks, "Tokens/s", "Dispatches", "Weights", "Peak"), map(measure, titles))


if __name__ == "__main__":
    main()
