"""`LanguageModel`: text in, text out."""

import contextlib
import numbers
import os
import threading
from collections.abc import Callable, Iterator
from typing import Self

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Device, MemoryStats, Tensor, TensorAllocator
from wgpu_runtime.runtime import without_progress
from wgpu_runtime.text.chat_template import Messages
from wgpu_runtime.text.config import read_config
from wgpu_runtime.text.decoder import Decoder
from wgpu_runtime.text.export import Export
from wgpu_runtime.text.sampling import Sampler
from wgpu_runtime.text.tokenizer import Tokenizer


class LanguageModel:
    """An exported decoder with its tokenizer, from a folder or from hf://OWNER/NAME.

    `variant` chooses among several decoders, such as "q4" for onnx/model_q4.onnx. The other
    options are those of `Worker`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        variant: str | None = None,
        device: Device | None = None,
        precision: str = "float32",
        allocator: TensorAllocator | None = None,
    ) -> None:
        export = Export(source, variant)
        self._title = f"{os.fsdecode(source)!r}, variant={export.variant!r}"
        self._tokenizer = Tokenizer(export)
        self._config = read_config(export)
        self._stop_tokens = self._config.stop_tokens | {self._tokenizer.end_token}
        options = {"device": device, "precision": precision, "allocator": allocator}
        self._decoder = Decoder(export, self._config, **options)
        self._sampler = Sampler()
        self._lock = threading.Lock()

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Continue a string, or reply to messages, and yield the text piece by piece.

        It ends at a stop token, after `max_new_tokens`, or with a warning when the context is
        full. A `temperature` of 0 takes the likeliest token. Above 0, tokens are drawn from the
        likeliest that together have the probability `top_p`.
        """
        limit = max_new_tokens
        if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 0):
            raise InputError(f"max_new_tokens is {limit!r}, but it must be an integer from 0 up.")
        choose = self._sampler.chooser(temperature, top_p, seed)
        tokens = self._tokenizer.encode(prompt)
        if not tokens:
            raise InputError("The prompt has no tokens. Give the model some text to continue.")
        if self.context_length and len(tokens) > self.context_length:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, but the model's context holds "
                f"{self.context_length}. Shorten it, or leave out the earliest messages."
            )
        reply = self._continue(tokens, limit, choose)
        return self._tokenizer.stream(reply, after=tokens if isinstance(prompt, str) else ())

    def _continue(
        self, prompt: list[int], limit: int | None, choose: Callable[[Tensor], int]
    ) -> Iterator[int]:
        tokens = prompt.copy()
        while limit is None or len(tokens) < len(prompt) + limit:
            if self.context_length and len(tokens) > self.context_length:
                warn(
                    f"The text was cut short: the context of {self.context_length} tokens is full."
                )
                return
            has_begun = len(tokens) > len(prompt)
            # Replies may take turns: the decoder checks whose tokens its cache holds.
            with self._lock, without_progress() if has_begun else contextlib.nullcontext():
                token = self._decoder.next_token(tokens, choose)
            if token in self._stop_tokens:
                return
            tokens.append(token)
            yield token

    @property
    def context_length(self) -> int | None:
        """How many tokens the model can read. None if its files do not say."""
        return self._config.context_length

    @property
    def stats(self) -> MemoryStats:
        """Those of the decoder's worker."""
        return self._decoder.worker.stats

    def dispose(self) -> None:
        """Free the weights and the cache."""
        self._decoder.dispose()
        self._sampler = Sampler()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def __repr__(self) -> str:
        return f"LanguageModel({self._title})"
