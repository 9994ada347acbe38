{# y[i] = formula(first + i, x1[0], x2[0], ...) #}
# from "common/macros.wgsl" import for_each_item with context
# from "elementwise/formula.wgsl" import library, define with context
{{ library() }}
{{ define("formula", formula) }}

# call for_each_item()
    store_y(i, formula(p.first + i{% for name in operands if name != "y" %}, load_{{ name }}(0u){% endfor %}));
# endcall
