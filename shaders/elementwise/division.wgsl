// a / b, correctly rounded. A GPU's own division can be 2.5 units off in the last place, which
// decides where a tie such as 0.75 / 0.3 is rounded to. It still serves outside the normal range.
fn divide_exactly(a: f32, b: f32) -> f32 {
# if exact_division
    return a / b;
# else
    let bits = bitcast<vec2u>(vec2f(a, b));
    let exponents = (bits >> vec2u(23u)) & vec2u(255u);
    let mantissas = (bits & vec2u(0x7fffffu)) | vec2u(0x800000u);
    let shift = select(23u, 24u, mantissas.x < mantissas.y);
    let divisor = i32(mantissas.y);
    let guess = i32(f32(i32(mantissas.x)) / f32(divisor) * f32(1u << shift));
    // The products wrap, but their difference is small.
    let rest = bitcast<i32>(mantissas.x << shift) - guess * divisor;
    let nearer = i32(round(f32(rest) / f32(divisor)));
    let twice = 2 * (rest - nearer * divisor);
    // A quotient of two floats is never halfway between two others.
    let quotient = guess + nearer + i32(twice > divisor) - i32(twice < -divisor);
    let exponent = i32(exponents.x) - i32(exponents.y) + 150 - i32(shift);
    let magnitude = bitcast<u32>(((exponent - 1) << 23u) + quotient);
    let is_normal = all(exponents - vec2u(1u) < vec2u(254u)) & (bitcast<u32>(exponent - 1) < 254u);
    return select(a / b, bitcast<f32>(magnitude | ((bits.x ^ bits.y) & 0x80000000u)), is_normal);
# endif
}
