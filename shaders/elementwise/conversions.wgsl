// Conversions between formats of float. They work on bits, so they round alike on every adapter.

// value / 2^shift to the nearest, ties to even. `value` is below 2^31, and `shift` is 1 to 31.
fn shift_and_round(value: u32, shift: u32) -> u32 {
    return (value + (1u << (shift - 1u)) - 1u + ((value >> shift) & 1u)) >> shift;
}

// The bits of |x| in a format whose exponent has no upper limit.
fn small_float_bits(x: f32, fraction: u32, bias: i32) -> u32 {
    let bits = bits_of(x) & 0x7fffffffu;
    let exponent = i32(bits >> 23u) - 127 + bias;
    let shift = min(23u - fraction + u32(max(1 - exponent, 0)), 31u);
    return (u32(max(exponent - 1, 0)) << fraction) + shift_and_round((bits & 0x7fffffu) | 0x800000u, shift);
}

fn small_float_value(bits: u32, fraction: u32, bias: i32) -> f32 {
    let exponent = max(bits >> fraction, 1u) - 1u;
    let unit = bitcast<f32>((u32(128 - bias) + exponent - fraction) << 23u);
    return f32(bits - (exponent << fraction)) * unit;
}

{# `top` is the largest finite magnitude. What lies beyond becomes `top + 1` in 8 bits. #}
# for name, width, fraction, bias, top in (
    ("float8_e4m3fn", 8, 3, 7, 126),
    ("float8_e4m3fnuz", 8, 3, 8, 127),
    ("float8_e5m2", 8, 2, 15, 123),
    ("float8_e5m2fnuz", 8, 2, 16, 127),
    ("float6_e2m3fn", 6, 3, 1, 31),
    ("float6_e3m2fn", 6, 2, 3, 31),
    ("float4_e2m1fn", 4, 1, 1, 7),
)
  # set sign = 2 ** (width - 1)
fn {{ name }}_value(bits: u32) -> f32 {
    let magnitude = bits & {{ sign - 1 }}u;
    var y = small_float_value(magnitude, {{ fraction }}u, {{ bias }});
  # if name.endswith("uz")
    y = select(y, not_a_number(), bits == 128u);
  # else
    y = select(y, not_a_number(), magnitude > {{ top }}u);
  # endif
  # if name == "float8_e5m2"
    y = select(y, infinity(), magnitude == {{ top + 1 }}u);
  # endif
    return bitcast<f32>(bitcast<u32>(y) | ((bits >> {{ width - 1 }}u) << 31u));
}

fn {{ name }}_bits(x: f32, saturate: bool) -> u32 {
    let sign = (bitcast<u32>(x) >> 31u) * {{ sign }}u;
    let largest = {{ top }}u{{ " + u32(!saturate)" if width == 8 }};
    let magnitude = min(small_float_bits(x, {{ fraction }}u, {{ bias }}), largest);
  # if name.endswith("uz")
    // The bits of negative zero mean NaN.
    return select(select(magnitude | sign, 0u, magnitude == 0u), 128u, is_nan(x));
  # else
    return select(magnitude, {{ sign - 1 }}u, is_nan(x)) | sign;
  # endif
}

# endfor
fn float8_e8m0fnu_value(bits: u32) -> f32 {
    return bitcast<f32>((bits << 23u) | select(0u, 0x400000u, bits == 0u || bits == 255u));
}

// `increment` is what the rounding mode adds to the fraction, before it is cut off.
fn float8_e8m0fnu_bits(x: f32, saturate: bool, increment: u32) -> u32 {
    let bits = bits_of(x) & 0x7fffffffu;
    if is_nan(x) || (bits < 0x400000u && !saturate) { return 255u; }
    let normal = select(bits, (max(bits, 0x400000u) - 0x400000u) * 2u, bits < 0x800000u);
    return min((normal + increment) >> 23u, 254u + u32(!saturate));
}

fn float64_is_nan(a: vec2u) -> bool { return less_u64(vec2u(0u, 0x7ff00000u), a & vec2u(~0u, 0x7fffffffu)); }

// Rounding `to_odd` keeps what a second rounding, to a narrower type, needs to be right.
fn float64_to_float(a: vec2u, to_odd: bool) -> f32 {
    let exponent = min(i32((a.y >> 20u) & 0x7ffu) - 896, 255);
    let top = (((a.y & 0xfffffu) | 0x100000u) << 10u) | (a.x >> 22u) | u32((a.x << 10u) != 0u);
    let mantissa = select(top, u32((a.x | (a.y << 1u)) != 0u), exponent < -23);
    let shift = u32(clamp(8 - exponent, 7, 31));
    let odd = (mantissa >> shift) | u32((mantissa << (32u - shift)) != 0u);
    let bits = (u32(max(exponent - 1, 0)) << 23u) + select(shift_and_round(mantissa, shift), odd, to_odd);
    return bitcast<f32>(select(min(bits, 0x7f800000u), 0x7fc00000u, float64_is_nan(a)) | (a.y & 0x80000000u));
}

// The float64 nearest to a * 2^scale, which must be zero or normal.
fn scaled_to_float64(a: vec2u, scale: i32) -> vec2u {
    let zeros = select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
    let top = shift_left64(a, zeros & 63u);
    let carry = shift_and_round(top.x & 0xfffu, 11u) - ((top.x >> 11u) & 1u);
    let exponent = u32(1085 + scale - i32(zeros));
    return select(add64(shift_right_u64(top, 11u), vec2u(carry, exponent << 20u)), a, zeros == 64u);
}

fn uint64_to_float64(a: vec2u) -> vec2u { return scaled_to_float64(a, 0); }
fn int64_to_float64(a: vec2u) -> vec2u { return uint64_to_float64(abs_i64(a)) | vec2u(0u, a.y & 0x80000000u); }

fn float_to_float64(x: f32) -> vec2u {
    let bits = bits_of(x) & 0x7fffffffu;
    let exponent = max(bits >> 23u, 1u) - 1u;
    let finite = scaled_to_float64(vec2u(bits - (exponent << 23u), 0u), i32(exponent) - 149);
    let special = vec2u(bits << 29u, 0x70000000u | (bits >> 3u));
    return select(finite, special, bits >= 0x7f800000u) | vec2u(0u, bitcast<u32>(x) & 0x80000000u);
}

// Towards zero. ONNX leaves values out of range undefined.
fn float64_to_64(a: vec2u) -> vec2u {
    let mantissa = vec2u(a.x, (a.y & 0xfffffu) | 0x100000u);
    return signed_whole(mantissa, i32((a.y >> 20u) & 0x7ffu) - 1075, is_negative64(a));
}
