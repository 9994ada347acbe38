"""Export the decoders that language_models.py checks, with the tools that publishers use.

    benchmarks/run export_decoders [NAME ...]

The first three are SmolLM2-135M-Instruct. "hub" is the optimum export, laid out as the Hub's onnx/
folders are, with a 4-bit variant. The rest are tiny random-weight models of newer architectures.
Each exporter gets an environment of its own, as optimum-onnx needs an older transformers.
"""

import argparse
import functools
import json
import shutil
import subprocess
import sysconfig
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from catalogue import MODELS_FOLDER
from export_language_model import QUESTION, REPOSITORY

DECODERS = MODELS_FOLDER / "decoders"
REFERENCE_TOKENS = 50
_EXPORTERS = {"genai": "onnxruntime-genai==0.18.*", "optimum": "optimum-onnx==0.1.*"}

_TINY = {
    "vocab_size": 49152,  # They borrow SmolLM2's tokenizer.
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN = {
    **_TINY,
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        **{"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    },
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
#: Each architecture's class in transformers, and its configuration.
ARCHITECTURES = {
    "gpt-oss": (
        "GptOssForCausalLM",
        {**_TINY, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    ),
    "lfm2-moe": (
        "Lfm2MoeForCausalLM",
        {**_TINY, **_EXPERTS, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    ),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _QWEN, "vision_config": _VISION},
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": {**_QWEN, **_EXPERTS, "shared_expert_intermediate_size": 32},
            "vision_config": _VISION,
        },
    ),
}


@functools.cache
def exporter(name: str) -> Callable[..., object]:
    """Runs a module in the exporter's environment, which takes torch from this one."""
    home = MODELS_FOLDER.parent / f"{name}_env"
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "benchmarks.pth").write_text(sysconfig.get_path("purelib"))

    def run(*arguments: object) -> object:
        return subprocess.run([home / "bin/python", "-m", *map(str, arguments)], check=True)

    run("pip", "install", "--quiet", _EXPORTERS[name])
    return run


def build(source: tuple[str, object], name: str) -> None:
    """ONNX Runtime GenAI's builder, into a folder for each variant."""
    # It quantises gpt-oss only from the publisher's own MXFP4 checkpoints.
    for precision in ["fp32"] if name == "gpt-oss" else ["fp32", "int4"]:
        with tempfile.TemporaryDirectory() as cache:
            exporter("genai")(
                *("onnxruntime_genai.models.builder", *source, "-o", DECODERS / name / precision),
                *("-p", precision, "-e", "cpu", "-c", cache, "--extra_options", "hf_token=false"),
                # So that ONNX Runtime does not round the activations, and is a close reference.
                "accuracy_level=0",
            )


def genai() -> None:
    from huggingface_hub import snapshot_download

    build(
        ("-i", snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.safetensors"])), "genai"
    )


def optimum() -> None:
    arguments = "--model", REPOSITORY, "--task", "text-generation-with-past", DECODERS / "optimum"
    exporter("optimum")("optimum.commands.optimum_cli", "export", "onnx", *arguments)


def hub() -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source, target = DECODERS / "optimum", DECODERS / "hub"
    (target / "onnx").mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        shutil.copy(file, target / "onnx" if ".onnx" in file.name else target)
    quantizer = MatMulNBitsQuantizer(str(source / "model.onnx"), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target / "onnx/model_q4.onnx"))


def tiny(name: str) -> None:
    title, settings = ARCHITECTURES[name]
    architecture = getattr(transformers, title)
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**settings))
    for parameter in model.parameters():  # Biases and norms start as constants, which hide faults.
        parameter.data += 0.05 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(REPOSITORY).save_pretrained(folder)
        build(("-i", folder), name)


def reference() -> None:
    """PyTorch's greedy reply."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    start = prompt["input_ids"].shape[1]
    tokens = model.generate(**prompt, max_new_tokens=REFERENCE_TOKENS, do_sample=False)[0].tolist()
    reply = {"messages": messages, "prompt": tokens[:start], "tokens": tokens[start:]}
    (DECODERS / "reference.json").write_text(json.dumps(reply))


def main() -> None:
    exports = {x.__name__: x for x in (reference, optimum, hub, genai)}
    exports |= {name: functools.partial(tiny, name) for name in ARCHITECTURES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(exports))
    names = parser.parse_args().names
    if not exports.keys() >= set(names):
        parser.error(f"the names are {', '.join(exports)}")
    DECODERS.mkdir(parents=True, exist_ok=True)
    for name in names:
        exports[name]()


if __name__ == "__main__":
    main()
