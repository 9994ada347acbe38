"""The benchmark models as PyTorch modules, with their published weights or with random ones."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_DINOV2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
_SMOLLM2 = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
#: Each model's class, its repository on the Hub, and how its configuration is not the default.
_ARCHITECTURES: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "minilm": ("BertModel", "sentence-transformers/all-MiniLM-L6-v2", _MINILM),
    "mobilenetv2": (
        "MobileNetV2ForImageClassification",
        None,
        {"num_labels": 1000, "tf_padding": False},
    ),
    "resnet50": ("ResNetForImageClassification", "microsoft/resnet-50", {"num_labels": 1000}),
    "dinov2": ("Dinov2Model", "facebook/dinov2-small", _DINOV2),
    "distilgpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2", {"n_layer": 6}),
    "whisper": ("WhisperModel", "openai/whisper-tiny", {}),
    "smollm2": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", _SMOLLM2),
}


class FirstOutput(torch.nn.Module):
    """A `transformers` model as a function from tensors to one tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[0]


class DecodingStep(FirstOutput):
    def forward(self, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = tf.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class Products(torch.nn.Module):
    """Eight products of 2048² matrices, with next to nothing to upload or to read back."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, False) for _ in range(8)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x[:, None] * x)[:1]


def build(name: str, *, published: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    if name == "products":
        return Products().eval()
    title, repository, settings = _ARCHITECTURES[name]
    architecture = getattr(tf, title)
    if published and repository:
        model = architecture.from_pretrained(repository, dtype=torch.float32)
    else:
        model = architecture(architecture.config_class(**settings))
        if norms := [x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)]:
            # Settle their statistics, so that values neither die nor explode.
            for norm in norms:
                norm.momentum = 1.0
            with torch.no_grad():
                model.train()(torch.randn(4, 3, 224, 224))
    model.config.use_cache = False
    wrapper = DecodingStep if name == "smollm2" else FirstOutput
    return wrapper(model.encoder if name == "whisper" else model).eval()
