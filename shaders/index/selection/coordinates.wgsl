{# y[axis, i] is the coordinate along `axis` of the row-major position positions[i]. #}
# from "common/macros.wgsl" import for_each_item, unravel with context

# call for_each_item()
{{ unravel("u32(load_positions(i))", "shape") }}
  # for axis in range(params.shape)
    store_y({{ axis }}u * p.count + i, vec2u(shape_at{{ axis }}, 0u));
  # endfor
# endcall
