"""Runs packages that are built on ONNX Runtime, on it and after `patch_onnxruntime()`.

    python3 -m venv benchmarks/.cache/packages
    benchmarks/.cache/packages/bin/pip install -e . -r benchmarks/packages.txt
    benchmarks/.cache/packages/bin/python benchmarks/packages.py [NAME ...]

Each runs in a process of its own, which may not use the network. Texts and integers must be equal,
floats close, and no layer may run on the host. Exits with 1 if any package fails.
"""

import argparse
import importlib.metadata
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from package_cases import CASES, FILES

import wgpu_runtime as wr

QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def no_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise PermissionError(f"The package tried to reach {arguments}.")


def child(name: str, runtime: str, path: str) -> None:
    sys.addaudithook(no_network)
    if runtime == "ours":
        warnings.filterwarnings("error", "These layers run on the host|The provider options")
        wr.patch_onnxruntime()
    results = CASES[name].run()
    if runtime == "ours":
        assert wr.default_device().stats.dispatches > 0
    Path(path).write_bytes(pickle.dumps(results))


def results_on(name: str, runtime: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results")
        command = [sys.executable, __file__, "--child", name, runtime, str(path)]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
        if done.returncode:
            raise RuntimeError(f"On {runtime}:\n{done.stderr[-3000:]}")
        return pickle.loads(path.read_bytes())


def error_of(ours: Any, theirs: Any) -> float:
    """For floats, the largest difference over the largest value. For others, 0 or infinity."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert theirs.size, "There is nothing to compare."
    if theirs.dtype.kind == "f" and ours.shape == theirs.shape:
        return float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    return 0 if np.array_equal(ours, theirs) else np.inf


def check(name: str) -> bool:
    case = CASES[name]
    for needed in case.needs:
        if not (folder := FILES / needed.__name__).exists():
            shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
            draft.mkdir(parents=True)
            needed(draft)
            draft.rename(folder)
    title = f"{name} {importlib.metadata.version(name)}"
    try:
        theirs, ours = results_on(name, "theirs"), results_on(name, "ours")
    except RuntimeError as error:
        print(f"{title}: FAILED. {error}", flush=True)
        return False
    error = np.max([error_of(*pair) for pair in zip(ours, theirs, strict=True)])
    passed = bool(error <= case.tolerance)
    print(
        f"{title}: {'ok' if passed else 'FAILED'}, error {error:.0e}, {ours[0]!s:.70}", flush=True
    )
    return passed


def main() -> None:
    os.environ.update(QUIET)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return child(*arguments.child)
    passed = [check(name) for name in arguments.names or CASES]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
