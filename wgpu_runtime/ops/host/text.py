"""String operators, such as those that scikit-learn's text vectorizers are exported with."""

import contextlib
import re
from collections.abc import Callable

import numpy as np

from wgpu_runtime.dtypes import INT64, Array, Shape
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference
from wgpu_runtime.ops.host.ml_attributes import choice, invalid

#: Alternatives and lazy repeats, of which RE2 takes the longest match here.
_DIFFERS_FROM_RE2 = re.compile(r"\||[*+?}]\?")


def _in_case(text: str, is_upper: bool = False) -> str:
    """One character for each, as in the C library: "ß" does not become "SS"."""
    change = str.upper if is_upper else str.lower
    if text.isascii():
        return change(text)
    return "".join(old if is_upper and len(change(old)) > 1 else change(old)[0] for old in text)


_CASES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": _in_case,
    "UPPER": lambda text: _in_case(text, is_upper=True),
}


@replaces_reference("StringNormalizer")
def string_normalizer(layer: Layer, x: Array) -> list[Array]:
    """The reference also strips accents, and removes stop words from within a string."""
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise InputError("it takes a vector of strings, or a matrix of one row")
    change = choice(layer, "case_change_action", _CASES, "NONE")
    fold = _CASES["NONE" if layer.attributes.get("is_case_sensitive") else "LOWER"]
    stop_words = set(map(fold, layer.attributes.get("stopwords", ())))
    kept = [change(text) for text in x.flat if fold(text) not in stop_words]
    return [np.array(kept or [""], object, ndmin=x.ndim)]


def _pattern(text: str) -> re.Pattern[str]:
    """ONNX Runtime reads it with RE2, whose classes such as `\\w` hold only ASCII."""
    structure = re.sub(r"\\.|\[(\\.|[^\]])*\]", "x", text)
    if not _DIFFERS_FROM_RE2.search(structure) and not re.search(r"\[:\^?\w+:\]", text):
        with contextlib.suppress(re.error, ValueError):
            return re.compile(text, re.ASCII)
    raise UnsupportedError(
        f"Python does not read the pattern {text!r} as RE2 does; export it without alternatives, "
        "lazy repeats and named classes"
    )


@replaces_reference("Tokenizer", domain="com.microsoft")
def tokenizer(layer: Layer, x: Array) -> list[Array]:
    """The tokens of each string along a new last axis, padded to the longest."""
    get, shortest = layer.attributes.get, layer.attributes.get("mincharnum", 1)
    if get("separators") == ("",) or get("tokenexp") == ".":
        rows = [list(text) for text in x.flat]
    elif separators := get("separators"):
        rows = [[text] for text in x.flat]
        for pattern in map(_pattern, separators):
            step = pattern.groups + 1  # `split` also returns what the groups match.
            rows = [[part for text in row for part in pattern.split(text)[::step]] for row in rows]
    elif expression := get("tokenexp"):
        pattern = _pattern(expression)
        rows = [[match[0] for match in pattern.finditer(text)] for text in x.flat]
    else:
        raise invalid(layer, "it lacks the attribute 'separators' or 'tokenexp'")
    rows = [[token for token in row if len(token) >= shortest] for row in rows]
    if get("mark") and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return [_padded(rows, x.shape, get("pad_value", ""))]


@replaces_reference("StringSplit")
def string_split(layer: Layer, x: Array) -> list[Array]:
    """The reference leaves trailing whitespace on the part that `maxsplit` leaves whole."""
    delimiter, most = layer.attributes.get("delimiter"), layer.attributes.get("maxsplit", -1)
    texts: list[str] = [text if delimiter else text.strip() for text in x.flat]
    rows = [text.split(delimiter or None, most) if text else [] for text in texts]
    return [_padded(rows, x.shape, ""), np.array(list(map(len, rows)), INT64).reshape(x.shape)]


def _padded(rows: list[list[str]], shape: Shape, filler: str) -> Array:
    width = max(map(len, rows), default=0)
    padded = [row + [filler] * (width - len(row)) for row in rows]
    return np.array(padded, object).reshape(*shape, width)
