{# Linear attention for the tokens from `p.start` to `p.stop`. A thread has one column of one head's
   state, which no other column affects. `sharers` query heads read each state. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# include "elementwise/math.wgsl"
{% macro at(name, head, index) -%}
shape_at0 * p.{{ name }}_strides_0 + ({{ head }}) * p.{{ name }}_strides_1 + t * p.{{ name }}_strides_2 + {{ index }} * p.{{ name }}_strides_3
{%- endmacro %}
# set faded = "load_state(first + d * width)" ~ (" * exp_of(load_decay(%s))" % at("decay", "head", "d") if "decay" in operands else "")

# call for_each_item()
{{ unravel("i", "shape") }}
    let head = shape_at1;
    let key_head = head / p.repeats;
    let column = shape_at2;
    let width = p.shape_2;
    let first = (shape_at0 * p.shape_1 + head) * p.size * width + column;
    for (var t = p.start; t < p.stop; t++) {
        var value = load_v({{ at("v", "head", "column") }});
  # if "beta" in operands
        var recalled = 0.0;
        for (var d = 0u; d < p.size; d++) {
            recalled += {{ faded }} * load_k({{ at("k", "key_head", "d") }});
        }
        value = (value - recalled) * load_beta({{ at("beta", "head", "0u") }});
  # endif
        {% for n in range(sharers) %}var sum{{ n }} = 0.0; {% endfor +%}
        for (var d = 0u; d < p.size; d++) {
            let updated = {{ faded }} + load_k({{ at("k", "key_head", "d") }}) * value;
            store_state(first + d * width, updated);
  # if "states" in operands
            store_states((((shape_at0 * p.length + t) * p.shape_1 + head) * p.size + d) * width + column, updated);
  # endif
  # for n in range(sharers)
            sum{{ n }} += updated * load_q({{ at("q", "key_head * %du + %du" % (sharers, n), "d") }});
  # endfor
        }
  # for n in range(sharers)
        store_y({{ at("y", "head * %du + %du" % (sharers, n), "column") }}, sum{{ n }} * p.scale);
  # endfor
    }
# endcall
