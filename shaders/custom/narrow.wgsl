{# Narrows 64-bit integers to 32 bits, for a uniform of a user's kernel. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    let v = load_x(i);
    let is_negative = {{ "v.y >= 0x80000000u" if operands.x.dtype.kind == "i" else "false" }};
  # if operands.y.type == "i32"
    let fits = v.y == select(0u, 0xffffffffu, is_negative) && is_negative == (v.x >= 0x80000000u);
  # else
    let fits = v.y == 0u;
  # endif
    if !fits { report_fault(); }
    store_y(i, bitcast<{{ operands.y.type }}>(v.x));
# endcall
