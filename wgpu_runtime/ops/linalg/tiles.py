"""The tile parameters of the product and attention kernels: candidates, and which to take."""

from typing import Literal, NamedTuple, TypeAlias

from wgpu_runtime.gpu import Target
from wgpu_runtime.sizes import ceil_div, next_power_of_two

Arithmetic: TypeAlias = Literal["", "float16", "int8"]


class Tile(NamedTuple):
    """How one workgroup of shaders/linalg/gemm/gemm.wgsl is laid out."""

    #: Each thread keeps `rows` by `vectors` vec4 accumulators in registers.
    rows: int
    vectors: int
    #: Threads along N, along M, and along K. Those along K add up their sums at the end.
    across: int
    down: int
    slices: int = 1
    #: The main loop, mostly named for how threads share operands. Two more share by subgroup:
    #: "stationary" keeps B in registers while its rows pass, and "pairs" has two rows in a word.
    loop: Literal["none", "subgroup", "stationary", "pairs", "workgroup"] = "none"
    #: The vec4s along K in one iteration. With "workgroup", also the depth of the shared tile.
    depth: int = 1
    #: The type in which the operands are multiplied, if not float32. The sums stay float32.
    arithmetic: Arithmetic = ""

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return 4 * self.vectors * self.across

    def groups(self, m: int, n: int) -> int:
        return ceil_div(m, self.height) * ceil_div(n, self.width)

    def padded_size(self, m: int, n: int) -> int:
        return self.groups(m, n) * self.height * self.width

    def suits(self, target: Target) -> bool:
        return self.loop in ("none", "workgroup") or target.subgroup_size == self.across


# On a software adapter loads and barriers are slow, so tiles are tall and share no memory.
_VECTOR = Tile(1, 1, 8, 1)
_FEW_ROWS = Tile(4, 1, 8, 1)
_TALL = Tile(16, 1, 8, 1)
_TALL_BY_SUBGROUP = Tile(16, 1, 8, 1, loop="subgroup")
#: Each is up to a tenth faster than the last, and slower to compile.
_TALLER = Tile(32, 1, 8, 1, loop="subgroup")
_WIDE = Tile(32, 2, 8, 1, loop="subgroup")
#: Its height divides the 7 × 7 pixels, times a power of four, of networks for 224² images.
_FOR_PIXELS = Tile(49, 1, 8, 1, loop="subgroup")
#: Each depth is one more kernel to compile, and a longer K gains too little for that.
_STATIONARY, _MAX_STATIONARY_K = Tile(196, 1, 8, 1, loop="stationary"), 32
#: For 8-bit codes. Without IFMA they gain little, and need twice the registers.
_PAIRS = tuple(Tile(rows, 1, 8, 1, loop="pairs") for rows in (16, 32))
#: For a K so long that one thread's loop could be cut short.
_DEEP = Tile(4, 1, 1, 1, slices=256)
SOFTWARE_TILES = (
    *(_VECTOR, _FEW_ROWS, Tile(8, 1, 8, 1), _TALL, _TALL_BY_SUBGROUP),
    *(Tile(16, 2, 8, 1, loop="subgroup"), _TALLER, _WIDE, _FOR_PIXELS),
)

# On hardware, the fewer results a product has, the more of its threads must spread along K to fill
# the chip. The defaults are the best of 45 layouts over 40 shapes on an NVIDIA H200.
_SHALLOW = Tile(4, 1, 8, 4, slices=4)
_SMALL = Tile(4, 1, 8, 1, slices=32)
_MEDIUM = Tile(4, 1, 8, 4, slices=8, loop="workgroup", depth=16)
_LARGE = Tile(4, 1, 16, 8, slices=2, loop="workgroup", depth=8)
_HUGE = Tile(8, 1, 16, 16, loop="workgroup", depth=4)
HARDWARE_TILES = (
    *(_SHALLOW, _SMALL, _MEDIUM, _LARGE, _HUGE),
    *(Tile(1, 1, 4, 1, slices=64, depth=2), Tile(8, 1, 8, 1, slices=16)),
    Tile(8, 2, 16, 16, loop="workgroup", depth=2),
)


#: Their operands take twice the workgroup memory, and cannot be broadcast.
_FOR_INT8 = Tile(8, 1, 8, 1), Tile(4, 1, 8, 8), Tile(8, 1, 16, 8, loop="workgroup", depth=2)


