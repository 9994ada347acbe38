{# Marks each value of sorted rows that differs from the one before it. All NaNs are one value. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    var is_head = i % p.length == 0u;
    if !is_head {
        let a = load_x(i - 1u);
        let b = load_x(i);
  # if operands.x.type == "f32"
        let bits = vec2u(bitcast<u32>(a), bitcast<u32>(b));
        let both_zero = ((bits.x | bits.y) << 1u) == 0u;
        is_head = bits.x != bits.y && !both_zero && !(is_nan(a) && is_nan(b));
  # elif operands.x.dtype.name == "float64"
        // The low word matters here only in being zero or not.
        let sizes = (vec2u(a.y, b.y) << vec2u(1u)) | min(vec2u(a.x, b.x), vec2u(1u));
        is_head = any(a != b) && any(sizes != vec2u()) && any(sizes <= vec2u(0xffe00000u));
  # elif operands.x.type == "vec2u"
        is_head = any(a != b);
  # else
        is_head = a != b;
  # endif
    }
    store_y(i, is_head);
# endcall
