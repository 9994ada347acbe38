"""Renders Hugging Face chat templates. They come with a model, so they run in jinja2's sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import ext, nodes, parser, sandbox

from wgpu_runtime.errors import InputError, ModelError

Messages = Sequence[Mapping[str, Any]]


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes for HTML and sorts the keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The conversation as the model was trained to see it, up to the start of its reply."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return environment.from_string(template).render({**special_tokens, **given})
    except InputError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ModelError(
            f"The model's chat template failed with {type(error).__name__}: {error}. Check the "
            "messages and the template, or pass the prompt as a string."
        ) from error
