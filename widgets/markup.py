"""Builds HTML and SVG. Every string is escaped, unless `tag` made it."""

import html
import re
from collections.abc import Iterable, Sequence

#: What XML does not allow, even escaped.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CELL = "padding:2px 14px 2px 0;text-align:left;vertical-align:top;overflow-wrap:break-word;"


class Markup(str):
    """A string that is markup already."""


def text(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    return Markup(html.escape(_ILLEGAL.sub("\ufffd", str(value))))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """Underscores in an attribute's name become hyphens, and a last one is dropped."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{text(x)}"' for key, x in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>{''.join(map(text, children))}</{name}>")


def card(title: object, *children: object) -> Markup:
    """It takes its colours from the page, and a "$" in a name starts no formula."""
    style = "line-height:1.45;overflow-x:auto;color:var(--jp-content-font-color1,inherit)"
    heading = tag("div", tag("b", title), style="overflow-wrap:anywhere")
    return tag("div", heading, *children, class_="mathjax_ignore tex2jax_ignore", style=style)


def note(*children: object) -> Markup:
    return tag("div", *children, style="opacity:.75;overflow-wrap:anywhere")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", heading, style=_CELL) for heading in headings))
    body = (tag("tr", *(tag("td", cell, style=_CELL) for cell in row)) for row in rows)
    style = "border-collapse:collapse;margin:4px 0;table-layout:auto"
    return tag("table", tag("thead", head) if headings else "", tag("tbody", *body), style=style)


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.4g}"
