{# Aᵀ m A: 16 matrices of [patches, channels], to 2×2 pixels of the result, then the epilogue. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# set lanes = 4
# from "conv/finish.wgsl" import define_epilogue, load_unchanging, finish with context
{{ define_epilogue() }}

{% macro gather(name, a, b, c, d) %}
    let {{ name }} = array({{ a }} + {{ b }} + {{ c }}, {{ b }} - {{ c }} - {{ d }});
{% endmacro %}

# call for_each_item()
{{ unravel("p.first + i", "shape") }}
    let image = shape_at0;
    let channel = 4u * shape_at3;
{{ load_unchanging() }}
  # for column in range(4)
    # for row in range(4)
    let m{{ row }}{{ column }} = load_x({{ 4 * row + column }}u * p.matrix_size + i);
    # endfor
{{ gather("column%d" % column, "m0%d" % column, "m1%d" % column, "m2%d" % column, "m3%d" % column) }}
  # endfor
  # for row in range(2)
{{ gather("row%d" % row, "column0[%d]" % row, "column1[%d]" % row, "column2[%d]" % row, "column3[%d]" % row) }}
    # for column in range(2)
{{ finish("2u * shape_at1 + %du" % row, "2u * shape_at2 + %du" % column, "row%d[%d]" % (row, column)) }}
    # endfor
  # endfor
# endcall
