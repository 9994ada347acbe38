"""The tile parameters of the matrix product, for software adapters and for hardware."""

from typing import Literal, NamedTuple

from wgpu_runtime.gpu.target import Target
from wgpu_runtime.sizes import ceil_div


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


SOFTWARE_TILES = (Tile(16, 1, 8, 1, sharing="subgroup"), Tile(4, 1, 8, 1))
HARDWARE_TILES = (Tile(4, 1, 16, 16, sharing="workgroup", depth=4), Tile(4, 1, 8, 4, 8, depth=2))


def choose_tile(target: Target, batch: int, m: int, n: int, k: int) -> Tile:
    return _software_tile(target, m, k) if target.software else _hardware_tile(batch, m, n, k)


def _software_tile(target: Target, m: int, k: int) -> Tile:
    """Every load and barrier is dear, so a tall tile takes all it can from each load of B."""
    if k > 65536:
        return Tile(4, 1, 1, 1, slices=256)
    if m <= 4:
        return Tile(4 if m > 1 else 1, 1, 8, 1)
    return Tile(16, 1, 8, 1, sharing="subgroup" if target.subgroup_size == 8 else "none")


def _hardware_tile(batch: int, m: int, n: int, k: int) -> Tile:
    if m == 1:
        return Tile(1, 1, 8, 1, slices=32)
    large = Tile(4, 1, 16, 16, sharing="workgroup", depth=4)
    if batch * large.groups(m, n) >= 128:
        return large
    return Tile(4, 1, 8, 4, slices=8)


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


ATTENTION_TILES = (AttentionTile(2, 1, 8), AttentionTile(4, 16, 8))


def choose_attention_tile(
    target: Target, batch: int, queries: int, keys: int, size: int
) -> AttentionTile:
    if target.software:
        return AttentionTile(2 if queries > 8 and size <= 64 else 1, 1, 8)
    return AttentionTile(4, 16, 8) if batch * queries >= 4096 else AttentionTile(1, 16, 8)
