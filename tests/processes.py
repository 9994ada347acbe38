"""Runs Python in a process of its own, for what could abort or needs another environment."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]

#: With these, neither Vulkan nor EGL finds a driver.
NO_ADAPTER = {
    "VK_ICD_FILENAMES": os.devnull,
    "VK_DRIVER_FILES": os.devnull,
    "__EGL_VENDOR_LIBRARY_FILENAMES": os.devnull,
    "WGPU_RUNTIME_ADAPTER": "",
    "WGPU_RUNTIME_LIMITS": "",
}


def python(*arguments, cwd=ROOT, **environment):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8", **environment},
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    # wgpu says this when it lists the adapters under Wine.
    result.stderr = result.stderr.replace("create_factory_media failed: 0x80004002\n", "")
    return result


def script(source, **environment):
    """Its result, after checking that it ended well."""
    result = python("-c", textwrap.dedent(source), **environment)
    assert result.returncode == 0, result.stderr
    return result
