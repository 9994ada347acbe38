{# Writes x into y along axis 2, from the position `indices` on. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# set from_start_only = true
# include "index/gather/indices.wgsl"
# include "elementwise/int64.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
  # if is_circular
    let index = {{ "sign_extend" if operands.indices.type == "i32" }}(load_indices(shape_at0 * p.index_stride));
    if is_negative64(index) { report_fault(); return; }
    let start = divmod_u64(index, vec2u(p.length, 0u)).z;
    let skip = start - select(0u, p.length, start + shape_at2 >= p.length);
  # else
    let skip = position_at(shape_at0 * p.index_stride, p.length - p.shape_2 + 1u);
    if skip > p.length - p.shape_2 { return; }
  # endif
    store_y({{ offset("shape", "y_strides") }} + skip * p.y_strides_2, load_x({{ offset("shape", "x_strides") }}));
# endcall
