// 64-bit integers as vec2u(low word, high word), in two's complement.

fn sign_extend(x: i32) -> vec2u { return bitcast<vec2u>(vec2i(x, x >> 31u)); }
fn is_negative64(a: vec2u) -> bool { return a.y >= 0x80000000u; }

fn add64(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn sub64(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn neg64(a: vec2u) -> vec2u { return sub64(vec2u(), a); }
fn abs_i64(a: vec2u) -> vec2u { return select(a, neg64(a), is_negative64(a)); }
fn less_u64(a: vec2u, b: vec2u) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }

fn less_i64(a: vec2u, b: vec2u) -> bool {
    return less_u64(a ^ vec2u(0u, 0x80000000u), b ^ vec2u(0u, 0x80000000u));
}

fn mul_high(a: u32, b: u32) -> u32 {
    let cross = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (cross & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (cross >> 16u) + (other >> 16u);
}

fn mul64(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x * b.x, mul_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

// `n` is below 64.
fn shift_left64(a: vec2u, n: u32) -> vec2u {
    let near = vec2u(a.x << (n & 31u), (a.y << (n & 31u)) | ((a.x >> 1u) >> (~n & 31u)));
    return select(near, vec2u(0u, near.x), n >= 32u);
}

fn shift_right_u64(a: vec2u, n: u32) -> vec2u {
    let near = vec2u((a.x >> (n & 31u)) | ((a.y << 1u) << (~n & 31u)), a.y >> (n & 31u));
    return select(near, vec2u(near.y, 0u), n >= 32u);
}

// The quotient in .xy and the remainder in .zw. Division by zero gives zero, as in NumPy.
fn divmod_u64(a: vec2u, b: vec2u) -> vec4u {
    if (b.x | b.y) == 0u { return vec4u(); }
    if (a.y | b.y) == 0u { return vec4u(a.x / b.x, 0u, a.x % b.x, 0u); }
    var quotient = a;
    var rest = vec2u();
    for (var bit = 0u; bit < 64u; bit++) {
        let overflows = is_negative64(rest);
        rest = shift_left64(rest, 1u) | vec2u(quotient.y >> 31u, 0u);
        let fits = overflows | !less_u64(rest, b);
        quotient = shift_left64(quotient, 1u) | vec2u(u32(fits), 0u);
        rest = select(rest, sub64(rest, b), fits);
    }
    return vec4u(quotient, rest);
}

fn div_i64(a: vec2u, b: vec2u) -> vec2u {
    let quotient = divmod_u64(abs_i64(a), abs_i64(b)).xy;
    return select(quotient, neg64(quotient), is_negative64(a ^ b));
}

fn rem_i64(a: vec2u, b: vec2u) -> vec2u {
    let rest = divmod_u64(abs_i64(a), abs_i64(b)).zw;
    return select(rest, neg64(rest), is_negative64(a));
}

fn pow64(base: vec2u, exponent: vec2u) -> vec2u {
    var result = vec2u(1u, 0u);
    var square = base;
    for (var rest = exponent; any(rest != vec2u()); rest = shift_right_u64(rest, 1u)) {
        result = select(result, mul64(result, square), (rest.x & 1u) != 0u);
        square = mul64(square, square);
    }
    return result;
}

fn uint64_to_float(a: vec2u) -> f32 {
    // Keep the top 31 bits, and in the lowest whether any was dropped: it then rounds only once.
    let dropped = select(33u - countLeadingZeros(a.y), a.x >> 31u, a.y == 0u);
    let top = shift_right_u64(a, dropped);
    let sticky = u32(any(shift_left64(top, dropped) != a));
    return f32(i32(top.x | sticky)) * bitcast<f32>((127u + dropped) << 23u);
}

fn int64_to_float(a: vec2u) -> f32 {
    return uint64_to_float(abs_i64(a)) * select(1.0, -1.0, is_negative64(a));
}

// mantissa * 2^exponent, towards zero. ONNX leaves values out of range undefined.
fn signed_whole(mantissa: vec2u, exponent: i32, is_negative: bool) -> vec2u {
    let shift = u32(min(abs(exponent), 63));
    let whole = select(shift_left64(mantissa, shift), shift_right_u64(mantissa, shift), exponent < 0);
    return select(whole, neg64(whole), is_negative);
}

fn float_to_64(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let mantissa = vec2u((bits & 0x7fffffu) | 0x800000u, 0u);
    return signed_whole(mantissa, i32((bits >> 23u) & 0xffu) - 150, x < 0.0);
}

// Rounded down.
fn sqrt_u64(a: vec2u) -> u32 {
    var root = 0u;
    for (var bit = 0x80000000u; bit != 0u; bit >>= 1u) {
        let next = root | bit;
        root = select(next, root, less_u64(a, vec2u(next * next, mul_high(next, next))));
    }
    return root;
}
