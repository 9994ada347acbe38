{# Runs the epilogue on `lanes` channels of one pixel, and stores them. All strides are by (batch,
   channel, row, column). #}
# import "elementwise/formula.wgsl" as formulas with context
alias Item = {{ "vec4f" if lanes == 4 else "f32" }};
{{ formulas.library() }}
{{ formulas.define("formula", formula) }}

{% macro at(name) -%}
(image * p.{{ name }}_strides_0 + channel * p.{{ name }}_strides_1 + row * p.{{ name }}_strides_2 + column * p.{{ name }}_strides_3)
{%- endmacro %}

fn finish(image: u32, channel: u32, row: u32, column: u32, sum: Item) {
    if row >= p.output_0 || column >= p.output_1 { return; }
# for name, mode in modes
{{ formulas.load_lanes(name, mode, at(name), lanes) }}
# endfor
    store_y({{ at("y") }} / {{ lanes }}u, {{ formulas.apply(modes, lanes, "sum") }});
}
