{# A thread goes through one chunk of a row of x, which is [outer, length, inner]. It stores the
   chunk's total, or each running total on top of the carry from the chunks before. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# import "reduce/scan/totals.wgsl" as totals with context
{{ totals.define(accumulator, operands.x, operands.y) }}

# call for_each_item()
{{ unravel("i", "shape") }}
    let source = shape_at0 * p.x_strides_0 + shape_at2 * p.x_strides_2;
    let result = shape_at0 * p.y_strides_0 + shape_at2 * p.y_strides_2;
    let start = shape_at1 * p.chunk;
    var carry = neutral();
    if p.has_carries != 0u { carry = load_carries(i); }
    var total = neutral();
    for (var at = start; at < min(start + p.chunk, p.length); at++) {
        let before = total;
        total = combine(total, to_total(load_x(source + at * p.x_strides_1)));
        if p.stores_each != 0u {
            store_y(result + at * p.y_strides_1, from_total(combine(carry, select(total, before, p.exclusive != 0u))));
        }
    }
    if p.stores_each == 0u { store_y(i, from_total(total)); }
# endcall
