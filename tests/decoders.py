"""Tiny language models, saved as the exporters save theirs."""

import json

import numpy as np
import onnx
from graphs import build, ints, node, noise, oracle
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers

#: Each token is a word, so a text shows its tokens.
WORDS = ["<s>", "</s>", "user", "assistant", "system", *(f"w{i}" for i in range(5, 40))]
CONTEXT, SIZE = 600, 16
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
    {{ message.role }} {{ message.content }} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
    assistant
{% endif %}
"""
MICROSOFT = {"domain": "com.microsoft"}
_IDS = np.int64, ("batch_size", "sequence_length")
_KEY, _VALUE = "past_key_values.0.key", "past_key_values.0.value"
_PRESENT = "present.0.key present.0.value"
_WEIGHTS = {
    "table": noise(len(WORDS), 2 * SIZE),
    "to_key": noise(2 * SIZE, SIZE) / 3,
    "to_value": noise(2 * SIZE, SIZE, seed=1) / 2,
    "head": noise(2 * SIZE, len(WORDS)),
    "bias": np.where(np.arange(len(WORDS)) < 2, -99, 0).astype(np.float32),
    "cos": np.cos(_ANGLES := noise(CONTEXT, SIZE // 2)),
    "sin": np.sin(_ANGLES),
}


def _decoder(layers, inputs, outputs=_PRESENT, size=SIZE, embeds=True, **weights):
    nodes = [
        *[node("Gather", "table input_ids", "inputs_embeds")] * embeds,
        node("MatMul", "inputs_embeds to_key", "k"),
        node("MatMul", "inputs_embeds to_value", "v"),
        *layers,
        node("Add", "inputs_embeds mixed", "hidden"),
        node("MatMul", "hidden head", "scores"),
        node("Add", "scores bias", "logits"),
    ]
    first = {"input_ids": _IDS} if embeds else {"inputs_embeds": (np.float32, (1, "n", 2 * SIZE))}
    cache = dict.fromkeys((_KEY, _VALUE), (np.float32, ("batch_size", 1, "past", size)))
    return build(nodes, first | inputs | cache, f"logits {outputs}", _WEIGHTS | weights, 23)


def _attention(outputs=f"mixed {_PRESENT}", is_causal=1):
    heads = {"q_num_heads": 2, "kv_num_heads": 1}
    return node(
        "Attention", f"q rotated v _ {_KEY} {_VALUE}", outputs, is_causal=is_causal, **heads
    )


_ROTATIONS = [
    node("RotaryEmbedding", "inputs_embeds cos sin position_ids", "q", num_heads=2),
    node("RotaryEmbedding", "k cos sin position_ids", "rotated", num_heads=1),
]


def optimum(embeds=True):
    """Standard operators, and positions as an input."""
    return _decoder([*_ROTATIONS, _attention()], {"position_ids": _IDS}, embeds=embeds)


def embedding():
    nodes = [node("Gather", "table input_ids", "inputs_embeds")]
    return build(nodes, {"input_ids": _IDS}, "inputs_embeds", {"table": _WEIGHTS["table"]})


def merged():
    """An older export: one branch starts a text, and the other adds one token with no mask."""

    def branch(name, is_causal):
        outputs = [f"{name}{index}" for index in range(3)]
        nodes = [_attention(" ".join(outputs), is_causal)]
        return helper.make_graph(nodes, name, [], [onnx.ValueInfoProto(name=x) for x in outputs])

    branches = {
        "then_branch": branch("later", 0),
        "else_branch": branch("first", 1),
    }
    layers = [*_ROTATIONS, node("If", "use_cache_branch", f"mixed {_PRESENT}", **branches)]
    return _decoder(layers, {"position_ids": _IDS, "use_cache_branch": (bool, (1,))})


def genai(**attention):
    """The builder's form: lengths from the mask, an open head size, and a recurrent state too."""
    layers = [
        node("ReduceSum", "attention_mask one", "length", keepdims=0),
        node("Sub", "length one", "last"),
        node("Cast", "last", "last32", to=onnx.TensorProto.INT32),
        node("Shape", "attention_mask", "total", start=1),
        node("Cast", "total", "total32", to=onnx.TensorProto.INT32),
        node("Transpose", "inputs_embeds", "channels", perm=[0, 2, 1]),
        node("CausalConvWithState", "channels taps _ past.1.conv", "c present.1.conv", **MICROSOFT),
        node("Transpose", "c", "q", perm=[0, 2, 1]),
        node(
            "GroupQueryAttention",
            f"q k v {_KEY} {_VALUE} last32 total32 cos sin",
            f"mixed {_PRESENT}",
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
            **attention,
            **MICROSOFT,
        ),
    ]
    inputs = {
        "attention_mask": (np.int64, ("batch_size", "total_sequence_length")),
        "past.1.conv": (np.float32, ("batch_size", 2 * SIZE, 2)),
    }
    weights = {"one": ints(1), "taps": noise(2 * SIZE, 1, 3)}
    return _decoder(layers, inputs, f"{_PRESENT} present.1.conv", "kv_cache_dim", **weights)


def bigrams(logits):
    """The logits after a token are its row. The cache is only carried along."""
    nodes = [
        node("Gather", "table input_ids", "logits"),
        node("Concat", "past input_ids", "present", axis=1),
    ]
    inputs = {"input_ids": _IDS, "past": (np.int64, ("batch_size", "past"))}
    return build(nodes, inputs, "logits present", {"table": np.float32(logits)})


def greedy(proto, prompt, count):
    """The words that ONNX Runtime adds, when it reads the whole text anew for each."""
    tokens = [WORDS.index(word) for word in prompt.split()]
    for _ in range(count):
        ids = np.array([tokens])
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
            "past.1.conv": np.zeros((1, 2 * SIZE, 2), np.float32),
            **dict.fromkeys((_KEY, _VALUE), np.zeros((1, 1, 0, SIZE), np.float32)),
        }
        logits = oracle(proto, {x.name: feeds[x.name] for x in proto.graph.input})[0]
        tokens.append(logits[0, -1].argmax())
    return [WORDS[token] for token in tokens[-count:]]


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w5"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:2])
    return tokenizer


def save(folder, decoder, files=None):
    """A model's folder. `files` adds or replaces files by name, and None leaves one out."""
    defaults = {
        "model.onnx": decoder,
        "tokenizer.json": word_tokenizer().to_str(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
        "chat_template.jinja": TEMPLATE,
        "config.json": {"max_position_embeddings": CONTEXT, "head_dim": SIZE},
    }
    for name, content in (defaults | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, folder / name)
        elif content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, encoding="utf-8")
    return folder
