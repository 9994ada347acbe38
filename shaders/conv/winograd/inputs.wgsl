{# Bᵀ d B: four channels of a 4×4 patch of the input, to 16 matrices of [patches, channels]. #}
# from "common/macros.wgsl" import for_each_item, unravel with context

{% macro spread(name, a, b, c, d) %}
    let {{ name }} = array({{ a }} - {{ c }}, {{ b }} + {{ c }}, {{ c }} - {{ b }}, {{ b }} - {{ d }});
{% endmacro %}

// Positions before the start have wrapped around to huge numbers.
fn pixel(base: u32, row: u32, column: u32) -> vec4f {
    let is_inside = (row < p.input_0) & (column < p.input_1);
    let at = bitcast<u32>(bitcast<i32>(base + row * p.x_strides_2 + column * p.x_strides_3) >> 2u);
    return select(vec4f(), load_x(select(0u, at, is_inside)), is_inside);
}

# call for_each_item()
{{ unravel("p.first + i", "shape") }}
    let base = shape_at0 * p.x_strides_0 + 4u * shape_at3;
  # for column in range(4)
    # for row in range(4)
    let d{{ row }}{{ column }} = pixel(base, 2u * shape_at1 + {{ row }}u - p.pad_0, 2u * shape_at2 + {{ column }}u - p.pad_1);
    # endfor
{{ spread("column%d" % column, "d0%d" % column, "d1%d" % column, "d2%d" % column, "d3%d" % column) }}
  # endfor
  # for row in range(4)
{{ spread("row%d" % row, "column0[%d]" % row, "column1[%d]" % row, "column2[%d]" % row, "column3[%d]" % row) }}
    # for column in range(4)
    store_y({{ 4 * row + column }}u * p.matrix_size + i, row{{ row }}[{{ column }}]);
    # endfor
  # endfor
# endcall
