{# Runs the epilogue on `lanes` channels of one pixel, and stores them. The caller defines `image` and
   `channel`. All strides are by (batch, channel, row, column). Import these `with context`. #}
# import "elementwise/formula.wgsl" as formulas with context

# macro define_epilogue()
{{ formulas.library() }}
{{ formulas.define("formula", formula) }}
# endmacro

{% macro at(name) -%}
(image * p.{{ name }}_strides_0 + channel * p.{{ name }}_strides_1 + row * p.{{ name }}_strides_2 + column * p.{{ name }}_strides_3)
{%- endmacro %}

{# Before any `finish`: loads what all pixels share, such as a bias. #}
# macro load_unchanging()
  # for name, mode in modes if name in unchanging
{{ formulas.load_lanes(name, mode, "image * p.%s_strides_0 + channel * p.%s_strides_1" % (name, name), lanes) }}
  # endfor
# endmacro

# macro finish(at_row, at_column, result)
    if {{ at_row }} < p.output_0 && {{ at_column }} < p.output_1 {
        let row = {{ at_row }};
        let column = {{ at_column }};
        let sum = {{ result }};
  # for name, mode in modes if name not in unchanging
{{ formulas.load_lanes(name, mode, at(name), lanes) }}
  # endfor
        store_y({{ at("y") }} / {{ lanes }}u, {{ formulas.apply(modes, lanes, "sum") }});
    }
# endmacro
