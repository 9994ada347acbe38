{# y = table[address], for the addresses that this piece of the table has. #}
# from "common/macros.wgsl" import for_each_item, offset with context
# include "index/gather/indices.wgsl"

# call for_each_item()
  # include "index/gather/addresses.wgsl"
    let at = {{ offset("shape", "y_strides") }};
    if !is_valid {
        store_y(at, {{ operands.y.type }}());
    } else if address < p.entries {
        store_y(at, load_table(address));
    }
# endcall
