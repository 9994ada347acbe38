{# DynamicQuantizeLinear. Each workgroup finds the range of `ends`, widened to hold 0, and quantises
   its share of x by `formula`. Without x, it stores the range of its share of `ends` instead. #}
# import "elementwise/formula.wgsl" as formulas with context
{{ formulas.library() }}
{{ formulas.define("formula", formula) }}

var<workgroup> found: array<vec2f, {{ threads }}>;

fn share(count: u32, index: u32) -> vec2u {
    let each = (count + p.groups - 1u) / p.groups;
    return min(vec2u(index, index + 1u) * each, vec2u(count));
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
    let index = group_index(group);
    if index >= p.groups { return; }
    let searched = {{ "vec2u(0u, p.ends_count)" if "x" in operands else "share(p.ends_count, index)" }};
    var low = vec4f();
    var high = vec4f();
    for (var i = searched.x + thread; i < searched.y; i += {{ threads }}u) {
        let values = vec4f(load_ends(i * p.ends_step));
        low = min(low, values);
        high = max(high, values);
    }
    found[thread] = vec2f(min(min(low.x, low.y), min(low.z, low.w)), max(max(high.x, high.y), max(high.z, high.w)));
    workgroupBarrier();
    var range = vec2f();
    for (var other = 0u; other < {{ threads }}u; other++) {
        range = vec2f(min(range.x, found[other].x), max(range.y, found[other].y));
    }
# if "x" in operands
    let scale = select(divide_exactly(range.y - range.x, 255.0), 1.0, range.x == range.y);
    let zero = u32(round(clamp(divide_exactly(-range.x, scale), 0.0, 255.0)));
    if index == 0u && thread == 0u {
        store_scale(0u, scale);
        store_zero(0u, zero);
    }
    let own = share(p.x_count, index);
    for (var i = own.x + thread; i < own.y; i += {{ threads }}u) {
        let x = load_x(i * p.x_step);
  # if operands.x.lanes == 4
        store_y(i, vec4({% for lane in "xyzw" %}formula(x.{{ lane }}, scale, zero), {% endfor %}));
  # else
        store_y(i, formula(x, scale, zero));
  # endif
    }
# else
    if thread == 0u {
        store_ranges(2u * index, range.x);
        store_ranges(2u * index + 1u, range.y);
    }
# endif
}
