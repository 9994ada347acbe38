"""Export the benchmark models from `transformers` to ONNX, at opset 18.

    python benchmarks/export_models.py [NAME ...]

Needs torch, transformers and onnxscript; `benchmarks/setup` installs them.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from catalogue import MODELS, MODELS_FOLDER


class OneOutput(torch.nn.Module):
    """Presents a `transformers` model as a function from one tensor to one tensor."""

    def __init__(self, model: torch.nn.Module, field: str) -> None:
        super().__init__()
        self.model = model
        self.field = field

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(x), self.field)


def resnet50() -> OneOutput:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return OneOutput(model, "logits")


def mobilenetv2() -> OneOutput:
    """Random weights, with batch statistics settled so that values neither die nor explode."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return OneOutput(model, "logits")


def dinov2() -> OneOutput:
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    return OneOutput(model, "last_hidden_state")


def distilgpt2() -> OneOutput:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return OneOutput(model, "logits")


def whisper() -> OneOutput:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    return OneOutput(model.encoder, "last_hidden_state")


BUILDERS: dict[str, Callable[[], OneOutput]] = {
    build.__name__: build for build in (resnet50, mobilenetv2, dinov2, distilgpt2, whisper)
}


def export(name: str, folder: Path, *, torchscript: bool) -> None:
    torch.manual_seed(0)
    module = BUILDERS[name]().eval()
    ((input_name, sample),) = MODELS[name].inputs().items()
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        module,
        (torch.from_numpy(sample),),
        folder / f"{name}.onnx",
        input_names=[input_name],
        output_names=[module.field],
        opset_version=18,
        dynamo=not torchscript,
        external_data=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BUILDERS)}; default: all")
    parser.add_argument("--folder", type=Path, default=MODELS_FOLDER)
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    arguments = parser.parse_args()
    for name in arguments.names or BUILDERS:
        export(name, arguments.folder, torchscript=arguments.torchscript)


if __name__ == "__main__":
    main()
