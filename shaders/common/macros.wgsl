{# Import these `with context`. #}

{# The head of a kernel with one thread for each of `p.count` items. The caller's body gets `i`.
   In a dispatch of several `jobs`, it is a function that common/jobs.wgsl calls. #}
# macro for_each_item()
  # if jobs is defined
fn main(i: u32) {
  # else
@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
    let i = group_index(group) * 64u + thread;
  # endif
    if i >= p.count { return; }
{{ caller() }}
}
# endmacro

{# Splits the row-major `index` over the tuple `p.SHAPE` into `SHAPE_at0`, `SHAPE_at1`, ... #}
# macro unravel(index, shape)
    var {{ shape }}_rest = {{ index }};
  # for axis in range(params[shape] - 1, 0, -1)
    let {{ shape }}_next{{ axis }} = {{ shape }}_rest / p.{{ shape }}_{{ axis }};
    let {{ shape }}_at{{ axis }} = {{ shape }}_rest - {{ shape }}_next{{ axis }} * p.{{ shape }}_{{ axis }};
    {{ shape }}_rest = {{ shape }}_next{{ axis }};
  # endfor
    let {{ shape }}_at0 = {{ shape }}_rest;
# endmacro

{# The offset of the position from `unravel` under the tuple `p.STRIDES`. #}
{% macro offset(shape, strides) -%}
(0u{% for axis in range(params[shape]) %} + {{ shape }}_at{{ axis }} * p.{{ strides }}_{{ axis }}{% endfor %})
{%- endmacro %}
