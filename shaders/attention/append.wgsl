{# A key-value cache in which each batch entry has its own length: y is the entry's past, then the
   `p.added` rows of `fresh`, then zeros. `integers` has each entry's last position.
   If y is `in_place`, it has the past already, and only the fresh rows and the added length are
   written. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# include "attention/integers.wgsl"

# call for_each_item()
{{ unravel("i", "shape") }}
    let length = bitcast<u32>(integer_at(shape_at0 * p.integer_stride) + 1);
    // A first prompt starts at 0, and shorter entries are padded on the right.
    let start = select(length - p.added, 0u, p.is_prompt != 0u);
  # if in_place
    let is_fresh = shape_at2 < p.added;
    let row = select(p.past_rows - p.added, start, is_fresh) + shape_at2;
  # else
    let row = shape_at2;
  # endif
    var value = {{ "vec4f" if operands.y.lanes == 4 else "f32" }}();
    if length > p.total || start > p.past_rows {
        report_fault();
        return;
  # if in_place
    } else if !is_fresh && row - start < p.added {
        return;
  # elif "past" in operands
    } else if row < start {
        value = load_past({{ offset("shape", "past_strides") }});
  # endif
    } else if row - start < p.added {
        let moved = row - start - shape_at2;
        value = load_fresh({{ offset("shape", "fresh_strides") }} + moved * p.fresh_strides_2);
    }
    store_y({{ offset("shape", "y_strides") }} + (row - shape_at2) * p.y_strides_2, value);
# endcall
