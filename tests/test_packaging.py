import os
import shutil
import subprocess
import sys

import pytest
from processes import ROOT


def call(*command, cwd, **environment):
    arguments = [str(part) for part in command]
    result = subprocess.run(
        arguments, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    """A git repository with the working tree's files."""
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "checkout" / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        call("git", *step, cwd=tmp_path / "checkout")
    return tmp_path / "checkout"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_works_when_installed(checkout, tmp_path, route):
    source, site = f"git+{checkout.as_uri()}", tmp_path / "site"
    if route == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=checkout)
        (source,) = tmp_path.glob("*.whl")
    call(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source, cwd=tmp_path
    )
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"bin", "wgpu_runtime"}
    assert (site / "wgpu_runtime/py.typed").exists()
    for folder in ("shaders", "widgets"):
        for file in (checkout / folder).rglob("*.*"):
            assert (site / "wgpu_runtime" / file.relative_to(checkout)).exists()

    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    locate = (
        "import wgpu_runtime.shaders as s, wgpu_runtime.widgets as w; print(s.__file__, w.__file__)"
    )
    # Started in the checkout, Python finds the package there, without its two mapped folders.
    for folder, home in ((tmp_path, site), (checkout, checkout)):
        assert call(sys.executable, "-c", locate, cwd=folder, PYTHONPATH=path).count(str(home)) == 2
    (tmp_path / "test_it.py").write_text("def test_it(no_tensor_leaks): pass")
    # Found through its entry point, and not a second time through -p.
    for options in ([], ["-p", "wgpu_runtime.pytest_plugin"]):
        command = sys.executable, "-m", "pytest", "test_it.py", "--wgpu-limits=baseline", *options
        assert "1 passed" in call(*command, cwd=tmp_path, PYTHONPATH=path)
    assert "of 360" in call(site / "bin/wgpu-runtime", "demo", cwd=tmp_path, PYTHONPATH=path)
