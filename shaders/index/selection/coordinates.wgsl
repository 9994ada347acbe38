{# Each row of y has one coordinate of the places where `mask` is true. `remaining[i]` counts the
   true ones from i on. #}
# from "common/macros.wgsl" import for_each_item, unravel with context

# call for_each_item()
    if !load_mask(i * p.mask_stride) { return; }
    let column = p.total - u32(load_remaining(i));
{{ unravel("i", "shape") }}
  # for axis in range(params.shape)
    store_y({{ axis }}u * p.total + column, {{ ("i32(%s)" if operands.y.type == "i32" else "vec2u(%s, 0u)") % ("shape_at%d" % axis) }});
  # endfor
# endcall
