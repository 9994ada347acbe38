{#
Gives each element, at its place before sorting, the number of smaller distinct values in its row.
Two rows make the halves of one row of 64-bit keys, the earlier row the high half. A last row with
no partner is the low half.
#}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    let row = i / p.length;
    let at = 2u * (row / 2u * p.length + u32(load_order(i)));
    let rank = u32(load_runs(i) - 1);
    if row % 2u == 1u {
        store_y(at, rank);
    } else if row + 1u < p.rows {
        store_y(at + 1u, rank);
    } else {
        store_y(at, rank);
        store_y(at + 1u, 0u);
    }
# endcall
