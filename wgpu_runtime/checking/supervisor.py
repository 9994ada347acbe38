"""Runs the cases in a child process, so that a crash or hang of the driver is a result too."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from wgpu_runtime.checking import device_cases, kernel_cases  # noqa: F401 (they add the cases)
from wgpu_runtime.checking.cases import CASES

#: A slow compiler takes seconds for a shader, and one case has a dozen.
_PATIENCE_SECONDS = 300.0
#: After this many, the driver is beyond help, and may be resetting the display each time.
_MOST_CRASHES = 5


class Result(NamedTuple):
    name: str
    #: "passed", "skipped", "wrong", "failed" with an error, or "crashed".
    status: str
    detail: Any = None

    @property
    def is_bad(self) -> bool:
        return self.status not in ("passed", "skipped")


def case_names() -> list[str]:
    return list(CASES)


class Supervisor(contextlib.ExitStack):
    """Starts the child at the first request, and again after each crash."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__()
        # The child must import the same copy of the package, wherever that came from.
        ours = {"PYTHONPATH": os.pathsep.join(sys.path), "WGPU_RUNTIME_POISON": "1"}
        self._environment = {**os.environ, **ours, **environment}
        self._child: subprocess.Popen[bytes] | None = None
        self._crashes = 0
        self.warnings: dict[str, None] = {}

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "wgpu_runtime.checking.child"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
        )
        self.enter_context(child)
        self.callback(child.kill)
        return child

    def ask(self, request: str) -> Result:
        """`request` is a case's name, "adapter" or "rates"."""
        if self._crashes >= _MOST_CRASHES:
            return Result(request, "skipped", f"the process had crashed {_MOST_CRASHES} times")
        child = self._child = self._child or self._start()
        assert child.stdin and child.stdout
        watchdog = threading.Timer(_PATIENCE_SECONDS, child.kill)
        start = time.monotonic()
        watchdog.start()
        try:
            with contextlib.suppress(OSError):  # It has died, which the empty answer shows.
                child.stdin.write(f"{request}\n".encode())
            answer = child.stdout.readline()
        finally:
            watchdog.cancel()
        if answer:
            status, detail, warnings = json.loads(answer)
            self.warnings.update(dict.fromkeys(warnings))
            return Result(request, status, detail)
        return self._crashed(request, child, hung=time.monotonic() - start >= _PATIENCE_SECONDS)

    def _crashed(self, request: str, child: subprocess.Popen[bytes], hung: bool) -> Result:
        self._child, self._crashes, code = None, self._crashes + 1, child.wait()
        self._log.seek(0)
        said = " ".join(self._log.read().decode(errors="replace").split())[-400:]
        self.close()
        end = f"hung for {_PATIENCE_SECONDS:g} s" if hung else f"ended with the code {code}"
        return Result(request, "crashed", f"the process {end}. {said}".strip())
