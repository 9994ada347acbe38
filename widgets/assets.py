"""The explorer's script, style and colours."""

import re
from pathlib import Path

#: Okabe and Ito's colours, which stay apart under colour blindness, and grey for the rest.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#56b4e9", "#d55e00", "#cc79a7", "#f0e442", "#999999")

_STATIC = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)


def asset(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def bundle(entry: str) -> str:
    """A module with all that it imports, as one. So top-level names are unique across files."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = asset(name)
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = _EXPORT.sub("", _IMPORT.sub("", source))

    add(entry)
    return "\n".join(sources.values())
