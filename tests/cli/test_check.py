"""`check` finds faults. scripts/test-platforms runs all its cases."""

import json
import os

import numpy as np
import pytest
from processes import python

from wgpu_runtime.checking import Supervisor, supervisor
from wgpu_runtime.checking.cases import Mismatch, compare

#: Python imports this file at its start, so the faults reach the child.
FAULTS = """
import os, sys, time, jinja2
read = jinja2.FileSystemLoader.get_source

def get_source(loader, environment, name):
    source, *rest = read(loader, environment, name)
    if name == "norm/lrn.wgsl":
        print("the driver's last words", file=sys.stderr, flush=True)
        os._exit(11)
    if name == "image/grid.wgsl":
        time.sleep(600)
    faults = {
        "norm/softmax.wgsl": ("1.0 / total", "1.001 / total"),
        "index/gather/elements.wgsl": ("store_y(", "store_z("),
        "attention/by_query.wgsl": ("fma(v{{ j }}", "fma({{ '-' * (r == 3) }}v{{ j }}"),
    }
    return source.replace(*faults.get(name, ("", ""))), *rest

jinja2.FileSystemLoader.get_source = get_source
"""


def check(*arguments, **environment):
    return python("-m", "wgpu_runtime", "check", *arguments, **environment)


@pytest.fixture
def faults(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)


def test_broken_shaders_and_a_crash_are_findings_and_the_rest_goes_on(faults):
    expected = {
        "attention/Attention": ("wrong", "with the tile 4 1 8 8, "),
        "attention/Attention of many queries": ("wrong", "values differ"),
        "norm/Softmax of 52": ("wrong", "of 260 values differ"),
        "norm/LRN": ("crashed", "code 11. the driver's last words"),
        "index/GatherElements": ("failed", "did not compile"),
        "index/NonZero": ("passed", ""),
    }
    only = [f"--only={name}" for name in expected]
    result = check("--json", *only, WGPU_RUNTIME_KERNELS="software")
    report = json.loads(result.stdout)
    assert (result.returncode, report["version"], report["passed"]) == (1, 1, False)
    for case, (name, (status, detail)) in zip(report["cases"], expected.items(), strict=True):
        assert (case["name"], case["status"]) == (name, status)
        assert detail in (case["detail"] or "")


def test_a_hang_is_a_finding_and_enough_crashes_end_the_check(faults, monkeypatch):
    monkeypatch.setattr(supervisor, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(supervisor, "_MOST_CRASHES", 1)
    with Supervisor({}) as child:
        assert child.ask("image/GridSample").detail.startswith("the process hung for 1 s.")
        assert child.ask("index/NonZero").status == "skipped"


def test_a_sound_adapter_passes_and_its_shaders_can_be_kept(tmp_path):
    result = check("--only", "norm/LRN", WGPU_RUNTIME_DUMP_SHADERS=str(tmp_path))
    assert result.returncode == 0 and "1 passed" in result.stdout
    (shader,) = tmp_path.glob("norm/lrn/*.wgsl")
    assert "@compute" in shader.read_text("utf-8")


@pytest.mark.parametrize(
    ("option", "message"),
    [("--only=cnov", "linalg, conv"), ("--adapter=acme", "No adapter matches")],
)
def test_a_bad_option_is_explained(option, message):
    result = check(option)
    assert result.returncode == 1 and message in result.stderr


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (0.0, np.nan),
        (np.nan, 0.0),
        (1e308, np.inf),
        (np.inf, -np.inf),
        (1, 1.0),
        (2**60 + 1, 2**60),
    ],
)
def test_no_tolerance_hides_a_special_value_or_an_integer(actual, expected):
    with np.errstate(all="ignore"), pytest.raises(Mismatch):
        compare([actual, actual], [expected, expected], 0.1)
