"""The named rules by which one node's result may differ from an oracle's."""

from typing import NamedTuple

import numpy as np
import onnx

from fuzzing.mutations import is_real


class Dispute(NamedTuple):
    node: onnx.NodeProto
    opset: int
    operands: list
    ours: list
    theirs: list
    #: ONNX Runtime has no kernel for it, so `theirs` is from onnx.reference.
    by_reference: bool

    def attribute(self, name, default=None):
        found = (onnx.helper.get_attribute_value(x) for x in self.node.attribute if x.name == name)
        return next(found, default)

    def operand(self, index):
        return self.operands[index] if index < len(self.operands) else None

    def reals(self):
        arrays = [x for x in self.operands if isinstance(x, np.ndarray)]
        return [x.astype(np.float64) for x in arrays if is_real(x)]

    @property
    def has_same_shapes(self):
        return list(map(np.shape, self.ours)) == list(map(np.shape, self.theirs))


_RULES = []


def rule(op_types=""):
    """The function's docstring is the rule's name."""
    return lambda function: _RULES.append((op_types.split(), function))


def excuse_for(dispute):
    for op_types, applies in _RULES:
        if (not op_types or dispute.node.op_type in op_types) and applies(dispute):
            return applies.__doc__
    return None


@rule("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def _(it):
    """Random numbers differ between runtimes."""
    return it.has_same_shapes and (it.node.op_type != "Dropout" or np.any(it.operand(2)))
