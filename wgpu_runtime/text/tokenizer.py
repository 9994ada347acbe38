"""From a prompt to tokens, and from tokens to a stream of text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from wgpu_runtime.errors import InputError, ModelError
from wgpu_runtime.text.chat_template import Messages, render
from wgpu_runtime.text.export import INSTALL, TOKENIZER, Export

#: What the first bytes of a character decode to, until the rest have come.
_INCOMPLETE = "\ufffd"


class Tokenizer:
    def __init__(self, export: Export) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise ModelError(f"A language model needs the tokenizers package. {INSTALL}") from error
        if not (version := tokenizers.__version__).startswith("0."):
            raise ModelError(f"A language model needs tokenizers 0.x, not {version}. {INSTALL}")
        definition = export.read_text(TOKENIZER) or ""
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise export.damaged(TOKENIZER, error) from error
        # The file keeps these settings from training, and they would change a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = export.read_json("tokenizer_config.json")
        entries = [*export.read_json("special_tokens_map.json").items(), *config.items()]
        texts = ((key, x.get("content") if isinstance(x, dict) else x) for key, x in entries)
        self._special = {key: x for key, x in texts if key.endswith("_token") and type(x) is str}
        template = export.read_text("chat_template.jinja") or config.get("chat_template")
        if isinstance(template, list):
            defaults = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
            template = next(defaults, {}).get("template")
        self._template = template

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.token_to_id(self._special.get("eos_token", ""))

    def encode(self, prompt: str | Messages) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._rendered(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode: {error}. Decode it anew.") from None
        try:  # A template writes the start token itself.
            return self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids
        except Exception as error:
            raise InputError(f"The tokenizer refuses the prompt: {error}. Reword it.") from error

    def _rendered(self, messages: Messages) -> str:
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            raise InputError(
                f"The prompt is {messages!r:.80}, but it must be a string, or a list of messages "
                'such as [{"role": "user", "content": "Hello"}].'
            )
        if not self._template:
            raise InputError(
                "The model has no chat template, in chat_template.jinja or tokenizer_config.json. "
                "Use its instruction-tuned version, or give generate() a string to continue."
            )
        return render(self._template, messages, self._special)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to that of `after`, in whole characters.

        The library's DecodeStream raises if a model writes bytes that are no UTF-8, and cannot
        give up the text that it holds at the end.
        """
        known, pending = list(after), []
        for token in tokens:
            pending.append(token)
            text = self._added(known, pending)
            if text and not text.endswith(_INCOMPLETE):
                yield text
                known, pending = pending, []
        if rest := self._added(known, pending).rstrip(_INCOMPLETE):
            yield rest

    def _added(self, known: list[int], new: list[int]) -> str:
        """A token's text depends on those before it: the first loses its leading space."""
        before, whole = map(self._tokenizer.decode, (known, known + new))
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(new)


def _is_message(message: object) -> bool:
    """Templates take a missing content for an empty one. Only a call of tools has none."""
    keys = message.keys() if isinstance(message, Mapping) else ()
    return "role" in keys and ("content" in keys or "tool_calls" in keys)
