"""Runs a test module's own functions in a new process, for what could abort."""

import inspect
from pathlib import Path

from processes import script


def isolated(*checks):
    """What they wrote to stderr, after checking that the process ended well."""
    folder = str(Path(inspect.getfile(checks[0])).parent)
    calls = (f"import {x.__module__}; {x.__module__}.{x.__name__}()" for x in checks)
    return script("\n".join([f"import sys; sys.path.append({folder!r})", *calls])).stderr
