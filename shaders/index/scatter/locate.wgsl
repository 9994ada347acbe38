{# y = the row that each update goes to, or no row at all if an index is out of range. #}
# from "common/macros.wgsl" import for_each_item, offset with context
# include "index/gather/indices.wgsl"

# call for_each_item()
  # include "index/gather/addresses.wgsl"
    store_y({{ offset("shape", "y_strides") }}, select(0xffffffffu, address, is_valid));
# endcall
