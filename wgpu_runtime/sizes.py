"""Arithmetic on sizes, and their wording."""

import re

from wgpu_runtime.errors import InputError


def ceil_div(value: int, divisor: int) -> int:
    """For a positive divisor."""
    return (value + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def both_units(nbytes: int) -> str:
    return f"{nbytes:,} bytes" + (f" ({format_bytes(nbytes)})" if nbytes >= 1024 else "")


def parse_bytes(text: str) -> int:
    """MB is a million bytes. MiB, or M alone, is 1024 squared."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(ib|b)?|b)?", text.lower())
    if match is None:
        raise InputError(f"{text!r} is not a size. Write it as 500MiB, 1.5GB or a number of bytes.")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
