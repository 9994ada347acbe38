"""The kernel variants that `wgpu-runtime tune` found fastest on an adapter, and their file."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from wgpu_runtime.errors import InputError
from wgpu_runtime.files import replacing

_FORMAT = "wgpu-runtime-tuning"
_VERSION = 1

Variant = TypeVar("Variant", bound=tuple[Any, ...])


def variant_name(variant: tuple[Any, ...]) -> str:
    return " ".join(map(str, variant)).strip()


class Tuning:
    """For each problem, the name of a variant."""

    def __init__(self, setup: str = "", choices: Mapping[str, str] | None = None) -> None:
        #: The adapter, its driver and its options: with any other, the choices are outdated.
        self.setup = setup
        self.choices = dict(choices or {})

    def choose(
        self, problem: Callable[[], str], default: Variant, candidates: Iterable[Variant]
    ) -> Variant:
        """A stored name only ever selects among the candidates, so a bad one does no harm."""
        name = self.choices and self.choices.get(problem())
        return (
            next((x for x in candidates if variant_name(x) == name), default) if name else default
        )

    @property
    def path(self) -> Path:
        folder = os.environ.get("WGPU_RUNTIME_CACHE") or platformdirs.user_cache_dir("wgpu-runtime")
        return Path(folder, f"tuning-{hashlib.sha256(self.setup.encode()).hexdigest()[:16]}.json")

    @classmethod
    def load(cls, setup: str) -> "Tuning":
        """A missing, damaged or outdated file gives no choices."""
        tuning = cls(setup)
        try:
            stored = json.loads(tuning.path.read_bytes())
            if (stored["format"], stored["version"], stored["setup"]) == (_FORMAT, _VERSION, setup):
                tuning.choices = dict(stored["choices"])
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            pass
        return tuning

    def save(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"The cache folder {self.path.parent} cannot be made: {error.strerror}. Name "
                "another in WGPU_RUNTIME_CACHE."
            ) from error
        stored = {"format": _FORMAT, "version": _VERSION, "setup": self.setup}
        with replacing(self.path) as file:
            file.write(json.dumps({**stored, "choices": self.choices}, indent=1).encode())
