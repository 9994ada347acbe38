"""Language models: a thin front over a `Worker` whose state is the decoder's cache."""

from wgpu_runtime.text.language_model import LanguageModel
