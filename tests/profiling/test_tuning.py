import json

import onnx
import pytest
from conftest import open_device
from graphs import build, check, node, noise
from typer.testing import CliRunner

import wgpu_runtime as wr
from wgpu_runtime import cli
from wgpu_runtime.gpu.tuning import variant_name
from wgpu_runtime.profiling import tuner

X = {"x": noise(20, 16)}
PROTO = build([node("MatMul", "x w", "y")], X, constants={"w": noise(16, 8)})


def tile_in_use():
    device = open_device(kernels="software")
    check(PROTO, X, device)
    worker = wr.Worker(wr.load(PROTO), device=device)
    worker.run(X)
    ((_, ((dispatch, _),)),) = tuner.planned_launches(worker)
    return variant_name(dict(dispatch.constants)["tile"])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WGPU_RUNTIME_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WGPU_RUNTIME_KERNELS", "software")
    monkeypatch.setattr("wgpu_runtime.memory.device._default", None)
    return open_device()._gpu.target.tuning


def test_the_winner_is_kept_and_used(cache, tmp_path, monkeypatch):
    """The launches are really timed; a handicap makes the winner certain."""
    onnx.save(PROTO, tmp_path / "model.onnx")
    default, real = tile_in_use(), tuner.seconds_of

    def handicapped(gpu, launches):
        return real(gpu, launches) + 10 * (dict(launches[0][0].constants)["tile"].rows != 8)

    monkeypatch.setattr(tuner, "seconds_of", handicapped)
    result = CliRunner().invoke(cli.app, ["tune", str(tmp_path / "model.onnx")])
    assert result.exit_code == 0 and str(cache.path) in result.output
    assert default != tile_in_use() == "8 1 8 1 1 none 1"


def version_1(tuning):
    choices = {"product 1x32x8x16": "4 1 8 1 1 none 1"}
    return {
        "format": "wgpu-runtime-tuning",
        "version": 1,
        "setup": tuning.setup,
        "choices": choices,
    }


def test_a_version_1_file_opens_and_a_damaged_or_outdated_one_is_ignored(cache):
    default, good = tile_in_use(), version_1(cache)
    cache.path.parent.mkdir()
    cache.path.write_text(json.dumps(good))
    assert tile_in_use() == "4 1 8 1 1 none 1" != default
    changes = [{"version": 2}, {"setup": "another driver"}, {"choices": 5}]
    changes += [{"choices": {"product 1x32x8x16": value}} for value in ("9 9 9", [1], None)]
    for text in [*(json.dumps(good | change) for change in changes), "", "[]", '{"format"']:
        cache.path.write_text(text)
        assert tile_in_use() == default
