{# A mean's accumulator, with the interface of reduce/scan/totals.wgsl. `.w` counts the values. #}
# set type = operands.y.type
alias Total = vec4u;

# if type == "f32"
// `.y` is the sum again at a smaller scale, for when `.x` overflows.
fn to_total(x: f32) -> Total { return Total(bitcast<vec2u>(vec2f(x, x * 0x1p-32f)), 0u, 1u); }

fn combine(a: Total, b: Total) -> Total {
    return Total(bitcast<vec2u>(bitcast<vec2f>(a.xy) + bitcast<vec2f>(b.xy)), 0u, a.w + b.w);
}

fn from_total(total: Total) -> f32 {
    let means = bitcast<vec2f>(total.xy) / f32(total.w);
    return select(means.x, ldexp(means.y, 32), (total.x << 1u) >= 0xff000000u);
}
# elif operands.y.dtype.name == "float64"
  # include "elementwise/float64.wgsl"
// `.xy` is the sum over 2^`.z`. That is 0 until the sum would overflow, and 32 from then on.
fn to_total(x: vec2u) -> Total { return Total(x, 0u, 1u); }

fn sum_at(total: Total, shift: u32) -> f64 { return as_f64(total.xy) * power_of_two_f64(i32(total.z) - i32(shift)); }

fn combine(a: Total, b: Total) -> Total {
    let shift = select(a.z | b.z, 32u, max(a.y << 1u, b.y << 1u) >= 0xffc00000u);
    return Total(as_words(sum_at(a, shift) + sum_at(b, shift)), shift, a.w + b.w);
}

fn from_total(total: Total) -> vec2u {
    return as_words(as_f64(total.xy) / (f64(total.w) * power_of_two_f64(-i32(total.z))));
}
# else
  # include "elementwise/int64.wgsl"
// `.xyz` is a 96-bit sum. Signed values are biased to unsigned ones, so division rounds down.
const BIAS = vec2u(0u, {{ "0x80000000u" if operands.y.dtype.kind == "i" else "0u" }});

fn to_total(x: {{ type }}) -> Total {
    return Total({{ {"i32": "sign_extend(x)", "u32": "vec2u(x, 0u)", "vec2u": "x"}[type] }} ^ BIAS, 0u, 1u);
}

fn combine(a: Total, b: Total) -> Total {
    let low = add64(a.xy, b.xy);
    return Total(low, a.z + b.z + u32(less_u64(low, a.xy)), a.w + b.w);
}

fn from_total(total: Total) -> {{ type }} {
    let count = vec2u(total.w, 0u);
    let high = divmod_u64(total.yz, count);
    let mean = vec2u(divmod_u64(vec2u(total.x, high.z), count).x, high.x) ^ BIAS;
    return {{ "mean" if type == "vec2u" else "bitcast<%s>(mean.x)" % type }};
}
# endif
