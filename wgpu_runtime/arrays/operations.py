"""Any ONNX operator on tensors, and Python's in-place operators."""

from typing import Any

from wgpu_runtime.arrays.arguments import as_integer
from wgpu_runtime.arrays.primitives import apply_many, as_operand, in_function
from wgpu_runtime.arrays.products import matmul
from wgpu_runtime.arrays.traced import make_node, opset_of
from wgpu_runtime.arrays.ufuncs import BINARY_RULES, run
from wgpu_runtime.errors import InputError, ModelError, UnsupportedError
from wgpu_runtime.graph import to_layers
from wgpu_runtime.memory import Tensor


def op(op_type: str, /, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
    """An operator as ONNX's opset 21 defines it, or as the first opset that has it does.

    None leaves an optional input out. The result is a Tensor, or a tuple of `outputs` of them.
    """
    operands = [None if x is None else as_operand(x) for x in inputs]
    while operands and operands[-1] is None:
        operands.pop()
    try:
        names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
        results = [f"y{index}" for index in range(as_integer(outputs, "outputs"))]
        node = make_node(op_type, names, results, domain, attributes)
        (layer,) = to_layers([node], {domain: opset_of(op_type, domain)})
    except (ModelError, TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        cause = str(error.__cause__ or error).splitlines()[0].rstrip(".")
        raise InputError(
            f"{op_type!r} cannot take these inputs and attributes: {cause}. See its definition in "
            "ONNX."
        ) from error
    try:
        made = apply_many(op_type, operands, outputs=outputs, domain=domain, **layer.attributes)
    except (InputError, UnsupportedError) as error:
        raise in_function(error, op_type, operands) from error.__cause__
    return made[0] if outputs == 1 else tuple(made)


def update(name: str, target: Tensor, other: Any) -> Tensor:
    """`target += other` and its kin."""
    try:
        if name == "matmul":
            return matmul(target, other, out=target)
        return run(name, BINARY_RULES[name], [target, other], target)
    except (InputError, UnsupportedError) as error:
        raise in_function(error, name, [target, other]) from error.__cause__
