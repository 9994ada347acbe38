"""What is released must keep working. Add to the snapshot; never change or remove a line."""

import inspect
from pathlib import Path

import wgpu_runtime.widgets

import wgpu_runtime as wr
import wgpu_runtime.backend
import wgpu_runtime.ray

SNAPSHOT = Path(__file__).with_name("public_api.txt")


def signature(function):
    """Its parameters' names, kinds and defaults."""
    full = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    return str(full.replace(parameters=bare, return_annotation=full.empty))


def describe():
    for module in (wr, wr.backend, wr.fft, wr.linalg, wr.random, wr.ray, wr.widgets):
        for name in module.__all__:
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield title + (signature(value) if callable(value) else "")
                continue
            yield title
            ours = [kind for kind in value.__mro__ if kind.__module__.startswith("wgpu_runtime")]
            for member in sorted({member for kind in ours for member in vars(kind)}):
                found = getattr(value, member, None)
                is_function = inspect.isfunction(found) or inspect.ismethod(found)
                if member == "__init__" and is_function and name not in ("Model", "Layer", "Trace"):
                    yield title + signature(found)
                elif not member.startswith("_"):
                    yield f"{title}.{member}{signature(found) if is_function else ''}"


def test_the_public_api_is_as_in_its_snapshot():
    assert list(describe()) == SNAPSHOT.read_text("utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(describe()) + "\n")
