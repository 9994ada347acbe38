{# A key-value cache in which each batch entry has its own length: y is the entry's past, then the
   `p.added` rows of `fresh`, then zeros. `integers` has each entry's last position. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# include "attention/integers.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
    let length = bitcast<u32>(integer_at(shape_at0 * p.integer_stride) + 1);
    // A first prompt starts at 0, and shorter entries are padded on the right.
    let start = select(length - p.added, 0u, p.is_prompt != 0u);
    var value = {{ "vec4f" if operands.y.lanes == 4 else "f32" }}();
    if length > p.total || start > p.past_rows {
        report_fault();
  # if "past" in operands
    } else if shape_at2 < start {
        value = load_past({{ offset("shape", "past_strides") }});
  # endif
    } else if shape_at2 - start < p.added {
        value = load_fresh({{ offset("shape", "fresh_strides") }} - start * p.fresh_strides_2);
    }
    store_y(i, value);
# endcall
