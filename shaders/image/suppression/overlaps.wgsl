{#
Compares each candidate of one block with 32 other boxes a thread. The first `words` threads of a
candidate take the earlier candidates of the block, and store a bit for each. The others take the
boxes that earlier blocks kept, and stamp the candidate as suppressed.
#}
# from "common/macros.wgsl" import for_each_item, unravel with context

// The lowest corner, then the highest.
fn corners(batch: u32, index: u32) -> vec4f {
    let at = batch * p.box_strides_0 + index * p.box_strides_1;
    let a = vec2f(load_boxes(at), load_boxes(at + p.box_strides_2));
    let b = vec2f(load_boxes(at + 2u * p.box_strides_2), load_boxes(at + 3u * p.box_strides_2));
    if p.centered != 0u { return vec4f(a - b * 0.5, a + b * 0.5); }
    return vec4f(min(a, b), max(a, b));
}

# include "elementwise/division.wgsl"

fn area(box: vec4f) -> f32 { return (box.z - box.x) * (box.w - box.y); }

fn overlap(a: vec4f, b: vec4f) -> bool {
    let both = vec4f(max(a.xy, b.xy), min(a.zw, b.zw));
    if any(both.zw <= both.xy) { return false; }
    let either = area(a) + area(b) - area(both);
    return either > 0.0 && divide_exactly(area(both), either) > p.most_overlap;
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let row = shape_at0;
    let word = shape_at1;
    let place = shape_at2;
    let kept = u32(load_counts(row));
    if p.start + place >= load_ends(row) || kept >= p.limit { return; }
    let batch = row / p.classes;
    let block = row * p.length + p.start;
    let own = corners(batch, u32(load_order(block + place)));
    let entry = (row * {{ block }}u + place) * {{ words + 1 }}u;
    var is_suppressed = false;
    if word < {{ words }}u {
        var bits = 0u;
        for (var other = word * 32u; other < min(word * 32u + 32u, place); other++) {
            bits |= u32(overlap(own, corners(batch, u32(load_order(block + other))))) << (other % 32u);
        }
        store_masks(entry + word, bits);
        is_suppressed = word == 0u && p.has_threshold != 0u && is_nan(load_scores(block + place));
    } else {
        let first = (word - {{ words }}u) * 32u;
        for (var other = first; other < min(first + 32u, kept) && !is_suppressed; other++) {
            is_suppressed = overlap(own, corners(batch, load_kept(row * p.limit + other)));
        }
    }
    if is_suppressed { store_masks(entry + {{ words }}u, p.start + 1u); }
# endcall
