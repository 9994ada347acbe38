{# Each workgroup finds the range of its `share` of x, widened to hold 0. It stores the two `ends`,
   or, in the last round, the `scale` and `zero` point that map them to 0 and 255. #}
# include "elementwise/division.wgsl"

var<workgroup> ranges: array<vec2f, 64>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group);
    if index >= p.groups { return; }
    var low = vec4f();
    var high = vec4f();
    let end = min(p.count, (index + 1u) * {{ share }}u);
    for (var i = index * {{ share }}u + thread; i < end; i += 64u) {
        let values = vec4f(load_x(i * p.step));
        low = min(low, values);
        high = max(high, values);
    }
    ranges[thread] = vec2f(min(min(low.x, low.y), min(low.z, low.w)), max(max(high.x, high.y), max(high.z, high.w)));
    workgroupBarrier();
    if thread != 0u { return; }
    var range = vec2f();
    for (var other = 0u; other < 64u; other++) {
        range = vec2f(min(range.x, ranges[other].x), max(range.y, ranges[other].y));
    }
# if "ends" in operands
    store_ends(2u * index, range.x);
    store_ends(2u * index + 1u, range.y);
# else
    let scale = select(divide_exactly(range.y - range.x, 255.0), 1.0, range.x == range.y);
    store_scale(0u, scale);
    store_zero(0u, u32(round(clamp(divide_exactly(-range.x, scale), 0.0, 255.0))));
# endif
}
