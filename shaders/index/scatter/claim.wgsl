{# Finds the last update of each row. `owners` is bound as a narrow type, which makes it atomic. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    let row = load_targets(i) - p.first;
    if row >= p.rows { return; }
    let at = p.owners_base / 2u + row;
    if p.clears != 0u {
        atomicStore(&owners_memory[at], 0u);
    } else {
        atomicMax(&owners_memory[at], i);
    }
# endcall
