{# Samples x at the points of `grid`. A thread takes up to `p.block` channels, or vectors of them,
   at one point. `shape` is [N, blocks, points...], or has the blocks last if `order` says so. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# from "common/real.wgsl" import define_real, w with context
# set rank = params.input
# set taps = {"nearest": 1, "linear": 2, "cubic": 4}[mode]
{# The nearest pixel is moved as it is. #}
# set own = w if taps > 1 else ""
# set type = "f64" if own else operands.x.type
# set item = "vec4<%s>" % type if operands.x.lanes == 4 else type
# set margin = 0.0 if align_corners else 0.5
{{ define_real() }}

// Folds a position back and forth between the ends of an axis.
fn reflected(at: Real, size: Real) -> Real {
    let range = size - 1.0 + {{ 2 * margin }};
    let from_start = abs(at + {{ margin }});
    let turns = floor(from_start / max(range, 1.0));
    let rest = from_start - turns * range;
    let folded = select(rest, range - rest, fract(0.5 * turns) != 0.0) - {{ margin }};
    return select(folded, at, (at >= -{{ margin }}) & (at <= size - 1.0 + {{ margin }}));
}

// Where a coordinate of the grid lies, in pixels.
fn position(coordinate: Real, size: Real) -> Real {
    var at = {{ "(coordinate + 1.0) / 2.0 * (size - 1.0)" if align_corners else "((coordinate + 1.0) * size - 1.0) / 2.0" }};
# if mode == "nearest"
    at = round{{ w }}(at);
# endif
    // Far outside, every tap is padding, so the weights may as well stay finite.
    return select(clamp(at, -0x1p+30, 0x1p+30), -0x1p+30, is_nan{{ w }}(at));
}

// The pixel that a whole position reads, or `size` for a zero.
fn pixel(at: Real, size: Real) -> u32 {
# if padding == "zeros"
    return u32(select(size, at, (at >= 0.0) & (at < size)));
# else
    return u32(clamp({{ "round%s(reflected(at, size))" % w if padding == "reflection" else "at" }}, 0.0, size - 1.0));
# endif
}

fn weights(t: Real) -> vec4<Real> {
# if mode == "cubic"
    let near = vec2(t, 1.0 - t);
    let inner = (1.25 * near - 2.25) * near * near + 1.0;
    let outer = -0.75 * near * (1.0 - near) * (1.0 - near);
    return vec4<Real>(outer.x, inner, outer.y);
# else
    return vec4<Real>(1.0 - t, t, 0.0, 0.0);
# endif
}

# macro add_taps(axis, at, inside)
  # for tap in range(taps)
    # set next = "%s + offset%d_%d" % (at, axis, tap)
    # set within = "%s & inside%d_%d" % (inside, axis, tap)
    # if axis + 1 < rank
        { var sum{{ axis + 1 }} = {{ item }}();
{{ add_taps(axis + 1, next, within) }}
    # else
        { let sum{{ axis + 1 }} = select({{ item }}(), load_x{{ own }}({{ next }}), {{ within }});
    # endif
        sum{{ axis }} {{ "=" if taps == 1 else "+= weights%d[%d] *" % (axis, tap) }} sum{{ axis + 1 }}; }
  # endfor
# endmacro

# call for_each_item()
{{ unravel("i", "shape") }}
  # for axis in order
    let at{{ axis }} = shape_at{{ loop.index0 }};
  # endfor
    let point = at0 * p.grid_strides_0{% for axis in range(rank) %} + at{{ axis + 2 }} * p.grid_strides_{{ axis + 2 }}{% endfor %};
  # for axis in range(rank)
    let size{{ axis }} = Real(p.input_{{ axis }});
    let position{{ axis }} = position(load_grid{{ w }}(point + {{ rank - 1 - axis }}u * p.grid_strides_{{ rank + 2 }}), size{{ axis }});
    let weights{{ axis }} = weights(position{{ axis }} - floor(position{{ axis }}));
    # for tap in range(taps)
    let pixel{{ axis }}_{{ tap }} = pixel(floor(position{{ axis }}) + {{ tap - taps // 4 }}.0, size{{ axis }});
    let inside{{ axis }}_{{ tap }} = pixel{{ axis }}_{{ tap }} < p.input_{{ axis }};
    let offset{{ axis }}_{{ tap }} = min(pixel{{ axis }}_{{ tap }}, p.input_{{ axis }} - 1u) * p.x_strides_{{ axis + 2 }};
    # endfor
  # endfor
    let result = at0 * p.y_strides_0{% for axis in range(rank) %} + at{{ axis + 2 }} * p.y_strides_{{ axis + 2 }}{% endfor %};
    for (var channel = at1 * p.block; channel < min((at1 + 1u) * p.block, p.channels); channel++) {
        let base = at0 * p.x_strides_0 + channel * p.x_strides_1;
        var sum0 = {{ item }}();
{{ add_taps(0, "base", "true") }}
        store_y{{ own }}(result + channel * p.y_strides_1, sum0);
    }
# endcall
