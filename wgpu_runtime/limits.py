"""What the runtime refuses, whatever the device. docs/limits.md states the same numbers."""

from wgpu_runtime.errors import UnsupportedError

MAX_RANK = 16
#: Those of subgraphs included, once local functions are inlined.
MAX_NODES = 1_000_000
#: Of subgraphs, and of sequence, optional and map types. Protobuf parses little more.
MAX_NESTING = 24
MAX_TYPE_NESTING = 8
#: Of local functions that call each other.
MAX_CALL_DEPTH = 100
#: Protobuf's own limit, which external data does not count towards.
MAX_PROTO_BYTES = (2 << 30) - 1
#: A larger constant is computed in each run, unless it is no larger than its inputs.
MAX_FOLDED_BYTES = 64 << 20
#: For all the constants of a model, on top of a few times its weights.
MAX_TOTAL_FOLDED_BYTES = 1 << 30
#: For a layer's results on the host, unless an input is as large; and for all sparse weights.
MAX_HOST_BYTES = 2 << 30


def check_rank(rank: int, label: str) -> None:
    """`label` starts a sentence, as in "The input 'x'"."""
    if rank > MAX_RANK:
        raise UnsupportedError(
            f"{label} has rank {rank:,}, and the limit is {MAX_RANK}. Merge some of its axes."
        )
