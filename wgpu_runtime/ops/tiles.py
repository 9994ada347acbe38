"""The tile parameters of the product and attention kernels: candidates, and which to take."""

from typing import Literal, NamedTuple

from wgpu_runtime.gpu.target import Target
from wgpu_runtime.sizes import ceil_div, next_power_of_two


class Tile(NamedTuple):
    """How one workgroup of shaders/gemm/gemm.wgsl is laid out."""

    #: Each thread keeps `rows` by `vectors` vec4 accumulators in registers.
    rows: int
    vectors: int
    #: Threads along N, along M, and along K. Those along K add up their sums at the end.
    across: int
    down: int
    slices: int = 1
    #: How threads get the values that others load too.
    sharing: Literal["none", "subgroup", "workgroup"] = "none"
    #: Groups of four along K in a round. With "workgroup", this is the depth of the shared tile.
    depth: int = 1

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return 4 * self.vectors * self.across

    def groups(self, m: int, n: int) -> int:
        return ceil_div(m, self.height) * ceil_div(n, self.width)

    def suits(self, target: Target) -> bool:
        return self.sharing != "subgroup" or target.subgroup_size == self.across


# On a software adapter every load and barrier is dear, so tiles are tall and share no memory.
_VECTOR = Tile(1, 1, 8, 1)
_FEW_ROWS = Tile(4, 1, 8, 1)
_TALL = Tile(16, 1, 8, 1)
_TALL_BY_SUBGROUP = Tile(16, 1, 8, 1, sharing="subgroup")
#: For a K so long that one thread's loop could be cut short.
_DEEP = Tile(4, 1, 1, 1, slices=256)
SOFTWARE_TILES = (
    *(_VECTOR, _FEW_ROWS, Tile(8, 1, 8, 1), _TALL, _TALL_BY_SUBGROUP),
    *(Tile(32, 1, 8, 1, sharing="subgroup"), Tile(16, 2, 8, 1, sharing="subgroup")),
)

# On hardware, small products need their threads spread along K to fill the chip.
_SPLIT_VECTOR = Tile(1, 1, 8, 1, slices=32)
_SPLIT_FEW_ROWS = Tile(4, 1, 8, 1, slices=32)
_SPLIT = Tile(4, 1, 8, 4, slices=8)
_SHARED = Tile(4, 1, 16, 16, sharing="workgroup", depth=4)
_SHARED_LARGE = Tile(8, 2, 16, 16, sharing="workgroup", depth=2)
HARDWARE_TILES = (
    *(_SPLIT_VECTOR, _SPLIT_FEW_ROWS, Tile(4, 1, 8, 2, slices=16, depth=2), _SPLIT),
    *(Tile(4, 1, 8, 8, slices=2), _SHARED, Tile(8, 1, 16, 8, sharing="workgroup", depth=4)),
    *(Tile(4, 1, 8, 8, slices=4, sharing="workgroup", depth=8), _SHARED_LARGE),
)


def choose_tile(target: Target, batch: int, m: int, n: int, k: int) -> Tile:
    if k > 65536:
        return _DEEP
    default = _software_tile(target, m) if target.software else _hardware_tile(batch, m, n, k)
    candidates = SOFTWARE_TILES if target.software else HARDWARE_TILES
    problem = f"product {next_power_of_two(batch)}x{next_power_of_two(m)}x{n}x{k}"
    return target.tuning.choose(problem, default, [x for x in candidates if x.suits(target)])


def _software_tile(target: Target, m: int) -> Tile:
    if m <= 4:
        return _VECTOR if m == 1 else _FEW_ROWS
    return _TALL_BY_SUBGROUP if _TALL_BY_SUBGROUP.suits(target) else _TALL


def _hardware_tile(batch: int, m: int, n: int, k: int) -> Tile:
    if m <= 4:
        return _SPLIT_VECTOR if m == 1 else _SPLIT_FEW_ROWS
    if min(m, n) >= 128 and batch * _SHARED_LARGE.groups(m, n) >= 256:
        return _SHARED_LARGE
    return _SHARED if m > 16 and batch * _SHARED.groups(m, n) >= 128 else _SPLIT


class AttentionTile(NamedTuple):
    """How one workgroup of shaders/attention/ is laid out."""

    #: Queries for each thread.
    rows: int
    #: Threads that share those queries, and split the keys and the result between them.
    lanes: int
    #: Such teams in a workgroup.
    teams: int

    @property
    def height(self) -> int:
        return self.rows * self.teams

    def rounds(self, keys: int, size: int) -> int:
        if self.lanes == 1:
            return keys
        return ceil_div(keys, 4 * self.lanes) * (1 + size // 4 + self.lanes)


SOFTWARE_ATTENTION = tuple(AttentionTile(rows, 1, 8) for rows in (1, 2, 4))
HARDWARE_ATTENTION = tuple(AttentionTile(rows, 16, 8) for rows in (1, 2, 4))


def choose_attention_tile(
    target: Target, batch: int, queries: int, keys: int, size: int
) -> AttentionTile:
    candidates = SOFTWARE_ATTENTION if target.software else HARDWARE_ATTENTION
    if target.software:
        default = candidates[queries > 8 and size <= 64]
    else:
        default = candidates[2 if batch * queries >= 4096 else 0]
    lengths = "x".join(str(next_power_of_two(length)) for length in (batch, queries, keys))
    return target.tuning.choose(f"attention {lengths}x{size}", default, candidates)
