{# y[o, j, i] = table[o, indices[j] - first, i], for the entries that this piece of the table has. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# include "index/gather/indices.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
    let position = position_at(shape_at1 * p.index_stride, p.dim);
    let entry = position - p.first;
    let at = {{ offset("shape", "y_strides") }};
    if entry < p.entries {
        store_y(at, load_table(shape_at0 * p.table_strides_0 + entry * p.table_strides_1 + shape_at2 * p.table_strides_2));
    } else if position >= p.dim {
        store_y(at, {{ "vec4u" if operands.y.lanes == 4 else operands.y.type }}());
    }
# endcall
