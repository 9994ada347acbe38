"""`wgpu-runtime chat`"""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import printable
from wgpu_runtime.errors import InputError
from wgpu_runtime.text import LanguageModel

#: A terminal would obey these, if the model wrote them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or hf://OWNER/NAME.")],
    message: Annotated[
        str | None, typer.Argument(help="Reply to this and end. Without it, read each line.")
    ] = None,
    variant: Annotated[str | None, typer.Option(help="Which decoder, such as q4.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most in one reply.")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0,
    top_p: Annotated[float, typer.Option(help="Draw from this much of the probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
) -> None:
    """Talk to a language model. Ctrl-C ends a reply, and Ctrl-D the conversation."""
    device = arguments.chosen_device(adapter, limits)
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages = opening.copy()
    is_interactive = message is None and sys.stdin.isatty()
    with LanguageModel(model, variant=variant, device=device) as language_model:

        def ask(text: str) -> Iterator[str]:
            return language_model.generate(
                [*messages, {"role": "user", "content": text}],
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_p=top_p,
                seed=seed,
            )

        if is_interactive:
            ask("")  # Nothing runs, but wrong options are refused before the user types.
            print("Ctrl-C ends a reply, /clear starts anew, and Ctrl-D leaves.", file=sys.stderr)
        for text in _lines(is_interactive) if message is None else [message]:
            if text == "/clear" and message is None:
                messages = opening.copy()
                continue
            try:
                reply = _show(ask(text), goes_on=message is None)
            except InputError as error:
                if not is_interactive:
                    raise
                print(printable(error), "Type /clear to start anew.", file=sys.stderr)
            else:
                turn = ("user", text), ("assistant", reply)
                messages += [{"role": role, "content": content} for role, content in turn]


def _lines(is_interactive: bool) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_interactive else "").strip():
                yield line
    print(end="\n" * is_interactive)


def _show(pieces: Iterator[str], goes_on: bool) -> str:
    """Print a reply as it comes. Returns as much of it as came before any Ctrl-C."""
    reply = ""
    try:
        for piece in pieces:
            reply += piece
            text = _CONTROLS.sub(lambda found: printable(found[0]), piece)
            # The encoding of a pipe on Windows lacks most characters.
            encoding = sys.stdout.encoding
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except KeyboardInterrupt:
        if not goes_on:
            raise
    finally:
        print(flush=True)
    return reply
