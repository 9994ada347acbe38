{# Writes [batch, class, box] for each kept box. `remaining` counts those from a row on. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    let row = i / p.limit;
    let place = i % p.limit;
    if place < u32(load_counts(row)) {
        let at = 3u * (p.total - u32(load_remaining(row)) + place);
        store_y(at, vec2u(row / p.classes, 0u));
        store_y(at + 1u, vec2u(row % p.classes, 0u));
        store_y(at + 2u, vec2u(load_kept(i), 0u));
    }
# endcall
