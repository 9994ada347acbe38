"""What generation needs to know from a model's JSON files, whichever exporter wrote them."""

from typing import Any, NamedTuple

from wgpu_runtime.text.export import Export

#: A tokenizer that knows no limit states a huge one.
_NO_LIMIT = 1 << 40
#: GenAI's builder saves no config.json, and its own file leaves this length out.
_SHORT_CONTEXTS = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}


class Config(NamedTuple):
    stop_tokens: frozenset[int]
    context_length: int | None
    head_size: int | None
    #: With LongRoPE, the length past which all positions are encoded in another way.
    short_context: int | None


def read_config(export: Export) -> Config:
    def numbers(file: str, *paths: str, least: int = 1) -> list[int]:
        content, found = export.read_json(file), []
        for path in paths:
            value = _at(content, path)
            for each in [] if value is None else value if isinstance(value, list) else [value]:
                if type(each) not in (int, float) or each % 1:
                    raise export.damaged(file, f"{path} is {value!r}, which is no whole number")
                found += [int(each)] * (least <= each < _NO_LIMIT)
        return found

    def of_model(*keys: str, least: int = 1) -> list[int]:
        paths = (prefix + key for prefix in ("text_config.", "") for key in keys)
        return numbers("config.json", *paths, least=least)

    stops = [
        *numbers("generation_config.json", "eos_token_id", least=0),
        *numbers("genai_config.json", "model.eos_token_id", least=0),
        *of_model("eos_token_id", least=0),
    ]
    lengths = (
        numbers("genai_config.json", "model.context_length")
        or of_model("max_position_embeddings", "n_positions", "max_seq_len")
        or numbers("tokenizer_config.json", "model_max_length")
    )
    sizes = numbers("genai_config.json", "model.decoder.head_size") or of_model("head_dim")
    short = of_model("original_max_position_embeddings")
    if kind := _SHORT_CONTEXTS.get(str(_at(export.read_json("genai_config.json"), "model.type"))):
        short.append(kind)
    return Config(frozenset(stops), *(next(iter(x), None) for x in (lengths, sizes, short)))


def _at(content: Any, path: str) -> Any:
    for key in path.split("."):
        content = content.get(key) if isinstance(content, dict) else None
    return content
