"""Feeds tokens to an exported decoder, whose cache is a worker's state."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.graph import Model, TensorInfo, model_data
from wgpu_runtime.memory import Tensor
from wgpu_runtime.runtime import Worker
from wgpu_runtime.text.config import Config
from wgpu_runtime.text.export import Export, export_advice
from wgpu_runtime.text.rewriting import LAST_LOGITS, LOGITS, for_generation

#: A prompt goes in so many tokens at a time, which bounds the memory and the time of one run.
CHUNK = 256
#: Each input's value, given the new tokens and their positions.
_FEEDS: dict[str, Callable[[list[int], Array], Any]] = {
    "input_ids": lambda tokens, positions: tokens,
    "attention_mask": lambda tokens, positions: np.ones(positions[-1] + 1),
    "position_ids": lambda tokens, positions: positions,
    "cache_position": lambda tokens, positions: positions,
    "use_cache_branch": lambda tokens, positions: positions[0] > 0,
    "num_logits_to_keep": lambda tokens, positions: 1,
}


class Decoder:
    def __init__(self, export: Export, config: Config, **options: Any) -> None:
        model = export.load_decoder()
        state = _state_of(model)
        embedding = None if "input_ids" in model.inputs else export.load_embedding()
        #: The decoder's inputs that the embedding makes, and the inputs of both that are fed.
        self._embedded = [x for x in model.inputs if embedding and x in embedding.outputs]
        self._embedding_inputs = embedding.inputs if embedding else ()
        self._inputs = [x for x in model.inputs if x not in state and x not in self._embedded]
        _check_inputs(model, [*self._embedding_inputs, *self._inputs])
        self._empty_cache = {x: _empty(x, config) for x in model.inputs if x in state}
        self._short_context = config.short_context
        # The branch of a merged decoder that reads a cache may have no causal mask.
        self._is_merged = "use_cache_branch" in model.inputs
        options |= {"backend": "gpu", "takeover_weights": True}
        self._embedding = Worker(embedding, **options) if embedding else None
        self.worker = Worker(for_generation(model), state=state, **options)
        #: The tokens that the cache holds.
        self._cached: list[int] = []

    def next_token(self, tokens: list[int], choose: Callable[[Tensor], int]) -> int:
        """What `choose` makes of the logits after `tokens`. It goes on from the cache if it can."""
        start, least = len(self._cached), len(tokens) if self._is_merged else 0
        goes_on = start < len(tokens) and tokens[:start] == self._cached
        if self._short_context and len(tokens) > self._short_context:
            least = max(least, self._short_context + 1)
            goes_on &= start > self._short_context
        if not goes_on or (self._is_merged and len(tokens) > start + 1):
            start = 0
        self._cached = []  # After an error or Ctrl-C, what it holds is unknown.
        while start < len(tokens):
            stop = min(max(start + CHUNK, least), len(tokens))
            self._feed(tokens[start:stop], np.arange(start, stop))
            start = stop
        token = choose(self.worker.peek_output(LAST_LOGITS))
        self._cached = tokens.copy()
        return token

    def _feed(self, tokens: list[int], positions: Array) -> None:
        def values(inputs: Iterable[TensorInfo]) -> dict[Any, Any]:
            return {x: _shaped(x, _FEEDS[x](tokens, positions)) for x in inputs}

        inputs = values(self._inputs)
        if self._embedding:
            self._embedding.execute(values(self._embedding_inputs))
            inputs |= {x: self._embedding.peek_output(x) for x in self._embedded}
        self.worker.execute(inputs if positions[0] else inputs | self._empty_cache)

    def dispose(self) -> None:
        for worker in filter(None, (self.worker, self._embedding)):
            worker.dispose()


def _state_of(model: Model) -> dict[str, str]:
    """The output that feeds each input of the cache: keys, values, or a recurrent layer's state."""
    named = {x.name: re.sub("^past(_key_values)?", "present", x) for x in model.inputs}
    state = {x: output for x, output in named.items() if x != output and output in model.outputs}
    if LOGITS not in model.outputs:
        problem = f"has no output {LOGITS!r}, so it is no language model's decoder"
    elif not state:
        problem = "takes no cache of earlier tokens"
    else:
        return state
    raise ModelError(f"{model_data(model).name} {problem}. {export_advice()}")


def _check_inputs(model: Model, names: list[TensorInfo]) -> None:
    if "input_ids" not in names or not _FEEDS.keys() >= set(names):
        raise UnsupportedError(
            f"{model_data(model).name} has the inputs {', '.join(names)}. LanguageModel feeds a "
            f"decoder {', '.join(_FEEDS)} and its cache, and needs the first. Export a decoder "
            "for text alone, with its embedding, or run this one with a Worker."
        )


def _empty(info: TensorInfo, config: Config) -> Array:
    """A part of the cache before the first token: zeros, with no rows if it grows."""
    declared = [config.head_size if x == "kv_cache_dim" else x for x in info.shape or ()]
    # The first axis is the batch.
    shape = [x if isinstance(x, int) else int(not axis) for axis, x in enumerate(declared)]
    if not shape or shape.count(0) > 1:
        raise UnsupportedError(
            f"The cache {info!r} has several open axes, so its first shape is unknown. Keep the "
            "exporter's JSON files beside the model, or export it again with a newer exporter."
        )
    return np.zeros(shape, info.dtype)


def _shaped(info: TensorInfo, value: Any) -> Array:
    """The value for a batch of one. Text has the same position on each axis of M-RoPE."""
    array = np.asarray(value, info.dtype)
    declared = info.shape if info.shape is not None else (1, None)
    leading = [x if isinstance(x, int) else 1 for x in declared[: len(declared) - array.ndim]]
    return np.broadcast_to(array, (*leading, *array.shape))
