"""What import-linter cannot see: a package uses another only through that one's `__init__`."""

import ast
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = [*(ROOT / "wgpu_runtime").rglob("*.py"), *(ROOT / "widgets").glob("*.py")]
#: They list public names by the file that has them.
LISTS_OF_NAMES = [ROOT / "wgpu_runtime" / f"{x}.py" for x in ("_api", "fft", "linalg", "random")]
TREES = {path: ast.parse(path.read_text("utf-8")) for path in FILES}


def package_of(path):
    parts = path.relative_to(ROOT).parts
    return parts[1] if parts[0] == "wgpu_runtime" else parts[0]


def test_imports_go_through_a_packages_init():
    deep = [
        f"{path.name}: {node.module}"
        for path, tree in TREES.items()
        if path not in LISTS_OF_NAMES
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("wgpu_runtime.")
        if node.module.split(".")[1] != package_of(path).removesuffix(".py")
        if node.module.count(".") > 1 or any(x.name.startswith("_") for x in node.names)
    ]
    assert not deep


def test_no_package_touches_anothers_underscored_members():
    defined, used = defaultdict(set), defaultdict(set)
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                defined[node.name].add(package_of(path))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(package_of(path))
            elif isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
                (defined if is_own else used)[node.attr].add(package_of(path))
    of_namedtuple = {"_asdict", "_fields", "_make", "_replace"}
    private = {name for name in defined if name[0] == "_" and name[:2] != "__"} - of_namedtuple
    assert not {name: used[name] - defined[name] for name in private if used[name] - defined[name]}


def test_no_shader_takes_the_zero_value_of_an_alias():
    """For `Real()` beside `f32()`, wgpu defines one HLSL function twice. Write `Real(0.0)`."""
    text = "".join(path.read_text("utf-8") for path in (ROOT / "shaders").rglob("*.wgsl"))
    aliases = "|".join(re.findall(r"^alias (\w+)", text, re.MULTILINE))
    assert re.findall(rf"\b(?:{aliases})\(\)", text) == []
