// An angle of `quarters` right angles plus `rest`, which is within pi / 4 of zero.
struct Angle { quarters: u32, rest: f32 }

// Payne and Hanek's reduction: in integers, so that no compiler can reorder its digits away.
fn reduce_angle(x: f32) -> Angle {
    let bits = bits_of(x) & 0x7fffffffu;
    let mantissa = (bits & 0x7fffffu) | 0x800000u;
    // Of the bits of 2 / pi, only 96 bear on the product modulo 4.
    let start = (bits >> 23u) - 120u;
    var words = vec4u(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
    # for word in ("f534ddc0", "db629599", "3c439041", "fe5163ab")
    words = select(words, vec4u(words.yzw, 0x{{ word }}u), start >= {{ 32 * loop.index }}u);
    # endfor
    let window = (words.xyz << vec3u(start & 31u)) | ((words.yzw >> vec3u(1u)) >> vec3u(~start & 31u));
    let turns = add64(mul64(vec2u(mantissa, 0u), window.yx), vec2u(mul_high(mantissa, window.z), 0u));
    let quarters = (turns.y + 0x20000000u) >> 30u;
    let rest = int64_to_float(vec2u(turns.x, turns.y - (quarters << 30u))) * (1.5707963267948966 * 0x1p-62);
    let is_small = bits < 0x3f490fdbu;
    return Angle(
        select(quarters, 0u, is_small),
        select(select(rest, abs(x), is_small), not_a_number(), bits >= 0x7f800000u),
    );
}

fn sine_of_angle(quarters: u32, r: f32) -> f32 {
    let q = r * r;
    let sine = r + r * q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q * (1.0 / 362880.0))));
    let cosine = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0))));
    let y = select(sine, cosine, (quarters & 1u) != 0u);
    return select(y, -y, (quarters & 2u) != 0u);
}

fn sin_of(x: f32) -> f32 {
    let angle = reduce_angle(x);
    return sine_of_angle(angle.quarters + 2u * (bitcast<u32>(x) >> 31u), angle.rest);
}

fn cos_of(x: f32) -> f32 {
    let angle = reduce_angle(x);
    return sine_of_angle(angle.quarters + 1u, angle.rest);
}

fn tan_of(x: f32) -> f32 { return sin_of(x) / cos_of(x); }
