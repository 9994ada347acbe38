{# Arithmetic in f64, for adapters that have it. Drivers give no f64 function but sqrt. #}
# from "elementwise/any_width.wgsl" import define_functions, factorial_reciprocals, odd_reciprocals

// Between operations a float64 is held as two u32 words, which any kernel can move.
fn as_f64(words: vec2u) -> f64 { return bitcast<f64>(u64(words.x) | (u64(words.y) << 32u)); }

fn as_words(x: f64) -> vec2u {
    let bits = bitcast<u64>(x);
    return vec2u(u32(bits), u32(bits >> 32u));
}

fn infinity_f64() -> f64 { return as_f64(vec2u(0u, 0x7ff00000u)); }
fn not_a_number_f64() -> f64 { return as_f64(vec2u(0u, 0x7ff80000u)); }
fn is_nan_f64(x: f64) -> bool { return (bitcast<u64>(x) << 1u) > 0xffe0000000000000lu; }
fn power_of_two_f64(n: i32) -> f64 { return as_f64(vec2u(0u, u32(n + 1023) << 20u)); }
fn unit_clamp_f64(x: f64) -> f64 { return select(clamp(x, 0.0, 1.0), x, is_nan_f64(x)); }

fn with_sign_of_f64(magnitude: f64, x: f64) -> f64 {
    let sign = vec2u(0u, 0x80000000u);
    return as_f64((as_words(magnitude) & ~sign) | (as_words(x) & sign));
}

// llvmpipe's built-in leaves numbers above 2^24 as they are.
fn round_f64(x: f64) -> f64 {
    let below = floor(x);
    let is_odd = floor(0.5 * below) != 0.5 * below;
    let rises = (x > below + 0.5) | ((x == below + 0.5) & is_odd);
    return with_sign_of_f64(select(below, below + 1.0, rises & (x != below)), x);
}

const LOG_2_HEAD = 0.6931471803691238;
const LOG_2_REST = 1.9082149292705877e-10;

fn exp_of_f64(x: f64) -> f64 { return exp_of_sum_f64(x, 0.0); }

// exp(x + tail), where the tail is small and would be rounded away in the sum.
fn exp_of_sum_f64(x: f64, tail: f64) -> f64 {
    let bounded = clamp(x, -746.0, 710.0);
    let k = floor(bounded * 1.4426950408889634 + 0.5);
    // As in exp_of, `min` keeps the two parts of log(2) apart.
    let r = min(bounded - k * LOG_2_HEAD, 1.0) + (tail - k * LOG_2_REST);
    let series = {{ factorial_reciprocals("r", 0, 1, 15) }};
    let half = i32(k) >> 1u;
    return select(series * power_of_two_f64(half) * power_of_two_f64(i32(k) - half), x, is_nan_f64(x));
}

// (m, e) with x = m * 2^e and m near 1, for a finite x above 0.
fn split_f64(x: f64) -> vec2<f64> {
    let is_subnormal = as_words(x).y < 0x100000u;
    let words = as_words(select(x, f64(bitcast<u64>(x)), is_subnormal));
    let e = (bitcast<i32>(words.y) - 0x3fe6a09e) >> 20u;
    let m = as_f64(vec2u(words.x, words.y - bitcast<u32>(e << 20u)));
    return vec2(m, f64(e - select(0, 1074, is_subnormal)));
}

fn log_of_f64(x: f64) -> f64 {
    let words = as_words(x);
    let parts = split_f64(x);
    let s = (parts.x - 1.0) / (parts.x + 1.0);
    let q = s * s;
    var y = 2.0 * s * ({{ odd_reciprocals("q", 11) }});
    y += parts.y * 0.6931471805599453;
    y = select(y, x, words.y >= 0x7ff00000u);
    y = select(y, not_a_number_f64(), words.y >= 0x80000000u);
    return select(y, -infinity_f64(), (bitcast<u64>(x) << 1u) == 0);
}

fn sigmoid_of_f64(x: f64) -> f64 {
    let e = exp_of_f64(-abs(x));
    return select(f64(1.0), e, x < 0.0) / (1.0 + e);
}

fn tanh_of_f64(x: f64) -> f64 {
    let e = expm1_of_f64(-2.0 * abs(x));
    return with_sign_of_f64(e / (2.0 + e), x);
}

// The bits of 2 / pi, after two words of zeros.
var<private> TWO_OVER_PI: array<u32, 39> = array(
    0x00000000u, 0x00000000u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u,
    0x3c439041u, 0xfe5163abu, 0xdebbc561u, 0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu,
    0xfe1deb1cu, 0xb129a73eu, 0xe88235f5u, 0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u, 0x3991d639u,
    0x835339f4u, 0x9c845f8bu, 0xbdf9283bu, 0x1ff897ffu, 0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu,
    0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du, 0x7527bac7u, 0xebe5f17bu, 0x3d0739f7u,
    0x8a5292eau, 0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u,
);

// sin(|x| + offset * pi / 2). The reduction is that of circular.wgsl, with 192 bits.
fn shifted_sine_f64(x: f64, offset: u32) -> f64 {
    let words = as_words(abs(x));
    var quarters = offset;
    var r = abs(x);
    if words.y >= 0x7ff00000u { return not_a_number_f64(); }
    if r > 0.785 {
        let mantissa = vec2<u64>(vec2u(words.x, (words.y & 0xfffffu) | 0x100000u));
        let start = (words.y >> 20u) - 1013u;
        var carry = u64();
# for word in range(5, -1, -1)
        let pair{{ word }} = (u64(TWO_OVER_PI[start / 32u + {{ word }}u]) << 32u) | u64(TWO_OVER_PI[start / 32u + {{ word + 1 }}u]);
        let window{{ word }} = (pair{{ word }} << (start % 32u)) >> 32u;
        let sum{{ word }} = mantissa.x * window{{ word }} + (carry & 0xffffffff);
        let digit{{ word }} = u32(sum{{ word }});
        carry = (carry >> 32u) + (sum{{ word }} >> 32u) + mantissa.y * window{{ word }};
# endfor
        quarters += (digit0 + 0x20000000u) >> 30u;
        // A negative rest is complemented, so that its digits add up and do not cancel.
        let is_negative = (digit0 & 0x20000000u) != 0u;
        let digits = vec4u(digit0, digit1, digit2, digit3) ^ vec4u(select(0u, ~0u, is_negative));
        let low = f64(digits.y) + (f64(digits.z) + f64(digits.w) * 0x1p-32) * 0x1p-32;
        r = (f64(digits.x & 0x1fffffffu) + low * 0x1p-32) * (1.5707963267948966 * 0x1p-30);
        r = select(r, -r, is_negative);
    }
    let q = -r * r;
    let sine = r * ({{ factorial_reciprocals("q", 1, 2, 9) }});
    let cosine = {{ factorial_reciprocals("q", 0, 2, 10) }};
    let y = select(sine, cosine, (quarters & 1u) != 0u);
    return select(y, -y, (quarters & 2u) != 0u);
}

fn sin_of_f64(x: f64) -> f64 { return shifted_sine_f64(x, 2u * (as_words(x).y >> 31u)); }
fn cos_of_f64(x: f64) -> f64 { return shifted_sine_f64(x, 1u); }
fn tan_of_f64(x: f64) -> f64 { return sin_of_f64(x) / cos_of_f64(x); }

{{ define_functions("f64", "_f64") }}
