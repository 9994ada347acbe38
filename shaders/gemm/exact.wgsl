{# y = a b for float64 and for integers of 32 and 64 bits. A thread computes 4 by 4 results, and
   `formula` is x0 + x1 * x2. All strides are by (batch..., row, column). #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# import "elementwise/formula.wgsl" as formulas with context
{{ formulas.library() }}
{{ formulas.define("formula", formula) }}

# call for_each_item()
    let column = i % p.tiles_1 * 4u;
    let row = i / p.tiles_1 % p.tiles_0 * 4u;
{{ unravel("i / (p.tiles_0 * p.tiles_1)", "batch") }}
    let rows = {{ offset("batch", "a_batch") }} + min(row + vec4u(0u, 1u, 2u, 3u), vec4u(p.m - 1u)) * p.a_steps_0;
    let columns = {{ offset("batch", "b_batch") }} + min(column + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u)) * p.b_steps_1;
    var sums: array<{{ formula.type }}, 16>;
    for (var k = 0u; k < p.k; k++) {
  # for j in range(4)
        let a{{ j }} = load_a(rows[{{ j }}] + k * p.a_steps_1);
        let b{{ j }} = load_b(columns[{{ j }}] + k * p.b_steps_0);
  # endfor
  # for j in range(16)
        sums[{{ j }}] = formula(sums[{{ j }}], a{{ j // 4 }}, b{{ j % 4 }});
  # endfor
    }
    let base = {{ offset("batch", "y_batch") }} + row * p.y_steps_0 + column * p.y_steps_1;
  # for j in range(16)
    if row + {{ j // 4 }}u < p.m && column + {{ j % 4 }}u < p.n { store_y(base + {{ j // 4 }}u * p.y_steps_0 + {{ j % 4 }}u * p.y_steps_1, sums[{{ j }}]); }
  # endfor
# endcall
