"""Runs a test module's own functions in a new process, for what could abort."""

from processes import script


def isolated(*checks):
    """What they wrote to stderr, after checking that the process ended well."""
    calls = (f"import {x.__module__}; {x.__module__}.{x.__name__}()" for x in checks)
    return script("\n".join(calls)).stderr
