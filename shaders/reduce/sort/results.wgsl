{# Turns sorted entries into values and positions. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context

# call for_each_item()
{{ unravel("i", "shape") }}
    let position = load_entries(i / p.shape_2 * p.row + shape_at2).x;
    let at = {{ offset("shape", "y_strides") }};
    store_y(at, load_x(shape_at0 * p.x_strides_0 + shape_at1 * p.x_strides_1 + position * p.x_strides_2));
    store_positions(at, {{ operands.positions.type }}(position{{ ", 0u" if operands.positions.type == "vec2u" }}));
# endcall
