"""Reports which Python code runs during a trace, and which names that code uses."""

import dis
import enum
import functools
import re
import sys
import sysconfig
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any, NamedTuple

#: Their state, and what they do, has no bearing on a function's result.
_IGNORED = {"wgpu_runtime", "importlib", "logging", "warnings", "ipykernel", "IPython", "tqdm"}
_BY_NAME = {"getattr", "hasattr", "setattr"}
#: With these, code can use attributes that it does not name.
_REFLECTION = {"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
#: The instructions after `getattr` in `getattr(a.b, "name", default)`.
_LITERAL_NAME = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (?=(LOAD_\w+ )?(PRE)?CALL )")


class CodeOrigin(enum.Enum):
    USER = enum.auto()
    INSTALLED = enum.auto()
    #: Python's own library, and NumPy.
    STANDARD = enum.auto()
    IGNORED = enum.auto()


@functools.lru_cache(maxsize=4096)
def origin_of(module: str | None) -> CodeOrigin:
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    if package in _IGNORED:
        return CodeOrigin.IGNORED
    if package in ("numpy", "ml_dtypes"):
        return CodeOrigin.STANDARD
    if package != "__main__" and ("site-packages" in file or "dist-packages" in file):
        return CodeOrigin.INSTALLED
    is_shadowed = file.endswith(".py") and not file.startswith(sysconfig.get_path("stdlib"))
    is_standard = package in sys.stdlib_module_names and not is_shadowed
    return CodeOrigin.STANDARD if is_standard else CodeOrigin.USER


class Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    imports: set[str]
    #: It may use attributes other than `attributes`.
    reflects: bool


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    names, reflects = Names(set(), set(), set(), False), False
    steps = [each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL"]
    for at, step in enumerate(steps):
        name = step.argval if step.opcode in dis.hasname else step.opname
        if step.opname == "IMPORT_NAME":
            names.imports.add(name)
            names.attributes.update(name.split("."))
        elif step.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            names.globals.add(name)
        elif step.opcode in dis.hasname:
            names.attributes.add(name)
        elif isinstance(step.argval, str) and "{" in step.argval:  # A template for `str.format`.
            names.attributes.update(re.findall(r"\.(\w+)", step.argval))
        if name in _BY_NAME:
            following = "".join(f"{each.opname} " for each in steps[at + 1 : at + 12])
            if literal := _LITERAL_NAME.match(following):
                names.attributes.add(steps[at + literal[0].count(" ")].argval)
                continue
        reflects |= name in _REFLECTION or name in _BY_NAME or name == "MATCH_CLASS"
    return names._replace(reflects=reflects)


def builtin_name(function: Any) -> str:
    """As in `time.time` or `datetime.now`."""
    owner = function.__self__
    prefix = owner.__name__ if issubclass(type(owner), type) else function.__module__
    return f"{prefix}.{function.__name__}"


def observe(
    call: Callable[[], Any],
    on_frame: Callable[[FrameType, CodeOrigin], None],
    on_call: Callable[[str], None],
    namespaces: Container[int],
) -> tuple[Any, bool]:
    """Run `call`, and report each frame before it starts and the name of each standard function.

    Reports pause inside an ignored package, except where that calls back into code whose globals
    have their id in `namespaces`. Returns the result, and whether Python made any reports: it
    makes none at a debugger's prompt.
    """
    #: The frames at which reports paused and resumed, in turn.
    switches: list[FrameType] = []
    probes: list[None] = []

    def hook(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            is_paused = len(switches) % 2 == 1
            if not is_paused or id(frame.f_globals) in namespaces:
                origin = origin_of(frame.f_globals.get("__name__"))
                if is_paused or origin is CodeOrigin.IGNORED:
                    switches.append(frame)
                if origin is not CodeOrigin.IGNORED:
                    on_frame(frame, origin)
                if origin is CodeOrigin.STANDARD:
                    on_call(f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}")
        elif event == "return":
            if switches and switches[-1] is frame:
                switches.pop()
        elif event == "c_call" and len(switches) % 2 == 0:
            on_call(builtin_name(function))

    previous: Any = sys.getprofile()
    try:
        sys.setprofile(lambda *_: probes.append(None))
        sys.setprofile(hook)
        return call(), bool(probes)
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile uses the same slot before Python 3.12.
            previous.enable()
