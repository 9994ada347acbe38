"""Checks `load` on PyTorch's objects, against PyTorch. It is too heavy a package for the tests.

benchmarks/run --lavapipe pytorch [PYTEST ARGUMENTS ...]
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import transformers
from timing import TOLERANCE
from torch import nn

import wgpu_runtime as wr

torch.manual_seed(0)
X = torch.randn(2, 4)


class Function(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(x)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout())
        self.head = nn.Linear(8, 3)
        self.stem[1].running_mean.normal_()

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.head(self.stem(x)) + (0 if bias is None else bias)


def assert_agrees(model: wr.Model, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*args, **kwargs))
    inputs = dict(zip(model.inputs, args, strict=False)) | kwargs
    outputs = wr.Worker(model, backend="gpu", host_fallback=False).run(inputs)
    for ours, theirs in zip(outputs.values(), map(np.asarray, expected), strict=True):
        bound = TOLERANCE * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, strict=True)


def test_the_manuals_examples_run() -> None:
    for page in ("README.md", "docs/pytorch.md"):
        text = (Path(__file__).parents[1] / page).read_text()
        (example,) = (x for x in re.findall(r"```py\n(.*?)```", text, re.S) if "torch" in x)
        exec(example, {})


@pytest.mark.parametrize("examples", [(X,), [X], X, X.numpy(), {"x": X}], ids=type)
def test_examples_in_each_form(examples: Any) -> None:
    module = Net().eval()
    assert_agrees(wr.load(module, example_inputs=examples), module, 2 * X)


def test_inputs_have_their_parameters_names_and_the_open_dimensions() -> None:
    module, examples = Net().eval(), {"x": X, "bias": torch.ones(3)}
    model = wr.load(module, example_inputs=examples, dynamic_shapes={"x": {0: "n"}, "bias": None})
    assert {x.name: x.shape for x in model.inputs} == {"x": ("n", 4), "bias": (3,)}
    assert_agrees(model, module, x=torch.randn(7, 4), bias=torch.randn(3))


class Difference(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"difference": a - 2 * b, "sum": a + b, "b": -b}


@pytest.mark.parametrize("examples", [(X, X), {"b": X, "a": X}], ids=type)
def test_one_example_serves_two_inputs_and_keys_name_the_outputs(examples: Any) -> None:
    model = wr.load(module := Difference().eval(), example_inputs=examples)
    assert model.inputs == ("a", "b") and model.outputs[:2] == ("difference", "sum")
    assert_agrees(model, module, X, X.exp())


def test_arrays_in_a_list() -> None:
    module = Function(lambda x: x[0] - x[1])
    model = wr.load(module, example_inputs=([X.numpy(), X.numpy()],))
    np.testing.assert_array_equal(model(X, 2 * X).numpy(), -X)


def test_a_buffer_that_changes_is_warned_of() -> None:
    module = Function(lambda x: x + module.calls.add_(1))
    module.register_buffer("calls", torch.zeros(1))
    with pytest.warns(UserWarning, match=r"changes its buffers \(calls\)"):
        wr.load(module, example_inputs=X)


def test_module_names_reach_the_trace() -> None:
    trace = wr.Worker(wr.load(Net().eval(), example_inputs=X)).trace(X)
    assert {"stem", "head"} <= {row.name.partition(".")[0] for row in trace.modules}


def test_the_exporters_own_objects() -> None:
    module = Net().eval()
    program = torch.export.export(module, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    converted = torch.onnx.export(program, verbose=False)
    for source in (program, converted, converted.model):
        assert_agrees(wr.load(source), module, torch.randn(5, 4))


def test_a_module_in_training_is_exported_for_inference_and_left_as_it_was() -> None:
    module = Net()
    module.head.eval()
    with pytest.warns(UserWarning, match="Net is in training mode"):
        model = wr.load(module, example_inputs=(X,))
    assert module.training and module.stem[1].training and not module.head.training
    assert_agrees(model, module.eval(), X)


def test_later_training_does_not_reach_the_model() -> None:
    module = nn.Linear(4, 4096).eval()
    model, expected = wr.load(module, example_inputs=(X,)), module(X).detach()
    module.weight.data.zero_()
    assert_agrees(model, Function(lambda x: expected), X)


def small(kind: type[transformers.PretrainedConfig], **sizes: int) -> nn.Module:
    sizes |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    return transformers.AutoModel.from_config(kind(num_hidden_layers=2, use_cache=False, **sizes))


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(100, (batch, length))


def sequence(batch: int, length: int) -> torch.Tensor:
    return torch.randn(batch, length, 32)


def picture(batch: int, side: int) -> torch.Tensor:
    return torch.randn(batch, 3, 32, 32)


ARCHITECTURES = {
    "bert": (lambda: small(transformers.BertConfig), tokens),
    "llama": (lambda: small(transformers.LlamaConfig, num_key_value_heads=2), tokens),
    "vit": (lambda: small(transformers.ViTConfig, image_size=32, patch_size=8), picture),
    "resnet": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig(depths=[1] * 4)),
        picture,
    ),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), sequence),
    "lstm": (lambda: nn.LSTM(32, 16, batch_first=True, bidirectional=True), sequence),
    "upsampling": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(3, 8, 4, 2),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.PixelShuffle(2),
        ),
        picture,
    ),
    "cond": (
        lambda: Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
        sequence,
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_at_other_shapes_than_the_examples(name: str) -> None:
    make, inputs = ARCHITECTURES[name]
    module, axes = make().eval(), {0: "batch"} | ({1: "length"} if inputs is tokens else {})
    model = wr.load(module, example_inputs=(inputs(2, 6),), dynamic_shapes=(axes,))
    if isinstance(module, transformers.PreTrainedModel):
        assert model.outputs[0] == "last_hidden_state"
    assert_agrees(model, module, inputs(3, 9 if inputs is tokens else 6))


@pytest.mark.parametrize(
    "module, options, message",
    [
        (Net().eval(), {}, r"example_inputs=\(x,\)"),
        (Function(lambda x: x if x.sum() > 0 else -x), {"example_inputs": X}, r"torch\.cond"),
        (
            Function(lambda x: torch.linalg.eigvalsh(x @ x.T)),
            {"example_inputs": X},
            "(?s)eigh.*other op",
        ),
        (nn.Linear(5, 3).eval(), {"example_inputs": X}, r"(?s)\[2, 4\].*Check that module"),
        (Net().eval(), {"example_inputs": X, "dynamic_shapes": {"y": {0: "n"}}}, "arg names"),
    ],
    ids=["no examples", "branch", "operator", "shape", "dynamic_shapes"],
)
def test_a_failure_says_what_to_do(module: nn.Module, options: Any, message: str) -> None:
    with pytest.raises(wr.Error, match=message) as caught:
        wr.load(module, **options)
    assert len(str(caught.value)) < 1200


def test_without_the_exporter_it_says_what_to_install() -> None:
    source = (
        "import sys, torch, wgpu_runtime as wr; sys.modules['onnxscript'] = None; "
        "wr.load(torch.nn.ReLU().eval(), example_inputs=torch.ones(1))"
    )
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.stderr.endswith("pip install onnxscript\n")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "--disable-warnings", *sys.argv[1:]]))