def choose_tile(
    target: Target,
    batch: int,
    m: int,
    n: int,
    k: int,
    is_packed: bool,
    narrow: Arithmetic,
    has_pixel_rows: bool = False,
) -> Tile:
    """`is_packed` if both operands are words of codes.

    `narrow` arithmetic is a candidate too. Only a measurement shows whether it pays.
    """
    if k > 65536:
        return _DEEP
    sizes = batch, m, n, k
    default = (
        _software_tile(target, *sizes, has_pixel_rows)
        if target.software
        else _hardware_tile(*sizes)
    )
    candidates: tuple[Tile, ...] = SOFTWARE_TILES if target.software else HARDWARE_TILES
    if is_packed and default.loop in ("subgroup", "stationary"):
        default = _PAIRS[default.rows > 16] if target.wide_products else _TALL_BY_SUBGROUP
        candidates += _PAIRS if target.wide_words else ()
    if narrow:
        layouts = _FOR_INT8 if narrow == "int8" else [x for x in candidates if x.slices == 1]
        candidates += tuple(x._replace(arithmetic=narrow) for x in layouts)
    return target.tuning.choose(
        lambda: f"product {_rounded(batch, m)}x{n}x{k}" + f" or {narrow}" * bool(narrow),
        default,
        (x for x in candidates if x.suits(target)),
    )


def _rounded(*lengths: int) -> str:
    return "x".join(str(next_power_of_two(length)) for length in lengths)


def _software_tile(
    target: Target, batch: int, m: int, n: int, k: int, has_pixel_rows: bool
) -> Tile:
    if m <= 4:
        return _VECTOR if m == 1 else _FEW_ROWS
    if not _TALL_BY_SUBGROUP.suits(target):
        return _TALL
    if (work := batch * m * n * k) < 1 << 21:
        return _TALL_BY_SUBGROUP
    if has_pixel_rows and k <= _MAX_STATIONARY_K:
        return _STATIONARY._replace(depth=ceil_div(k, 4))
    # A sequence's lengths would compile every tile, so it has fewer to choose from.
    tiles = _TALLER, _TALL_BY_SUBGROUP, *[_FOR_PIXELS] * has_pixel_rows
    # A tile takes about as long as eight more rows, to load its columns.
    tile = min(tiles, key=lambda tile: ceil_div(m, tile.rows) * (tile.rows + 8))
    pays = work >= 1 << 27 and k >= 64 and _WIDE.padded_size(m, n) < 1.1 * tile.padded_size(m, n)
    return _WIDE if tile is _TALLER and pays else tile


def _hardware_tile(batch: int, m: int, n: int, k: int) -> Tile:
    results = batch * m * n
    if results >= 1_000_000 and m >= 128 and n >= 64 and k > 16:
        return _HUGE
    if k <= 64:
        return _SHALLOW
    if results < 65_536 or m <= 4:
        return _SMALL
    return _LARGE if results >= 300_000 and m > 16 and n >= 64 else _MEDIUM


class AttentionTile(NamedTuple):
    """How one workgroup of shaders/attention/ is laid out."""

    #: Queries for each thread.
    rows: int
    #: Threads that share those queries, and split the keys and the result between them.
    lanes: int
    #: The teams of `lanes` threads in a workgroup.
    teams: int
    #: How many vectors of each row pass through workgroup memory at once, if `lanes` is over 1.
    chunk: int = 8

    @property
    def height(self) -> int:
        return self.rows * self.teams

    def rounds(self, keys: int, size: int) -> int:
        if self.lanes == 1:
            return keys + 2 * 32  # At most: each block of keys starts a loop and ends one.
        return ceil_div(keys, 4 * self.lanes) * 2 * (size // 4 + 2 * self.chunk)

    def suits(self, target: Target) -> bool:
        vectors = (4 * self.lanes + self.height) * (self.chunk + 1) + self.height * self.lanes
        return self.lanes == 1 or 16 * vectors <= target.workgroup_bytes


SOFTWARE_ATTENTION = tuple(AttentionTile(rows, 1, 8) for rows in (1, 2, 4))
#: The first that fits serves many queries; `_FEW_QUERIES` fits any device.
_FEW_QUERIES = AttentionTile(2, 16, 8)
_MANY_QUERIES = AttentionTile(4, 16, 16), AttentionTile(4, 16, 8), _FEW_QUERIES
HARDWARE_ATTENTION = (*_MANY_QUERIES, AttentionTile(1, 16, 8), AttentionTile(1, 16, 8, chunk=16))


def choose_attention_tile(
    target: Target, batch: int, queries: int, keys: int, size: int
) -> AttentionTile:
    if target.software:
        # The time to compile grows with both the rows and their size.
        rows = 1 if queries <= 8 else 2 if queries < 128 else 4
        default = AttentionTile(rows // ceil_div(size or 1, 64) or 1, 1, 8)
    elif batch * queries >= 8192 and queries >= 64 and size <= 128:
        default = next(tile for tile in _MANY_QUERIES if tile.suits(target))
    else:
        default = _FEW_QUERIES
    candidates = SOFTWARE_ATTENTION if target.software else HARDWARE_ATTENTION
    return target.tuning.choose(
        lambda: f"attention {_rounded(batch, queries, keys)}x{size}",
        default,
        (x for x in candidates if x.suits(target)),
    )
