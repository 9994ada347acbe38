{# For each run of equal sorted values: where it first occurs in the input, and its length. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    let start = u32(load_starts(i));
    var end = p.length;
    if i + 1u < p.count { end = u32(load_starts(i + 1u)); }
    store_firsts(i, vec2u(u32(load_order(start)), 0u));
    store_counts(i, vec2u(end - start, 0u));
# endcall
