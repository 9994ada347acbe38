"""Where each node of a model would run, on any device."""

from typing import NamedTuple

from wgpu_runtime.compiler.graph import Placement
from wgpu_runtime.compiler.program import Options, compile_program
from wgpu_runtime.errors import UnsupportedError, node_reasons
from wgpu_runtime.graph import Model, named_nodes, node_of, operator_name


class Support(NamedTuple):
    """Where one node would run, and why."""

    op_type: str
    #: "gpu", "host", "shapes" (on the host, from shapes and constants), "nothing" (folded or
    #: unused), or "unsupported". If any is unsupported, the others are only "supported".
    runs_on: str
    reason: str = ""


def operator_support(model: Model) -> list[Support]:
    """One entry for each of `model.layers`, and then for each node of their subgraphs."""
    options = Options(on_gpu=True, host_fallback=True, optimize=True, precision="float32")
    found: dict[str, tuple[str, str]] = {}
    try:
        program = compile_program(model, [output.name for output in model.outputs], options)
    except UnsupportedError as error:
        default = "supported", ""
        found = {node: ("unsupported", reason) for node, reason in node_reasons(error).items()}
    else:
        default = "nothing", "folded or unused"
        places = {Placement.STATIC: "shapes", Placement.GPU: "gpu", Placement.HOST: "host"}
        # A node that became several layers gets the worst placement among them.
        for step in sorted(
            program.all_steps(), key=lambda step: list(places).index(step.placement)
        ):
            entry = places[step.placement], program.host_reasons.get(step.layer, "")
            found.update(dict.fromkeys(step.layer.sources, entry))
    operators = [(x.name, operator_name(x)) for x in model.layers]
    for layer in model.layers:
        inner = named_nodes(layer.name, node) if (node := node_of(layer)) else ()
        operators += [(name, f"{x.domain}.{x.op_type}".lstrip(".")) for name, x, _ in inner]
    return [Support(operator, *found.get(name, default)) for name, operator in operators]
