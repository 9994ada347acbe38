{# Local response normalisation: divides by a power of the sum of squares over nearby channels. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# from "common/real.wgsl" import define_real, w with context
{{ define_real() }}
# include "elementwise/pow_float64.wgsl" if w else "elementwise/math.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
    let channel = shape_at{{ channel_axis }};
    let at = {{ offset("shape", "x_strides") }};
    let end = min(channel + p.above + 1u, p.shape_{{ channel_axis }});
    var squares = Real(0.0);
    for (var other = channel - min(channel, p.below); other < end; other++) {
        let neighbour = load_x{{ w }}(at + (other - channel) * p.x_strides_{{ channel_axis }});
        squares += neighbour * neighbour;
    }
    let level = Real(p.bias) + Real(p.alpha) / Real(p.size) * squares;
    store_y{{ w }}({{ offset("shape", "y_strides") }}, load_x{{ w }}(at) / pow_of{{ w }}(level, Real(p.beta)));
# endcall
