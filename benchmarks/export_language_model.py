"""Export SmolLM2-135M-Instruct to ONNX with its key-value cache, and record PyTorch's tokens.

    benchmarks/run export_language_model [growing] [fixed] [plain]

All take `input_ids`, and give the last token's `logits` and the greedy `next_token`.

smollm2-growing.onnx has the cache that most exports have: `past.N.key` and `past.N.value` are
[1, heads, past, size], and come back longer as `present.N.key` and `present.N.value`.

smollm2-fixed.onnx keeps its shapes from token to token: `past` is [2 * layers, heads, capacity,
size], and comes back as `present` with the rows at `positions` filled in.

smollm2-plain.onnx takes and gives the same as the growing one. The other two restate the model in
terms of ONNX's attention operators; this is an export of the transformers library's own code.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from catalogue import MODELS_FOLDER
from torch import Tensor
from torch.onnx import ops

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is a graphics card good for?"
REFERENCE_TOKENS = 20
#: The first with Attention, RotaryEmbedding and RMSNormalization.
OPSET = 23

#: Given a layer's number and its queries, keys and values, the result of its attention.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Decoder(torch.nn.Module):
    """One step of a Llama model, in terms of ONNX's own attention operators."""

    def __init__(self, model: transformers.LlamaForCausalLM) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def predict(self, ids: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        body = self.model.model
        angles = positions[None, :, None].float() * body.rotary_emb.inv_freq
        tables = angles.cos(), angles.sin()
        x = body.embed_tokens(ids)
        for index, block in enumerate(body.layers):
            own, normal = block.self_attn, block.input_layernorm(x)
            q, k, v = (
                project(normal).unflatten(2, (-1, self.config.head_dim)).transpose(1, 2)
                for project in (own.q_proj, own.k_proj, own.v_proj)
            )
            q, k = (ops.rotary_embedding(heads, *tables) for heads in (q, k))
            x = x + own.o_proj(attend(index, q, k, v).transpose(1, 2).flatten(2))
            x = x + block.mlp(block.post_attention_layernorm(x))
        logits = self.model.lm_head(body.norm(x[:, -1:]))
        return logits, logits.argmax(-1)

    def export(
        self, path: Path, samples: tuple, open_axes: tuple, inputs: list[str], outputs: list[str]
    ) -> None:
        torch.onnx.export(
            self.eval(),
            (torch.ones(1, 3, dtype=torch.int64), *samples),
            path,
            input_names=["input_ids", *inputs],
            output_names=["logits", "next_token", *outputs],
            dynamic_shapes=({1: "tokens"}, *open_axes),
            opset_version=OPSET,
            external_data=True,
        )


class Growing(Decoder):
    def forward(self, ids: Tensor, past: list[Tensor]) -> tuple[Tensor, ...]:
        present = []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            y, k, v, _ = ops.attention(q, k, v, None, *past[2 * layer :][:2], is_causal=True)
            present.extend((k, v))
            return y

        positions = torch.arange(ids.shape[1]) + past[0].shape[2]
        return *self.predict(ids, positions, attend), *present

    def save(self, path: Path) -> None:
        layers = range(self.config.num_hidden_layers)
        slots = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
        shape = 1, self.config.num_key_value_heads, 5, self.config.head_dim
        names = ([f"{tense}.{slot}" for slot in slots] for tense in ("past", "present"))
        past = [torch.zeros(shape) for _ in slots]
        self.export(path, (past,), ([{2: "past"} for _ in slots],), *names)


class Plain(Growing):
    def forward(self, ids: Tensor, past: list[Tensor]) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        present = (x for layer in cache.layers for x in (layer.keys, layer.values))
        return logits, logits.argmax(-1), *present


class Fixed(Decoder):
    def forward(self, ids: Tensor, positions: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        slots, fresh = past.split(1), []
        # The new keys follow the whole cache, of which only the rows before them are filled.
        filled = (torch.arange(past.shape[2]) < positions[:1]).expand(ids.shape[1], -1)
        mask = torch.cat([filled, positions <= positions[:, None]], 1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            fresh.extend((k, v))
            return ops.attention(q, k, v, mask, *slots[2 * layer :][:2])[0]

        results, rows = self.predict(ids, positions, attend), torch.cat(fresh)
        return *results, past.scatter(2, positions[:, None].expand_as(rows), rows)

    def save(self, path: Path) -> None:
        config = self.config
        shape = 2 * config.num_hidden_layers, config.num_key_value_heads, 8, config.head_dim
        samples, open_axes = (torch.arange(3), torch.zeros(shape)), ({0: "tokens"}, {2: "capacity"})
        self.export(path, samples, open_axes, ["positions", "past"], ["present"])


def reference(model: transformers.LlamaForCausalLM) -> dict[str, object]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    tokens = model.generate(**prompt, max_new_tokens=REFERENCE_TOKENS, do_sample=False)[0]
    return {"prompt": tokens[:length].tolist(), "tokens": tokens[length:].tolist()}


def main() -> None:
    decoders = {"growing": Growing, "fixed": Fixed, "plain": Plain}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="*", default=list(decoders))
    parser.add_argument("--folder", type=Path, default=MODELS_FOLDER)
    arguments = parser.parse_args()
    if not decoders.keys() >= set(arguments.caches):
        parser.error(f"the caches are {', '.join(decoders)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    (arguments.folder / "smollm2.json").write_text(json.dumps(reference(model)))
    for cache in arguments.caches:
        decoders[cache](model).save(arguments.folder / f"smollm2-{cache}.onnx")


if __name__ == "__main__":
    main()
