{# Divides by a power of the squares in the neighbouring channels. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# include "elementwise/math.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
    let channel = shape_at{{ channel_axis }};
    let at = {{ offset("shape", "x_strides") }};
    let end = min(channel + p.above + 1u, p.shape_{{ channel_axis }});
    var squares = 0.0;
    for (var other = channel - min(channel, p.below); other < end; other++) {
        let neighbour = load_x(at + (other - channel) * p.x_strides_{{ channel_axis }});
        squares += neighbour * neighbour;
    }
    store_y({{ offset("shape", "y_strides") }}, load_x(at) / pow_of(p.bias + p.weight * squares, p.beta));
# endcall
