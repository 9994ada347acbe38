{# Finds where the scores above the threshold end, in rows sorted descending (NaN first). #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    var low = select(p.length, 0u, p.has_threshold != 0u);
    var high = p.length;
    while low < high {
        let middle = low + (high - low) / 2u;
        let score = load_scores(i * p.length + middle);
        if is_nan(score) || score > p.threshold { low = middle + 1u; } else { high = middle; }
    }
    store_ends(i, low);
    store_counts(i, 0);
# endcall
