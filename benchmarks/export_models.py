"""Export the benchmark models from `transformers` to ONNX, at opset 18.

    python benchmarks/export_models.py [NAME ...]

Needs torch, transformers and onnxscript; `benchmarks/setup` installs them.
"""

import argparse
from pathlib import Path

import torch
from catalogue import MODELS, MODELS_FOLDER, Inputs
from networks import build


def export(module: torch.nn.Module, inputs: Inputs, path: Path, torchscript: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    samples, partial = tuple(map(torch.from_numpy, inputs.values())), path.with_suffix(".partial")
    settings = {"opset_version": 18, "dynamo": not torchscript, "external_data": False}
    torch.onnx.export(module, samples, partial, input_names=list(inputs), verbose=False, **settings)
    partial.replace(path)


def main() -> None:
    names = [name for name, model in MODELS.items() if model.hub_file is None]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--folder", type=Path, default=MODELS_FOLDER)
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    arguments = parser.parse_args()
    for name in arguments.names or names:
        module, path = build(name, published=True), arguments.folder / f"{name}.onnx"
        export(module, MODELS[name].inputs(), path, arguments.torchscript)


if __name__ == "__main__":
    main()
