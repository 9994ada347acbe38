{# Pack and Unpack along the middle of three axes. Groups of `p.group` codes are the digits of
   numbers of `p.width` bits, which follow each other with no gaps. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# include "elementwise/int64.wgsl"
# set word_bits = 8 * (operands.y if packs else operands.x).dtype.itemsize

// The 32 bits of a 64-bit number from `first` on, which may be negative.
fn window(number: vec2u, first: i32) -> u32 {
    let shift = u32(abs(first)) % 32u;
    if first <= -32 || first >= 64 { return 0u; }
    if first < 0 { return number.x << shift; }
    if first >= 32 { return number.y >> shift; }
    return (number.x >> shift) | ((number.y << 1u) << (31u - shift));
}

// The quotient and, in z, the remainder, for a divisor of up to 16 bits.
fn divided(number: vec2u, divisor: u32) -> vec3u {
    let middle = ((number.y % divisor) << 16u) | (number.x >> 16u);
    let low = ((middle % divisor) << 16u) | (number.x & 0xffffu);
    return vec3u(((middle / divisor) << 16u) | (low / divisor), number.y / divisor, low % divisor);
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let row = shape_at0 * p.x_strides_0 + shape_at2 * p.x_strides_2;
  # if packs
    let start = shape_at1 * {{ word_bits }}u;
    var result = 0u;
    for (var index = start / p.width; index * p.width < start + {{ word_bits }}u; index++) {
        var number = vec2u();
        for (var at = min((index + 1u) * p.group, p.length); at > index * p.group; at--) {
            let code = load_x(row + (at - 1u) * p.x_strides_1);
            number = add64(mul64(number, vec2u(p.radix, 0u)), vec2u(code, 0u));
        }
        result |= window(number, bitcast<i32>(start - index * p.width));
    }
  # else
    let start = shape_at1 / p.group * p.width;
    var number = vec2u();
    for (var at = start / {{ word_bits }}u; at * {{ word_bits }}u < start + p.width; at++) {
        let word = vec2u(load_x(row + at * p.x_strides_1), 0u);
        let first = bitcast<i32>(start - at * {{ word_bits }}u);
        number |= vec2u(window(word, first), window(word, first + 32));
    }
    number &= vec2u(p.mask_0, p.mask_1);
    for (var digit = shape_at1 % p.group; digit > 0u; digit--) { number = divided(number, p.radix).xy; }
    let result = divided(number, p.radix).z;
  # endif
    store_y(shape_at0 * p.y_strides_0 + shape_at1 * p.y_strides_1 + shape_at2 * p.y_strides_2, result);
# endcall
