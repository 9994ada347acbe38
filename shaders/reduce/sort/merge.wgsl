{# Merges pairs of sorted runs. Each run stands for `p.covered` elements and holds their first
   `p.held`. A thread searches for where its share of the merged run starts, then merges that. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# include "reduce/sort/entries.wgsl"

fn run_length(run: u32) -> u32 { return min(p.held, p.length - min(run * p.covered, p.length)); }

fn head(start: u32, at: u32, length: u32) -> Entry {
    return select(LAST, load_entries(select(0u, start + at, at < length)), at < length);
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let lengths = vec2u(run_length(2u * shape_at1), run_length(2u * shape_at1 + 1u));
    let first = shape_at2 * p.share;
    let end = min(first + p.share, min(lengths.x + lengths.y, p.kept));
    if first >= end { return; }
    let left = shape_at0 * p.row + 2u * shape_at1 * p.held;
    let right = left + p.held;
    // How many of the entries before `first` come from the left run.
    var low = first - min(first, lengths.y);
    var high = min(first, lengths.x);
    while low < high {
        let middle = (low + high) / 2u;
        let is_taken = precedes(load_entries(left + middle), load_entries(right + first - 1u - middle));
        low = select(low, middle + 1u, is_taken);
        high = select(middle, high, is_taken);
    }
    var taken = vec2u(low, first - low);
    var a = head(left, taken.x, lengths.x);
    var b = head(right, taken.y, lengths.y);
    let start = shape_at0 * p.row + shape_at1 * p.kept;
    for (var at = first; at < end; at++) {
        let is_left = precedes(a, b);
        store_merged(start + at, select(b, a, is_left));
        taken += vec2u(u32(is_left), u32(!is_left));
        let next = head(select(right, left, is_left), select(taken.y, taken.x, is_left), select(lengths.y, lengths.x, is_left));
        a = select(a, next, is_left);
        b = select(next, b, is_left);
    }
# endcall
