{# Reverses the first `indices` elements along axis 2. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# set from_start_only = true
# include "index/gather/indices.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
    let length = min(position_at(shape_at0 * p.index_stride, p.length + 1u), p.length);
    let skip = select(0u, length - 1u - 2u * shape_at2, shape_at2 < length);
    store_y({{ offset("shape", "y_strides") }}, load_x({{ offset("shape", "x_strides") }} + skip * p.x_strides_2));
# endcall
