"""Packages that are built on ONNX Runtime, unchanged. benchmarks/packages.py runs more."""

import re
from pathlib import Path

import numpy as np
import pytest
from graphs import assert_same
from huggingface_hub import hf_hub_download
from processes import ROOT

import wgpu_runtime as wr

pytestmark = pytest.mark.filterwarnings("error", "ignore:The WebGPU adapter is a software one")


def on_both(use, device):
    """What `use()` gives on this runtime, and on ONNX Runtime."""
    before = device.stats.dispatches
    theirs = use()
    assert device.stats.dispatches == before
    with wr.patch_onnxruntime():
        ours = use()
    assert device.stats.dispatches > before
    return ours, theirs


def test_fastembed(tmp_path, wgpu_device):
    from fastembed import TextEmbedding

    files = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json"
    for name in (*files.split(), "onnx/model.onnx"):
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
        (tmp_path / path.name).symlink_to(path)

    def embed():
        name = "sentence-transformers/all-MiniLM-L6-v2"
        model = TextEmbedding(name, str(tmp_path / "cache"), specific_model_path=str(tmp_path))
        return np.stack(list(model.embed(["Hello world", "A cat sat down"])))

    assert_same(*on_both(embed, wgpu_device), 1e-4)


def test_magika(wgpu_device):
    from magika import Magika

    paths = [__file__, ROOT / "pyproject.toml"]
    ours, theirs = on_both(lambda: Magika().identify_paths(paths), wgpu_device)
    assert [x.output.label for x in ours] == ["python", "toml"]
    np.testing.assert_allclose([x.score for x in ours], [x.score for x in theirs], atol=1e-4)


def test_the_manuals_examples_run(capsys):
    text = (ROOT / "README.md").read_text() + (ROOT / "docs/onnxruntime.md").read_text()
    examples = [x for x in re.findall(r"```py\n(.*?)```", text, re.S) if "patch_onnxruntime" in x]
    import magika  # noqa: F401  (First imported under the patch, it would stay on this runtime.)

    with wr.patch_onnxruntime():  # The examples' own patch would outlast the test.
        exec("\n".join(examples), {})
    assert capsys.readouterr().out == "python\n"
