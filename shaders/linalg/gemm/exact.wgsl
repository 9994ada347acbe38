{# gemm.wgsl for float64 and for integers of 32 and 64 bits. A thread computes 4 by 4 results over
   one slice of K, and `multiply_add` is x0 + x1 * x2. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# import "elementwise/formula.wgsl" as formulas with context
# set has_windows = left == "rows_of_windows"
{{ formulas.library() }}
{{ formulas.define("multiply_add", multiply_add) }}
{{ formulas.define("formula", formula) }}
# if has_windows
  # include "linalg/gemm/rows_of_windows.wgsl"
# endif
{% macro base(name) %}{{ offset("batch", name ~ "_batch") if "batch" in params else "0u" }}{% endmacro %}
{% macro at(name) %}{{ base(name) }} + m * p.{{ name }}_row + n * p.{{ name }}_step{% endmacro %}

# call for_each_item()
    let column = i % p.tiles_0 * 4u;
    let row = i / p.tiles_0 % p.tiles_1 * 4u;
  # if "batch" in params
{{ unravel("i % p.threads / (p.tiles_0 * p.tiles_1)", "batch") }}
  # endif
    let rows = min(row + vec4u(0u, 1u, 2u, 3u), vec4u(p.m - 1u));
    let columns = min(column + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u));
  # for j in range(4)
    # if has_windows
    let row{{ j }} = row_at({{ base("a") }}, rows[{{ j }}]);
    # else
    let row{{ j }} = {{ base("a") }} + rows[{{ j }}] * p.a_row;
    # endif
  # endfor
  # if right == "panels"
    let width = 4u * p.b_width;
    let starts = {{ base("b") }} + columns / width * p.b_steps_0 + columns % width;
  # else
    let starts = {{ base("b") }} + columns * p.b_steps_1;
  # endif
  # for j in range(16)
    var sum{{ j }} = {{ multiply_add.type }}();
  # endfor
    let slice = i / p.threads;
    for (var k = slice * p.slice; k < min((slice + 1u) * p.slice, p.k); k++) {
        let depth = {{ "tap_at(k)" if has_windows else "k * p.a_step" }};
  # for j in range(4)
        let a{{ j }} = {{ ("sample(row%d, depth)" if has_windows else "load_a(row%d + depth)") % j }};
        let b{{ j }} = load_b(starts[{{ j }}] + k * {{ "width" if right == "panels" else "p.b_steps_0" }});
  # endfor
  # for j in range(16)
        sum{{ j }} = multiply_add(sum{{ j }}, a{{ j // 4 }}, b{{ j % 4 }});
  # endfor
    }
    var sums = array({% for j in range(16) %}sum{{ j }}, {% endfor %});
    for (var j = 0u; j < 16u; j++) {
        let m = row + j / 4u;
        let n = column + j % 4u;
        if m >= p.m || n >= p.n { continue; }
        store_y(slice * p.y_slice + {{ at("y") }}, formula(sums[j]{% for name, _ in modes %}, load_{{ name }}({{ at(name) }}){% endfor %}));
    }
# endcall
