"""Two runs side by side in a notebook cell."""

from typing import Any

import anywidget
import traitlets

from wgpu_runtime.profiling import Diff

from .assets import asset, bundle
from .page import diff_json


class DiffView(anywidget.AnyWidget):
    _esm = bundle("diff_widget.js")
    _css = asset("explorer.css")

    _diff = traitlets.Unicode().tag(sync=True)

    def __init__(self, diff: Diff) -> None:
        self._text = repr(diff)
        super().__init__(_diff=diff_json(diff))

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return {**data, "text/plain": self._text}, metadata
