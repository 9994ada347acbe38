{# Turns the `FormulaCode` of ops/elementwise/formula.py into WGSL. Import these `with context`. #}

{# Includes only the libraries that the formulas call, each once in a shader. #}
# macro require(libraries)
  # for library in libraries if library not in included
{{ included.append(library) or "" }}
    # include "elementwise/" ~ library ~ ".wgsl"
  # endfor
# endmacro

{% macro library() %}{{ require(["math", "int64"]) }}{% endmacro %}

# macro define(name, code)
{{ require(code.libraries) }}
fn {{ name }}({% for type in code.input_types %}x{{ loop.index0 }}: {{ type }}, {% endfor %}) -> {{ code.type }} {
  # for line in code.lines
    {{ line }}
  # endfor
    return {{ code.result }};
}
# endmacro

{# Loads an operand's `lanes` neighbours from element `at` on; `lane_of` then names each. #}
# macro load_lanes(name, mode, at, lanes)
  # if mode == "vector"
    let {{ name }} = load_{{ name }}(bitcast<u32>(bitcast<i32>({{ at }}) >> 2u));
  # elif mode == "same"
    let {{ name }} = load_{{ name }}({{ at }});
  # else
    let {{ name }}_at = {{ at }};
    let {{ name }} = array({% for lane in range(lanes) %}load_{{ name }}({{ name }}_at + {{ lane }}u * p.{{ name }}_step), {% endfor %});
  # endif
# endmacro

{% macro lane_of(name, mode, lane) %}{{ name }}{{ "" if mode == "same" else "[%d]" % lane }}{% endmacro %}

{# The function `formula` on each lane of the loaded operands, after `first` if that is given. #}
{% macro apply(modes, lanes, first=none) -%}
{{ "vec4" if lanes == 4 }}(
  {%- for lane in range(lanes) %}formula(
    {%- if first %}{{ first }}{{ "[%d]" % lane if lanes == 4 }}, {% endif %}
    {%- for name, mode in modes %}{{ lane_of(name, mode, lane) }}, {% endfor -%}
  ){{ ", " if not loop.last }}{% endfor -%}
)
{%- endmacro %}
