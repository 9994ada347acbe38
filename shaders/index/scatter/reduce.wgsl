{# One level of a tree reduction over updates sorted by row. A row's first update in each block of
   `p.block` accumulates the totals of the level below, which lie `p.step` apart. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# if accumulator
  # import "reduce/scan/totals.wgsl" as totals with context
{{ totals.define(accumulator, operands.y, operands.y) }}
# else
  # include "index/scatter/mean.wgsl"
# endif

fn part(j: u32, column: u32) -> Total {
    if p.step != 1u { return load_partial(j * p.shape_1 + column); }
    return to_total(load_updates(load_order(j) * p.update_strides_0 + column * p.update_strides_1));
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let j = shape_at0;
    let own = load_targets(j);
    let row = own - p.first;
    let is_first = j == 0u || load_targets(max(j, 1u) - 1u) != own;
    let within = j & (p.block - 1u);
    if row >= p.rows || !(is_first || within == 0u) { return; }
    let at = row * p.shape_1 + shape_at1;
    var total = part(j, shape_at1);
    if is_first && p.step == 1u { total = combine(to_total(load_y(at)), total); }
    let end = min(j - within + p.block, p.shape_0);
    for (var next = (j | (p.step - 1u)) + 1u; next < end; next += p.step) {
        if load_targets(next) != own { break; }
        total = combine(total, part(next, shape_at1));
    }
    if p.block >= p.shape_0 {
        store_y(at, from_total(total));
    } else {
        store_partial(i, total);
    }
# endcall
