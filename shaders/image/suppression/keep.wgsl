{# The serial part, a thread for each row: keeps each candidate that no kept box overlaps. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    var count = u32(load_counts(i));
    var kept_bits = array<u32, {{ words }}>();
    let end = min(load_ends(i), p.start + {{ block }}u);
    for (var place = 0u; p.start + place < end && count < p.limit; place++) {
        let entry = (i * {{ block }}u + place) * {{ words + 1 }}u;
        var clashes = u32(load_masks(entry + {{ words }}u) == p.start + 1u);
  # for word in range(words)
        clashes |= load_masks(entry + {{ word }}u) & kept_bits[{{ word }}];
  # endfor
        if clashes == 0u {
            kept_bits[place / 32u] |= 1u << (place % 32u);
            store_kept(i * p.limit + count, u32(load_order(i * p.length + p.start + place)));
            count++;
        }
    }
    store_counts(i, i32(count));
# endcall
