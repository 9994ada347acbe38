{# y = formula(A B, x1, x2, ...), laid out by `tile` (see ops/linalg/tiles.py). K is read in quads
   (groups of four). Unless `block` is 0, a thread adds up that many quads at a time, and then
   those blocks, so that a long sum rounds less.

   The file `left` reads A. It defines `row_at(base, m) -> Row` and `depth_at(quad) -> Depth`,
   which do the index arithmetic once, and `left(row, depth) -> vec`. #}
# from "common/macros.wgsl" import unravel, offset with context
# import "elementwise/formula.wgsl" as formulas with context
# from "linalg/gemm/store.wgsl" import load_operand, store with context
# set threads = tile.across * tile.down * tile.slices
# set vec = "vec4i" if left_codes else "vec4f"
{# The types in which the operands wait for their multiplication. #}
# set narrow = {"float16": ("vec4h", "mat4x4h"), "int8": ("Codes", "array<Codes, 4>")}
# set item, mat = narrow.get(tile.arithmetic, (vec, "array<vec4i, 4>" if left_codes else "mat4x4f"))
# set unpacks = left_codes and tile.loop in ("subgroup", "pairs")
# set span = tile.width // 4
# set results = (modes | map("first") | list) + ["b", "y"]
# if formula.lines or prologue is defined
{{ formulas.library() }}
# endif
{{ formulas.define("formula", formula) }}
# if tile.arithmetic == "int8"
  # include "linalg/gemm/scaled_codes.wgsl"
# elif left_codes
  # include "linalg/gemm/" ~ left ~ ".wgsl"
  # include "linalg/gemm/packed_codes.wgsl"
# else
  # include "linalg/gemm/" ~ left ~ ".wgsl"
  # include "linalg/gemm/columns.wgsl"
  # if tile.arithmetic
fn accumulate(sum: vec4f, a: vec4h, b: mat4x4h) -> vec4f { return sum + vec4f(b * a); }
  # else
    # include "common/accumulate.wgsl"
  # endif
fn padding() -> vec4f { return vec4f(); }
  # if prologue is defined
{{ formulas.define("before", prologue) }}
fn as_left(v: vec4f) -> vec4f { return vec4f(before(v.x), before(v.y), before(v.z), before(v.w)); }
  # else
fn as_left(values: vec4f) -> vec4f { return values; }
  # endif
# endif
# set has_plain_panels = right == "panels" and not encoding and not left_codes
# set prefetches = tile.loop == "pairs" or (wide_words and has_plain_panels and tile.loop in ("none", "subgroup") and tile.slices == 1)
# if prefetches
  # include "linalg/gemm/prefetch.wgsl"
# endif

{# An operand as an `item` or a `mat`. #}
{% macro as_type(type, value) %}{{ type if tile.arithmetic == "float16" }}({{ value }}){% endmacro %}

struct Bases {
# for name in results
    {{ name }}: u32,
# endfor
}

{# Around the `finish` of the rows of one vector. It loads what they share, such as a bias. #}
# macro finish_vector(vector)
    {
        let n = 4u * ({{ vector }}){{ " + after_prefetches()" if prefetches }};
  # for name, mode in modes if name in unchanging
{{ load_operand(name, mode, "bases." ~ name, "select(0u, n, n < p.n)") }}
  # endfor
  # if left_codes
        let excess = zero_point_term(column_at(bases.b, n / 4u));
  # endif
{{ caller() }}
    }
# endmacro

# macro finish(row, products, is_inside=false)
    {{ "" if is_inside else "if (%s < p.m) & (n < p.n)" % row }} {
        let m = {{ row }};
        let sum = {{ products }}{{ " - excess" if left_codes }};
  # for name, mode in modes if name not in unchanging
{{ load_operand(name, mode, "bases.%s + m * p.%s_row" % (name, name)) }}
  # endfor
{{ store("bases.y + m * p.y_row") }}
    }
# endmacro

{# Adds one quad to the accumulators of row i. #}
# macro multiply_row(i)
  # for j in range(tile.vectors)
        sum{{ i }}_{{ j }} = accumulate(sum{{ i }}_{{ j }}, a{{ i }}, b{{ j }});
  # endfor
# endmacro

{# For the main loops in which each thread loads its own columns of B. #}
# macro find_columns()
  # for j in range(tile.vectors)
    let column{{ j }} = column_at(bases.b, first_vector + x + {{ j * tile.across }}u);
    # if prefetches
    let panel{{ j }} = column_at(bases.b, first_vector + {{ j * tile.across }}u);
    # endif
  # endfor
# endmacro

# macro prefetch_columns()
  # for j in range(tile.vectors) if prefetches
        prefetch(panel{{ j }} + 4u * quad * p.b_width);
  # endfor
# endmacro

{# The statement once for each accumulator, with its row and vector in place of @. #}
# macro for_each_sum(statement)
  # for i in range(tile.rows)
    {% for j in range(tile.vectors) %}{{ statement | replace("@", "%d_%d" % (i, j)) }} {% endfor +%}
  # endfor
# endmacro

{# Each row of A's tile is padded by one vector, to avoid bank conflicts. #}
# set a_size = tile.height * (tile.depth + 1) if tile.loop == "workgroup" else 0
# set b_size = 4 * tile.depth * span if tile.loop == "workgroup" else 0
# set sums_size = tile.slices * tile.height * span if tile.slices > 1 else 0
# if a_size or sums_size
var<workgroup> scratch: array<{{ item }}, {{ [a_size + b_size, sums_size] | max }}>;
# endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
    let index = group_index(group);
    if index >= p.groups { return; }
    // Neighbouring workgroups share their columns of B, which then stay in the cache. Where A is
    // the larger, those of a subgroup share its rows instead.
    let by_rows = {{ "p.m > p.n" if tile.loop not in ("none", "workgroup") else "false" }};
    let first_row = select(index, index / p.tiles_0, by_rows) % p.tiles_1 * {{ tile.height }}u;
    let first_vector = select(index / p.tiles_1, index, by_rows) % p.tiles_0 * {{ span }}u;
# if "batch" in params
{{ unravel("index / (p.tiles_0 * p.tiles_1)", "batch") }}
    let a_base = {{ offset("batch", "a_batch") }};
    let bases = Bases({% for name in results %}{{ offset("batch", name ~ "_batch") }}, {% endfor %});
# else
    let a_base = 0u;
    let bases = Bases();
# endif
    // As constants, these tell a software adapter that all threads read the same rows.
    let x = thread % {{ tile.across }}u;
    let y = {{ "thread / %du %% %du" % (tile.across, tile.down) if tile.down > 1 else "0u" }};
    let slice = {{ "thread / %du" % (tile.across * tile.down) if tile.slices > 1 else "0u" }};
# if tile.loop == "stationary"
  # include "linalg/gemm/stationary.wgsl"
# else
    let all_quads = {{ "p.k / 16u" if tile.arithmetic == "int8" else "(p.k + 3u) / 4u" }};
{{ for_each_sum("var sum@ = %s();" % vec) }}

{# The main loop adds the quads from `begin` up to `quads` to the sums. #}
# if block
{{ for_each_sum("var total@ = vec4f();") }}
  for (var begin = 0u; begin < all_quads; begin += {{ block * tile.slices }}u) {
    let quads = min(begin + {{ block * tile.slices }}u, all_quads);
# else
    let begin = 0u;
    let quads = all_quads;
# endif
# include "linalg/gemm/through_%s.wgsl" % ("registers" if tile.loop == "none" else tile.loop)
# if block
{{ for_each_sum("total@ += sum@; sum@ = vec4f();") }}
  }
{{ for_each_sum("sum@ = total@;") }}
# endif

# if tile.slices > 1
  # for i in range(tile.rows)
    # for j in range(tile.vectors)
    scratch[(slice * {{ tile.height }}u + y + {{ i * tile.down }}u) * {{ span }}u + x + {{ j * tile.across }}u] = sum{{ i }}_{{ j }};
    # endfor
  # endfor
    workgroupBarrier();
    for (var item = thread; item < {{ tile.height * span }}u; item += {{ threads }}u) {
        var total = scratch[item];
        for (var other = 1u; other < {{ tile.slices }}u; other++) {
            total += scratch[item + other * {{ tile.height * span }}u];
        }
  # call finish_vector("first_vector + item %% %du" % span)
{{ finish("first_row + item / %du" % span, "total") }}
  # endcall
    }
# else
  # for j in range(tile.vectors)
    # call finish_vector("first_vector + x + %du" % (j * tile.across))
      # if tile.down == 1 and tile.rows > 4
        // Loops compile the epilogue a few times, not once a row. On llvmpipe, selects pick their
        // sums faster than an array does.
        # set step = 7 if tile.rows % 8 else 8
        for (var i = 0u; i < {{ tile.rows }}u; i += {{ step }}u) {
        # for r in range(step)
            var picked{{ r }} = sum{{ r }}_{{ j }};
            {% for i in range(step, tile.rows, step) %}picked{{ r }} = select(picked{{ r }}, sum{{ i + r }}_{{ j }}, i == {{ i }}u); {% endfor +%}
        # endfor
        # if formula.lines | length < 12
          # for r in range(step)
{{ finish("first_row + i + %du" % r, "picked%d" % r) }}
          # endfor
        # else
            for (var r = 0u; r < {{ step }}u; r++) {
                var picked = picked0;
                {% for r in range(1, step) %}picked = select(picked, picked{{ r }}, r == {{ r }}u); {% endfor +%}
{{ finish("first_row + i + r", "picked") }}
            }
        # endif
        }
      # else
        # for i in range(tile.rows)
{{ finish("first_row + y + %du" % (i * tile.down), "sum%d_%d" % (i, j)) }}
        # endfor
      # endif
    # endcall
  # endfor
# endif
# endif
}
