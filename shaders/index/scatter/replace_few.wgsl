{# y[address] = update, unless a later update has the same address. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# include "index/gather/indices.wgsl"

const NOWHERE = 0xffffffffu;

fn row_of(i: u32) -> u32 {
  # include "index/gather/addresses.wgsl"
    return select(NOWHERE, address, is_valid);
}

# call for_each_item()
{{ unravel("i", "updates") }}
    let row = row_of(updates_at0);
    if row == NOWHERE { return; }
    for (var later = updates_at0 + 1u; later < p.updates_0; later++) {
        if row_of(later) == row { return; }
    }
    store_y(row * p.updates_1 + updates_at1, load_updates({{ offset("updates", "update_strides") }}));
# endcall
