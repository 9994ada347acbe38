{# G g Gᵀ: panels whose rows run over 3×3 taps and channels, to 16 sets of panels over channels. #}
# from "common/macros.wgsl" import for_each_item with context

{% macro spread(name, a, b, c) %}
    let {{ name }} = array({{ a }}, 0.5 * ({{ a }} + {{ b }} + {{ c }}), 0.5 * ({{ a }} - {{ b }} + {{ c }}), {{ c }});
{% endmacro %}

# call for_each_item()
    let at = i / p.tap_size * 9u * p.tap_size + i % p.tap_size;
  # for tap in range(9)
    let g{{ tap }} = load_w(at + {{ tap }}u * p.tap_size);
  # endfor
  # for column in range(3)
{{ spread("column%d" % column, "g%d" % column, "g%d" % (3 + column), "g%d" % (6 + column)) }}
  # endfor
  # for row in range(4)
{{ spread("row%d" % row, "column0[%d]" % row, "column1[%d]" % row, "column2[%d]" % row) }}
    # for column in range(4)
    store_y({{ 4 * row + column }}u * p.count + i, row{{ row }}[{{ column }}]);
    # endfor
  # endfor
# endcall
