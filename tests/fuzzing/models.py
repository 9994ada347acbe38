"""Draws a model case."""

import contextlib
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fuzzing import corpus, mutations
from fuzzing.growing import random_graph
from fuzzing.subject import FORMS, WAYS


class ModelCase(NamedTuple):
    #: The model's name and its mutations.
    story: str
    model: bytes
    #: One worker runs them in turn.
    feeds: list
    kernels: str
    options: dict
    way: str = "run"
    form: str = "plain"

    def __str__(self):
        try:
            proto = onnx.ModelProto.FromString(self.model)
            text = "\n".join(line[:400] for line in onnx.printer.to_text(proto).splitlines())
        except (DecodeError, ValueError):
            text = repr(self.model[:400])
        feeds = [{name: getattr(x, "shape", x) for name, x in f.items()} for f in self.feeds]
        return (
            f"{self.story}\n{self.kernels} {self.way} {self.form} {self.options}\n{text}\n{feeds}"
        )


def draw_model_case(random, kernels):
    if (chance := random.random()) < 0.08:
        name, proto, inputs = random_graph(random)
    else:
        groups = corpus.own_models() if chance < 0.42 else corpus.node_models()
        name, proto, inputs = random.choice(random.choice(groups))
    draft, story = mutations.Draft(proto, inputs, random), [name]

    def mutate(choices):
        for _ in range(5):
            mutation = random.choice(choices)
            with contextlib.suppress(IndexError):
                mutation(draft)
                return story.append(mutation.__name__)

    for _ in range(random.choice([0, 1, 1, 2, 3])):
        mutate(mutations.GENTLE)
    harm = random.choices(["none", "graph", "weight", "bytes", "feed"], [24, 55, 2, 12, 7])[0]
    for _ in range(random.choice([1, 1, 1, 2]) if harm == "graph" else 0):
        mutate(mutations.ROUGH)
    draft.declare()
    if harm == "weight":
        mutate([mutations.broken_weight])
    model, feeds, form = draft.proto.SerializeToString(), [draft.inputs], random.choice(FORMS)
    if harm == "bytes":
        model = mutations.damaged(model, random)
        story.append("damaged")
        form = "plain"
    elif harm == "feed" and draft.inputs:
        feeds.insert(0, mutations.bad_feed(draft.inputs, random))
        story.append("bad_feed")
    elif random.random() < 0.35:
        feeds += _further_feeds(draft.inputs, random)
    options = {
        "backend": "cpu" if random.random() < 0.06 else "gpu",
        "optimize": random.random() < 0.8,
        "host_fallback": random.random() < 0.9,
        "takeover_weights": random.random() < 0.1,
        "precision": "float16" if random.random() < 0.04 else "float32",
    }
    return ModelCase(" ".join(story), model, feeds, kernels, options, random.choice(WAYS), form)


def _further_feeds(inputs, random):
    """New values, in which the axes of one length grow and shrink, as in text generation."""
    data = {
        name: x
        for name, x in inputs.items()
        if isinstance(x, np.ndarray) and x.ndim > 1 and x.dtype.kind != "O"
    }
    old = random.choice([dim for x in data.values() for dim in x.shape[:-1]] or [0])
    for new in random.choice([[old], [old + 1, old + 2, old], [old + 1, 1, 2 * old + 3]]):
        shapes = {name: [new if dim == old else dim for dim in x.shape] for name, x in data.items()}
        yield inputs | {
            name: mutations.refilled(x, shapes[name], random) for name, x in data.items()
        }
