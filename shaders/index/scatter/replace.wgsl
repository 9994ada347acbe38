{# y[targets[j] - first] = updates[j], for the last update j of each row. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context

# call for_each_item()
{{ unravel("i", "shape") }}
    let row = load_targets(shape_at0) - p.first;
    if row >= p.rows || load_owners(row) != shape_at0 { return; }
    store_y(row * p.shape_1 + shape_at1, load_updates({{ offset("shape", "update_strides") }}));
# endcall
